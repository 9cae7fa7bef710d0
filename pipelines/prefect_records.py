"""What Prefect shows of a flow: its state, its logs and its artifacts."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast
from uuid import UUID

from prefect import State, get_client, get_run_logger, states
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.exceptions import MissingContextError
from prefect.runtime import flow_run

from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import one_line
from fp8gate.validation.findings import Report, Status, Verdict
from fp8gate.validation.report import render_markdown
from fp8gate.validation.report.outcome import COLUMNS, Outcome

STATES: dict[Verdict, tuple[Callable[..., State[Any]], str]] = {
    Verdict.PASS: (states.Completed, "Passed"),
    Verdict.FAIL: (states.Failed, "Failed"),
    Verdict.INCONCLUSIVE: (states.Failed, "Inconclusive"),
    Verdict.ERROR: (states.Crashed, "Crashed"),
}
LEVELS = {Status.PASS: logging.INFO, Status.FAIL: logging.ERROR}


class NotPassed(Exception):
    """Raised in the code that calls a flow, if its verdict is not a pass."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"{report.verdict}: {report.reason}")
        self.report = report


def state_of(judge: Callable[[], Report]) -> State[Any]:
    """Only a pass is a completed state. An exception is caught, since Prefect would store any credentials in it."""
    try:
        report = judge()
    except Exception as error:
        log(cause := one_line(error), logging.ERROR)
        return states.Crashed(message=redact(cause), data=error)
    outcome, (kind, name) = Outcome(report), STATES[report.verdict]
    message = redact("Already judged. " * outcome.facts.repeated + outcome.reason)
    return kind(name=name, message=message, data=report if report.verdict is Verdict.PASS else NotPassed(report))


def name_the_run(name: str) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(UUID(flow_run.id), redact(name))


def log(line: str, level: int = logging.INFO) -> None:
    """To the log of the flow or task that is running, if any is."""
    with suppress(MissingContextError):
        get_run_logger().log(level, "%s", redact(line))


def log_findings(report: Report) -> None:
    for each in report.findings:
        log(
            f"{each.status.upper()} {each.subject}, {each.check}: {each.message}",
            LEVELS.get(each.status, logging.WARNING),
        )
    for error in report.errors:
        log(error, logging.ERROR)


class ProgressRecord:
    """A `Meter`'s listener. It logs each line, and moves the flow run's progress bar."""

    def __init__(self) -> None:
        self._artifact = cast(UUID, create_progress_artifact(0.0, description="Training steps done"))

    def __call__(self, line: str, share: float | None) -> None:
        log(line)
        if share is not None:
            self.show(share)

    def show(self, share: float) -> None:
        # A bar that cannot be moved is no reason to stop training.
        with suppress(Exception):
            update_progress_artifact(self._artifact, 100 * share)


def attach(outcome: Outcome) -> None:
    """The summary, and the table with a row for each recipe."""
    create_markdown_artifact(render_markdown(outcome), key="fp8gate")
    if rows := [[cell.text for cell in outcome.row(recipe)] for recipe in outcome.recipes]:
        create_table_artifact([dict(zip(COLUMNS, row, strict=True)) for row in rows], key="fp8gate-results")
        log("\n".join(" | ".join(row) for row in (COLUMNS, *rows)))
