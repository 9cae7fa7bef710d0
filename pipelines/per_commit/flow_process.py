"""A flow in a process of its own, which ends with this process if not before."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from fp8gate.pipelines.target import Arguments
from fp8gate.stages.training.engines.command.run_program import Supervised
from fp8gate.validation.credentials import scrubbed
from fp8gate.validation.errors import CannotJudge, describe_exit
from fp8gate.validation.findings import Report


def run(
    overrides: Sequence[str] = (),
    *,
    config: Path | str | None = None,
    repo: Path | str = ".",
    commit: str | None = None,
    once: bool = False,
    no_evidence: bool = False,
) -> Report:
    """Run the flow as `fp8gate run` does, and return its report. What cannot be judged has the verdict `error`.

    It runs in a new process, so the caller's imports, environment and signal handlers stay as they are.
    """
    try:
        return run_in_new_process(replace(Arguments.of(overrides, config, repo, commit, once), no_evidence=no_evidence))
    except CannotJudge as error:
        return Report([], [str(error)])


def run_in_new_process(arguments: Arguments, log: Path | None = None, prefect_url: str | None = None) -> Report:
    """Its output goes to `log`, if there is one. The report counts only if the exit code agrees with it."""
    environment = os.environ | ({"PREFECT_API_URL": prefect_url} if prefect_url else {})
    with tempfile.TemporaryDirectory() as folder, scrubbed(log) if log else nullcontext():
        file = Path(folder, "report.json")
        command = [sys.executable, "-P", "-m", "fp8gate", *arguments.command(), f"--json={file}"]
        process = Supervised(command, None, environment, log)
        try:
            code = process.wait()
        finally:
            process.stop()
        with suppress(OSError, ValueError, KeyError):
            report = Report.from_json(json.loads(file.read_bytes()))
            if report.verdict.exit_code == code:
                return report
    return Report([], [f"the flow's process {describe_exit(code or 0)}" + (f"; see {log}" if log else "")])


def for_many_commits(overrides: Sequence[str], config: Path | None, repo: Path) -> Arguments:
    """What the user gave `serve` or `bisect` for all of its flows. A verdict that is on record is repeated."""
    if wrong := [each for each in overrides if not ("=" in each or each[:1] == "~")]:
        raise CannotJudge(f"expected KEY=VALUE, got {wrong[0]!r}")
    return Arguments.of(overrides, config and config.resolve(), repo.resolve(), None, True)
