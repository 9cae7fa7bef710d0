"""What earlier flows mean for a new one: their verdict, their seeds and their baseline."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fp8gate.conf.schema import MOST_PAIRS, Config
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.tracking import history
from fp8gate.pipelines.tracking.history import Recorded
from fp8gate.pipelines.tracking.tracker import TREE_TAG, TRIAL_TAG, VERDICT_TAG, WORKLOAD_TAG
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status, Verdict
from fp8gate.validation.gate.approved_baseline import judge_against_approved
from fp8gate.validation.gate.evidence import APPROVED_BASELINE, Evidence
from fp8gate.validation.gate.pooling import Pool, joins, pool
from fp8gate.validation.stage_names import CONVERGENCE


def earlier_verdict(new: Evidence) -> Report | None:
    """That of the latest flow on the same clean tree with the same settings and environment, if it still holds."""
    if new.dirty or not new.tree:
        return None
    for flow in history.flows({TREE_TAG: new.tree, VERDICT_TAG: None}):
        old = flow.evidence
        if old.fingerprint != new.fingerprint or old.dirty or flow.deleted or old.verdict == Verdict.ERROR:
            continue
        if not old.is_for(new.folder):
            continue
        if old.approval and old.verdict != Verdict.PASS:
            # Its baseline may have been all that held it back.
            return None
        try:
            return Report.from_json(json.loads(history.read_report(flow.run_id)))
        except (CannotJudge, ValueError):
            # The flow was cut off between its failure and its report, or the report is on another machine's disk.
            continue
    return None


def pool_for(new: Evidence) -> Pool | None:
    trial = new.trials[BASELINE]
    earlier: list[Evidence] = []
    first_asked = math.inf
    for flow in history.flows({TRIAL_TAG: trial}, oldest_first=True):
        # A request that is repeated keeps its plan, whatever has been run or tried since.
        if flow.evidence.asked == new.asked and joins(new, flow.evidence):
            first_asked = flow.started
            break
        earlier.append(flow.evidence)
    return pool(new, earlier, (flow.evidence for flow in history.tried(trial) if flow.started < first_asked))


def pooled(config: Config, plan: Pool) -> Config:
    if len(plan.seeds) > MOST_PAIRS:
        raise CannotJudge(f"with the {plan.earlier_seeds} seeds of earlier flows, these are more than {MOST_PAIRS}")
    earlier = config.parity.earlier_looks + plan.earlier_looks
    return replace(config, parity=replace(config.parity, seeds=plan.seeds, looks=plan.looks, earlier_looks=earlier))


def judge_baseline(new: Evidence, run_id: str, directory: Path) -> list[Finding]:
    """Nothing for the first flow of a workload, unless it takes the place of an approved one."""
    if not new.baseline_losses:
        return []
    cure = f"fp8gate approve {run_id} --reason TEXT"
    for flow in _references(new):
        old = flow.evidence
        if not old.is_for(new.folder):
            continue
        # An old commit is not held to a standard that was set after it.
        if new.commit and old.commit and old.tree != new.tree and git.is_ancestor(directory, new.commit, old.commit):
            continue
        role = f"approved by {old.approval.by}" if old.approval else "the first to pass on this workload"
        source = f"flow {flow.run_id} (commit {str(old.commit)[:10]}, {role})"
        losses, approved = (dict(zip(each.seeds, each.baseline_losses, strict=False)) for each in (new, old))
        return [judge_against_approved(losses, approved, new.margin or 0.0, source=source, cure=cure)]
    of_profile = history.flows({"fp8gate.profile": new.profile, "fp8gate.approval": None})
    others = (flow for flow in of_profile if flow.evidence.is_for(new.folder))
    if other := next((flow for flow in others if flow.evidence.workload != new.workload), None):
        message = f"the approved baseline, of flow {other.run_id}, is of another workload, so this one was held to none"
        return [Finding(CONVERGENCE, APPROVED_BASELINE, BASELINE, Status.WARN, f"{message}; to set one: {cure}")]
    return []


def _references(new: Evidence) -> Iterator[Recorded]:
    """The latest approvals, then the earliest passes: against the latest pass, small losses could add up unseen."""
    approved = history.flows({WORKLOAD_TAG: new.workload, "fp8gate.approval": None})
    yield from sorted(approved, key=lambda flow: -(flow.evidence.approval.time if flow.evidence.approval else 0))
    passed = {WORKLOAD_TAG: new.workload, VERDICT_TAG: Verdict.PASS, "fp8gate.dirty": "false"}
    for flow in history.flows(passed, oldest_first=True):
        if flow.evidence.baseline_losses and flow.evidence.commit and not flow.deleted:
            yield flow
