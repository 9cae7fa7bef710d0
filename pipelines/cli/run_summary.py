"""A flow's report as one table."""

import re
from pathlib import Path

from rich.table import Table
from rich.text import Text

from fp8gate.pipelines.runtime.terminal import COLOURS, console, plain, print_findings, print_verdict
from fp8gate.validation.findings import Report, Status
from fp8gate.validation.gate.evidence import judged
from fp8gate.validation.pairs import EVALUATIONS
from fp8gate.validation.report.outcome import COLUMNS, EMULATED, SHORT_RUN, Outcome
from fp8gate.validation.rules import serving

ANY_WIDTH = 1000
TUNE = "`fp8gate tune` searches for a recipe and layers that pass, and `run --no-evidence` tries settings by hand"


def calls_for_tuning(report: Report) -> bool:
    """Whether FP8 was computed correctly, and is too coarse for the model."""
    failed = {each.check for each in report.findings if each.status is Status.FAIL}
    return bool(failed) and failed <= {"signal", "saturation", "underflow", *EVALUATIONS}


def print_summary(report: Report) -> None:
    outcome = Outcome(report)
    screen, table = console(), _table(outcome, stacked=False)
    if screen.measure(table, options=screen.options.update_width(ANY_WIDTH)).maximum > screen.width:
        table = _table(outcome, stacked=True)
    if outcome.recipes:
        screen.print("", table, "", sep="\n", soft_wrap=False)
    if outcome.recipes and outcome.facts.emulated:
        screen.print(EMULATED)
    if outcome.timed:
        screen.print(plain(outcome.timed))
    if served := serving.table(report.findings):
        screen.print("", _serving_table(served), "", sep="\n", soft_wrap=False)
    print_findings(outcome.news)
    print_verdict(report, f"({outcome.scope})" + f"\n{SHORT_RUN}" * outcome.trained)
    if (facts := outcome.facts).model:
        screen.print(plain(f"Judged {judged(facts.model, facts.folder, facts.config_file)}"))
    if calls_for_tuning(report):
        screen.print(TUNE)
    reused = sum(arm["reused"] for arm in outcome.facts.arms)
    arms = f"{len(outcome.facts.arms)} arms" + (f", {reused} reused" if reused else "")
    if jobs := outcome.facts.reused:
        screen.print(plain(f"Reused from an earlier flow on this machine: {', '.join(jobs)}"))
    screen.print(plain(f"Details: `fp8gate ui`, MLflow run {outcome.facts.mlflow_run} ({arms})"))
    if (folder := outcome.facts.reports) and (page := Path(folder, "report.html")).is_file():
        screen.print(plain(f"Report: {page}"))


def _serving_table(rows: list[tuple[str, ...]]) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False)
    for column in rows[0]:
        table.add_column(Text(column), overflow="fold")
    for *cells, verdict in rows[1:]:
        table.add_row(*map(Text, cells), Text(verdict, style=COLOURS[verdict.lower()]))
    return table


def _table(outcome: Outcome, *, stacked: bool) -> Table:
    """For a narrow terminal, `stacked` puts each cell's bounds on a line of their own."""

    def fit(text: str) -> str:
        return re.sub(r" (\[.*\])(.*)", r"\2\n\1", text) if stacked else text

    table = Table(box=None, padding=(0, 1 if stacked else 2, 0, 0), pad_edge=False)
    for column in COLUMNS:
        table.add_column(Text(fit(column)), overflow="fold")
    for recipe in outcome.recipes:
        table.add_row(*(Text(fit(cell.text), style=COLOURS.get(cell.status or "", "")) for cell in outcome.row(recipe)))
    return table
