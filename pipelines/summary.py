"""A flow's report as one table."""

from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from fp8gate.pipelines.terminal import COLOURS, console, plain, print_findings, print_verdict
from fp8gate.stages.convergence import EVALUATIONS
from fp8gate.validation.findings import Report
from fp8gate.validation.report.outcome import COLUMNS, EMULATED, SHORT_RUN, Outcome


def print_summary(report: Report) -> None:
    outcome = Outcome(report, EVALUATIONS)
    table = Table(*COLUMNS, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for recipe in outcome.recipes:
        table.add_row(*(Text(cell.text, style=COLOURS.get(cell.status or "", "")) for cell in outcome.row(recipe)))
    screen = console()
    screen.print(table, soft_wrap=False)
    if outcome.get("setup.emulated"):
        screen.print(EMULATED)
    print_findings(outcome.news)
    print_verdict(report, f"({outcome.scope})" + f"\n{SHORT_RUN}" * outcome.trained)
    reused = sum(arm["reused"] for arm in report.extra["arms"])
    arms = f"{len(report.extra['arms'])} arms" + (f", {reused} reused" if reused else "")
    screen.print(plain(f"Details: `fp8gate ui`, MLflow run {report.extra['mlflow_run']} ({arms})"))
    if (folder := outcome.get("reports")) and (page := Path(folder, "report.html")).is_file():
        screen.print(plain(f"Report: {page}"))
