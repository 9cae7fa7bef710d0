"""A flow's report as one table."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from fp8gate.pipelines.terminal import COLOURS, badge, console, plain, print_findings, print_verdict
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.findings import Finding, Report, Status, worst

COLUMNS = ("recipe", "backend", "conformance", "loss gap, % [99% bounds]", "stability", "speed-up", "verdict")


def print_summary(report: Report) -> None:
    config, setup = report.extra["config"], report.extra["setup"]
    table = Table(*COLUMNS, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for recipe in config["recipes"]:
        own = [finding for finding in report.findings if finding.subject == recipe]
        shared = [finding for finding in report.findings if finding.subject == BASELINE]
        errors = [
            error for error in report.errors if recipe in error or not any(name in error for name in config["recipes"])
        ]
        emulated = recipe in setup["emulated"]
        table.add_row(
            recipe,
            setup["backends"][recipe] + ("*" if emulated else ""),
            _status(own, "conformance"),
            _gap(own),
            _status(own, "stability"),
            _speed(own, "*" if emulated else ""),
            badge(Report(own + shared, errors).verdict),
        )
    screen = console()
    screen.print(table, soft_wrap=False)
    if setup["emulated"]:
        screen.print("* Emulated: the timings say nothing about FP8 hardware, and never gate.")
    print_findings(finding for finding in report.findings if _is_news(finding))
    print_verdict(report, scope(report))
    reused = sum(arm["reused"] for arm in report.extra["arms"])
    arms = f"{len(report.extra['arms'])} arms" + (f", {reused} reused" if reused else "")
    screen.print(plain(f"Details: `fp8gate ui`, MLflow run {report.extra['mlflow_run']} ({arms})"))


def scope(report: Report) -> str:
    """What a verdict covers, and what it cannot."""
    config, setup = report.extra["config"], report.extra["setup"]
    size = f"{setup['parameters'] / 1e6:.3g}M parameters on {setup['hardware']['name']}"
    if not {"convergence", "stability"} & set(config["stages"]):
        return f"({' and '.join(config['stages'])} only, {size})"
    return (
        f"(margin {config['parity']['margin']:g}%, {config['train']['steps']} steps, {size})\n"
        "A short run cannot exclude a failure that needs hundreds of billions of tokens."
    )


def _is_news(finding: Finding) -> bool:
    in_table = finding.check == "stage" or finding.details.get("emulated")
    return finding.status is not Status.PASS and not in_table


def _status(findings: Sequence[Finding], stage: str) -> Text:
    counted = [each for each in findings if each.stage == stage and (each.required or each.status is Status.FAIL)]
    return Text(worst(counted), style=COLOURS[worst(counted)]) if counted else Text("-")


def _gap(findings: Sequence[Finding]) -> Text:
    """The evaluation that comes nearer to the margin."""
    measured = [each for each in findings if each.check.startswith("parity") and "upper" in each.details]
    if not measured:
        return _status(findings, "convergence")
    shown = max(measured, key=lambda each: each.details["upper"])
    text = "{:+.2f} [{lower:+.2f}, {upper:+.2f}] n={runs}".format(shown.value, **shown.details)
    return Text(text, style=COLOURS[worst(measured)])


def _speed(findings: Sequence[Finding], mark: str) -> Text:
    for each in findings:
        if each.check == "speed":
            text = "{:.2f}x{} [{lower:.2f}, {upper:.2f}]".format(each.value, mark, **each.details)
            return Text(text, style="dim" if mark else COLOURS[each.status])
    return _status(findings, "throughput")
