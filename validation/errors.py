"""The error that users see as one line, and the words for others' errors."""

import signal
import traceback
from pathlib import Path


class CannotJudge(Exception):
    """Bad input or a broken set-up. The message names the cause and the cure; the exit code is 2."""


class SettingNeeded(CannotJudge):
    """A setting of the flow would cure this. A command that has flags in place of settings words the cure itself."""

    def __init__(self, cause: str, setting: str, cure: str) -> None:
        super().__init__(cause, setting, cure)
        self.cause, self.setting, self.cure = cause, setting, cure

    def __str__(self) -> str:
        return f"{self.cause}; {self.cure}"


def one_line(error: BaseException) -> str:
    """The first line of its message, or else its kind."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe_exit(code: int) -> str:
    """How a process ended. A negative code is the signal that killed it."""
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def explain(error: BaseException) -> str:
    """An exception in one line, with the place that raised it."""
    place = "".join(f" ({Path(at.filename).name}:{at.lineno})" for at in traceback.extract_tb(error.__traceback__)[-1:])
    return " ".join(f"{type(error).__name__}: {error}".split())[:400] + place
