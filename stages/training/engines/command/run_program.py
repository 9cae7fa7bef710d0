"""Running another program for an arm, so that none of its processes outlives the arm."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge

LINES_SHOWN = 12
BYTES_READ = 1 << 16
LINE_LENGTH = 300
_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_ERROR = re.compile(r"^(?:\[\w+\]: ?)?[\w.]*(?:Error|Exception|CannotJudge): .+", re.MULTILINE)


def run_command(
    arguments: Sequence[str], *, directory: Path, environment: Mapping[str, str], log: Path, seconds: float | None
) -> None:
    """Run it without a shell, with all output in `log`. Raises `CannotJudge` unless it exits with 0 in time."""
    with log.open("wb") as output:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", _SUPERVISOR, *arguments],
            cwd=directory,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    # Leaving this block closes the supervisor's input, and waits until it has ended everything.
    with supervisor:
        try:
            code: int | None = supervisor.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
    if code == 0:
        return
    if code is None:
        what = f"passed its time limit of {seconds:g} s"
    elif code - 128 in list(signal.Signals):
        what = f"was killed by {signal.Signals(code - 128).name}"
    else:
        what = f"exited with code {code}"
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
