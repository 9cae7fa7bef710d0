"""The error that users see as one line."""


class CannotJudge(Exception):
    """Bad input or a broken set-up. The message names the cause and the cure; the exit code is 2."""


class SettingNeeded(CannotJudge):
    """A setting of the flow would cure this. A command that has flags in place of settings words the cure itself."""

    def __init__(self, cause: str, setting: str, cure: str) -> None:
        super().__init__(cause, setting, cure)
        self.cause, self.setting, self.cure = cause, setting, cure

    def __str__(self) -> str:
        return f"{self.cause}; {self.cure}"
