"""Finds the earlier flow that each recipe's speed is held to."""

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from pathlib import Path

from fp8gate.conf.schema import ThroughputConfig
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.tracking import history
from fp8gate.pipelines.tracking.history import Recorded
from fp8gate.pipelines.tracking.tracker import VERDICT_TAG, WORKLOAD_TAG
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.rules.speed import Timing, judge_slowdown
from fp8gate.validation.stage_names import THROUGHPUT

ANCESTORS = 1000
"""How far back an earlier flow is looked for."""


def judge(new: Evidence, findings: Iterable[Finding], settings: ThroughputConfig, directory: Path) -> list[Finding]:
    """One finding for each recipe that was timed, if a most slow-down is set. `directory` is in the repository."""
    speeds = [each for each in findings if (each.stage, each.check) == (THROUGHPUT, "speed")]
    now = {each.subject: timing for each in speeds if (timing := _timing(each.details.get))}
    if settings.most_slowdown is None or not now:
        return []
    flows = [each for each in of_ancestors(new, settings.since, directory) if each.evidence.hardware == new.hardware]
    found = []
    # The same workload may have been timed at another width, or compiled.
    key = speeds[0].details.get("step_key")
    for recipe in (name for name in new.backends if name in now):
        emulated = recipe in new.emulated
        for flow in flows:
            then = _recorded(flow, recipe) if flow.measured(recipe, THROUGHPUT, "speed", "step_key") == key else None
            # Or a slow-down would fail once, and then be the standard that the next commit is held to.
            tainted = flow.measured(recipe, THROUGHPUT, "slowdown", "held") == 0 and not settings.since
            if then and not tainted and flow.evidence.backends.get(recipe) == new.backends[recipe]:
                baseline = _recorded(flow, BASELINE)
                in_bf16 = now[BASELINE].since(baseline) if baseline and BASELINE in now else None
                own, source = now[recipe].since(then), f"commit {str(flow.evidence.commit)[:10]} (flow {flow.run_id})"
                most = settings.most_slowdown
                found.append(judge_slowdown(recipe, own, in_bf16, most, source=source, emulated=emulated))
                break
        else:
            which = f"commit {settings.since}" if settings.since else "an earlier commit"
            message = (
                f"no flow of {which} timed this workload and backend on {new.hardware.get('name')}; "
                "run one with --commit REV, without throughput.most_slowdown"
            )
            found.append(Finding(THROUGHPUT, "slowdown", recipe, Status.SKIPPED, message, required=not emulated))
    return found


def of_ancestors(new: Evidence, since: str | None, directory: Path) -> list[Recorded]:
    """Finished flows of clean trees and the same workload, the nearest commit's newest first.

    Evidence belongs to a tree, so a flow stands for the nearest ancestor that has its tree, as after a squash merge.
    """
    earlier: list[git.Revision] = []
    if since:
        earlier = [git.resolve(directory, since)]
    elif new.commit:
        own = [git.Revision(new.commit, new.tree)] if new.dirty else []
        earlier = [*own, *git.ancestors(directory, new.commit, ANCESTORS)]
    farthest_first = reversed(list(enumerate(earlier)))
    distance = {name: index for index, each in farthest_first for name in (each.commit, each.tree) if name}
    flows = history.flows({WORKLOAD_TAG: new.workload, "fp8gate.dirty": "false", VERDICT_TAG: None}) if earlier else ()
    kept = []
    for flow in (each for each in flows if not each.deleted and each.evidence.is_for(new.folder)):
        if places := [distance[name] for name in (flow.evidence.commit, flow.evidence.tree) if name in distance]:
            evidence = replace(flow.evidence, commit=earlier[min(places)].commit)
            kept.append((min(places), replace(flow, evidence=evidence)))
    return [flow for _, flow in sorted(kept, key=lambda each: each[0])]


def _recorded(flow: Recorded, subject: str) -> Timing | None:
    return _timing(lambda detail: flow.measured(subject, THROUGHPUT, "speed", detail))


def _timing(detail: Callable[[str], float | None]) -> Timing | None:
    values = [value for each in fields(Timing) if (value := detail(each.name)) is not None]
    return Timing(*values) if len(values) == len(fields(Timing)) else None
