"""Finds the earlier flow that each recipe's gap and layers' errors are compared with."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from fp8gate.conf.schema import Config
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


def judge(
    new: Evidence, config: Config, findings: Sequence[Finding], arms: Sequence[Arm], directory: Path
) -> list[Finding]:
    """One finding for each recipe that an ancestor's flow measured too. `directory` is in the repository.

    Of the nearest such commit's flows, it is the newest of those whose settings are most like these.
    """
    ranges, settings = error_ranges(arms), json.loads(json.dumps(asdict(config), default=str))
    now = {recipe: own for recipe in new.backends if (own := Quality.of(recipe, findings, ranges))}
    found: dict[str, Finding] = {}

    def wanted(recipe: str, flow: Evidence) -> bool:
        if not (so_far := found.get(recipe)):
            return recipe in flow.backends
        return so_far.details["commit"] == flow.commit and bool(so_far.details["other_settings"])

    flows = of_ancestors(new, None, directory) if now else []
    for flow in islice((each for each in flows if any(wanted(name, each.evidence) for name in now)), REPORTS_READ):
        try:
            report = Report.from_json(json.loads(history.read_report(flow.run_id)))
        except StoreAway:
            raise
        except (CannotJudge, ValueError):
            # The report is on another machine's disk.
            continue
        facts, old = FlowFacts.of(report), flow.evidence
        for recipe in [name for name in now if wanted(name, old)]:
            then = Quality.of(recipe, report.findings, facts.error_ranges)
            ours, theirs = _settings_of(recipe, settings, new), _settings_of(recipe, facts.config, old)
            other = [key for key in ours if ours[key] != theirs[key]]
            nearer = recipe not in found or len(other) < len(found[recipe].details["other_settings"])
            if then and not then.diverged and nearer:
                found[recipe] = judge_change(
                    recipe, now[recipe], then, new.margin or 0.0, commit=str(old.commit), run=flow.run_id, other=other
                )
    return [found[recipe] for recipe in now if recipe in found]


def _settings_of(recipe: str, config: Mapping[str, Any], flow: Evidence) -> dict[str, object]:
    """What moves a gap or a layer's error, and is no part of the workload."""
    return {
        "layers": config.get("layers"),
        "recipe": config.get("recipe", {}).get(recipe),
        "backend": flow.backends.get(recipe),
        "probes": config.get("probes"),
        "parity.design": flow.forks,
    }
