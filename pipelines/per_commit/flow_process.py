"""`fp8gate run --commit` in a process of its own, for the commands that judge many commits."""

import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fp8gate.pipelines.workers.local import detach
from fp8gate.validation.credentials import scrubbed
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

STOPPING_SECONDS = 30


@dataclass(frozen=True)
class Settings:
    """What the user gave for all of a command's flows."""

    repo: Path
    overrides: tuple[str, ...] = ()
    config: Path | None = None

    def __post_init__(self) -> None:
        if wrong := [each for each in self.overrides if each.startswith("-") or not ("=" in each or each[:1] == "~")]:
            raise CannotJudge(f"expected KEY=VALUE, got {wrong[0]!r}")

    def value(self, key: str) -> str | None:
        given = [each.partition("=")[2].strip("'\"") for each in self.overrides if each.startswith(f"{key}=")]
        return given[-1] if given else None

    def arguments(self, commit: str, **own: str) -> list[str]:
        """Of `fp8gate`. `own` takes the place of the user's overrides of the same keys."""
        overrides = [each for each in self.overrides if each.partition("=")[0] not in own]
        overrides += [f"{key}={value}" for key, value in own.items()]
        config = [f"--config={self.config}"] if self.config else []
        return ["run", *overrides, *config, f"--repo={self.repo}", f"--commit={commit}"]


class FreshRun:
    """Starts at once, and ends with this process if not before. A verdict that is on record is repeated."""

    def __init__(self, arguments: Sequence[str], report: Path, log: Path, environment: Mapping[str, str]) -> None:
        self._logging = ExitStack()
        self.file, self.log = report, self._logging.enter_context(scrubbed(log))
        report.unlink(missing_ok=True)
        whole = [*arguments, "--once", f"--json={report}"]
        self.process = multiprocessing.get_context("spawn").Process(target=_run, args=(whole, log, dict(environment)))
        self.process.start()

    @property
    def lost(self) -> bool:
        """Whether it was ended from outside."""
        return self.process.exitcode in (-signal.SIGKILL, -signal.SIGTERM)

    def report(self) -> Report:
        """Waits for the end. The report counts only if the exit code agrees with it."""
        self._join()
        code = self.process.exitcode
        try:
            report = Report.from_json(json.loads(self.file.read_bytes()))
            if report.verdict.exit_code == code:
                return report
        except (OSError, ValueError, KeyError):
            pass
        return Report([], [f"the flow's process ended with code {code}; see {self.log}"])

    def stop(self) -> None:
        if self.process.is_alive() and self.process.pid:
            os.kill(self.process.pid, signal.SIGINT)
            self.process.join(STOPPING_SECONDS)
        self.process.kill()
        self._join()

    def _join(self) -> None:
        self.process.join()
        self._logging.close()


def _run(arguments: list[str], log: Path, environment: dict[str, str]) -> None:
    # Ctrl-C reaches the parent alone, which passes it on once.
    os.setsid()
    detach(log)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(environment)
    from fp8gate.pipelines.cli import main

    sys.exit(main(arguments))
