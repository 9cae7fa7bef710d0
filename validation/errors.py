"""The error that users see as one line."""


class CannotJudge(Exception):
    """Bad input or a broken set-up. The message names the cause and the cure; the exit code is 2."""
