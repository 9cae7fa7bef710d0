"""What a console says of how its run ended: a crash, or a NaN that stopped the trainer."""

import re

from fp8gate.validation.logs.log import ENDS_IN_TRACEBACK, Note
from fp8gate.validation.logs.recording import Recording

_CRASH = re.compile(
    r"segmentation fault|core dumped|bus error|illegal instruction|terminate called|fatal python error"
    r"|keyboardinterrupt|out of memory|oom.kill|cuda error|hip error|nccl error|watchdog caught|received signal"
    r"|sig(?:term|kill|segv|abrt|bus)\b|srun: error|cancelled at|due to (?:time limit|preemption|node failure)"
    r"|(?<!\w)(?:killed|terminated|aborted)(?=\s*$| {2,}| by )|(?<!\w)[a-z]+(?:error|exception)(?=: )"
)
_NAN_ERROR = re.compile(r"found (?:nan|inf) in|unexpected result (?:nan|inf)|loss is (?:nan|inf)\b|nan loss")


def is_crash(text: str) -> bool:
    return bool(_CRASH.search(text.lower()))


class Endings:
    """`progress` is anything that changes with each step. A run that made some after a crash was restarted."""

    def __init__(self) -> None:
        self._crash: tuple[object, Note] | None = None
        self._nan: tuple[object, int] | None = None

    def add(self, line: str, number: int, progress: object) -> bool:
        """Returns whether the line, in lower case, tells of an ending."""
        if nan := "error" in line and bool(_NAN_ERROR.search(line)):
            self._nan = progress, number
        if line.endswith("traceback (most recent call last):\n"):
            self._crash = progress, ENDS_IN_TRACEBACK
        elif not (found := _CRASH.search(line)):
            return nan
        elif not self._crash or self._crash[0] != progress:
            self._crash = progress, Note(f"{found[0]!r} follows the last step", early=True)
        return True

    def finish(self, recording: Recording, progress: object) -> None:
        if self._nan:
            recording.notes.append(Note(f"the trainer reports a NaN or infinity in line {self._nan[1]}", blocks=True))
            recording.stopped_by_nan = self._nan[0] == progress
        if self._crash and self._crash[0] == progress:
            recording.notes.append(self._crash[1])
