"""Running another program, so that none of its processes is left behind."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge, describe_exit

LINES_SHOWN = 12
BYTES_READ = 1 << 16
LINE_LENGTH = 300
_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_ERROR = re.compile(r"^(?:\[\w+\]: ?)?[\w.]*(?:Error|Exception|CannotJudge): .+", re.MULTILINE)


class Supervised:
    """A program that starts at once, without a shell. All its processes end with it, or with this process."""

    def __init__(
        self, arguments: Sequence[str], directory: Path | None, environment: Mapping[str, str], log: Path | None
    ) -> None:
        """All its output goes to `log`; without one, to this process's own."""
        with log.open("wb") if log else nullcontext() as output:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", _SUPERVISOR, *arguments],
                cwd=directory,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait(self, seconds: float | None = None) -> int | None:
        """Its exit code, which is negative for a signal. None if it is still running after `seconds`."""
        try:
            code = self._supervisor.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        return 128 - code if code - 128 in list(signal.Signals) else code

    def stop(self) -> None:
        """Returns when all of its processes have ended."""
        assert self._supervisor.stdin
        self._supervisor.stdin.close()
        self._supervisor.wait()


def run_command(
    arguments: Sequence[str], *, directory: Path, environment: Mapping[str, str], log: Path, seconds: float | None
) -> None:
    """Run it with all output in `log`. Raises `CannotJudge` unless it exits with 0 in time."""
    program = Supervised(arguments, directory, environment, log)
    try:
        code = program.wait(seconds)
    finally:
        program.stop()
    if code != 0:
        what = f"passed its time limit of {seconds:g} s" if code is None else describe_exit(code)
        raise CannotJudge(f"{Path(arguments[0]).name} {what}. {ending_of(log)}")


def ending_of(log: Path) -> str:
    """The last lines of a command's output, and the first error above them, which a launcher's own report buries."""
    with log.open("rb") as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - BYTES_READ))
        text = redact(re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", stream.read().decode(errors="replace")))
    lines = ["".join(filter(str.isprintable, line))[:LINE_LENGTH] for line in text.splitlines() if line.strip()]
    if not lines:
        return "It printed nothing"
    shown = lines[-LINES_SHOWN:]
    if error := _ERROR.search("\n".join(lines[:-LINES_SHOWN])):
        shown = [error[0], "...", *shown]
    return "\n  ".join([f"The end of {log}:", *shown])
