"""Finds the earlier flow that each recipe's gap and layers' errors are compared with."""

import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from fp8gate.pipelines.tracking import history
from fp8gate.pipelines.tracking.earlier_speed import of_ancestors
from fp8gate.pipelines.tracking.tracker import StoreAway
from fp8gate.validation.arms import Arm
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.report.flow_facts import FlowFacts
from fp8gate.validation.rules.change import Quality, error_ranges, judge_change

REPORTS_READ = 20


def judge(new: Evidence, findings: Sequence[Finding], arms: Sequence[Arm], directory: Path) -> list[Finding]:
    """One finding for each recipe that an ancestor's flow measured too. `directory` is in the repository."""
    ranges, found = error_ranges(arms), dict[str, Finding]()
    now = {recipe: own for recipe in new.backends if (own := Quality.of(recipe, findings, ranges))}
    flows = of_ancestors(new, None, directory) if now else []
    for flow in islice((each for each in flows if now.keys() - found.keys() & {*each.evidence.backends}), REPORTS_READ):
        try:
            report = Report.from_json(json.loads(history.read_report(flow.run_id)))
        except StoreAway:
            raise
        except (CannotJudge, ValueError):
            # The report is on another machine's disk.
            continue
        for recipe in (name for name in now if name not in found):
            if then := Quality.of(recipe, report.findings, FlowFacts.of(report).error_ranges):
                source = {"commit": str(flow.evidence.commit), "run": flow.run_id}
                found[recipe] = judge_change(recipe, now[recipe], then, new.margin or 0.0, **source)
    return [found[recipe] for recipe in now if recipe in found]
