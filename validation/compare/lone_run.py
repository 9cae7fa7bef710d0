"""Findings that `compare` and `inspect` share, and the verdict on a lone log."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fp8gate.validation.compare import choose_series, lengths
from fp8gate.validation.curve import Curve
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.logs import Log
from fp8gate.validation.logs.log import listing
from fp8gate.validation.rules import stability
from fp8gate.validation.wording import some

RUNS_NAMED = 3


@dataclass(frozen=True, eq=False)
class Inspection:
    curve: Curve
    """As it was logged."""
    findings: list[Finding]


def inspect(log: Log, metric: str | None = None) -> Inspection:
    """One log's stability, on the series that `compare` would judge and, unless one is named, the other loss."""
    logged, log, caveat = log, log.revealed(), None
    if metric is not None:
        curves = [log.curve(metric)]
    elif len(several := log.held_out_names()) > 1 and (training := log.training()):
        curves, caveat = [training], f"there are several held-out losses, {listing(several)}; --metric picks one"
    else:
        choice = choose_series.choose([log], None)
        curves, caveat = [each.whole[0] for each in (choice.judged, *choice.others)], choice.caveat
    broken = [curve for curve in non_finite_losses(log) if curve not in curves]
    findings = reading_findings([log], curves, log.name, blocked=Status.WARN)
    if caveat:
        findings.append(fallback_finding(caveat, curves[0].metric, log.name))
    if cause := lengths.cut_short(log, curves[0]):
        message = f"the run {cause}, so only the part that was logged is judged"
        findings.append(Finding("logs", "length", log.name, Status.INCONCLUSIVE, message))
    findings += merge(finding for curve in curves + broken for finding in stability.check_run(curve, log.name))
    return Inspection(logged.curves[curves[0].metric], findings)


def non_finite_losses(log: Log) -> list[Curve]:
    return [curve for name, curve in log.curves.items() if name in log.losses and not np.isfinite(curve.values).all()]


def fallback_finding(caveat: str, label: str, subject: str) -> Finding:
    return Finding("logs", "series", subject, Status.WARN, f"using the training loss, {label}: {caveat}")


def reading_findings(logs: Sequence[Log], used: Sequence[Curve], subject: str, *, blocked: Status) -> list[Finding]:
    """What the readers noted, once for all the runs that share a note."""
    metrics = {None, *(curve.metric for curve in used)}
    runs: dict[tuple[str, bool], list[str]] = {}
    for log in logs:
        for note in log.notes:
            if note.series in metrics or (note.blocks and note.series in log.losses):
                runs.setdefault((note.message, note.blocks), []).append(log.name)
    findings = []
    for (message, blocks), named in runs.items():
        where = "" if named == [subject] else f"{some(named, RUNS_NAMED)}: "
        end = "; no comparison can pass on such a log" if blocks else ""
        findings.append(Finding("logs", "reading", subject, blocked if blocks else Status.WARN, where + message + end))
    return findings


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """The worst finding of each check over several series. One too short to judge yields to one that is not."""
    order = [Status.INCONCLUSIVE, Status.PASS, Status.WARN, Status.FAIL]
    merged: dict[str, Finding] = {}
    for finding in findings:
        if finding.check not in merged or order.index(finding.status) > order.index(merged[finding.check].status):
            merged[finding.check] = finding
    return list(merged.values())
