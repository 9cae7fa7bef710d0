"""The settings of the flow that the gate is missing."""

import operator
from collections.abc import Iterable, Iterator, Sequence

from fp8gate.validation.findings import Status, Verdict
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.gate.policy import Policy
from fp8gate.validation.rules.forks import USE_WHOLE
from fp8gate.validation.stage_names import CONVERGENCE, STABILITY, STAGES


def overrides_for(policy: Policy, usual: Policy, flows: Iterable[Evidence]) -> Iterator[str]:
    """Where `policy` asks for more than the latest finished flow had. Without one, the profile gives `usual`."""
    # A flow that crashed needs no new seeds: run again, it reuses its arms.
    finished = [
        each.about(policy.recipes)
        for each in flows
        if each.profile == policy.profile and each.verdict not in (None, Verdict.ERROR) and not each.dirty
    ]
    flow = next(iter(finished), None) or Evidence(
        profile=usual.profile,
        margin=usual.largest_margin,
        steps=usual.least_steps,
        long_steps=usual.least_long_steps,
        pairs=usual.least_pairs,
        least_progress=usual.least_progress,
        progress=usual.least_progress,
        stages=dict.fromkeys(STAGES, Status.PASS),
    )
    yield f"profile={policy.profile}"
    if policy.recipes:
        yield f"recipes={_listed(policy.recipes)}"
    if policy.backend:
        yield f"backend={policy.backend}"
    if not set(policy.stages) <= {*flow.stages} & {*STAGES}:
        yield f"stages={_listed(policy.stages)}"
    if flow.steps < policy.least_steps:
        yield f"train.steps={policy.least_steps}"
    if flow.long_steps < policy.least_long_steps and STABILITY in policy.stages:
        yield f"stability.long_steps={policy.least_long_steps}"
    if flow.margin is None or flow.margin > policy.largest_margin:
        yield f"parity.margin={policy.largest_margin:g}"
    yield from _for_floors(flow, policy)
    if policy.design:
        yield f"parity.design={policy.design}"
    elif flow.stages.get(CONVERGENCE) == Status.INCONCLUSIVE and any(USE_WHOLE in each.reason for each in finished):
        # More seeds alone would meet the same doubt about the forks.
        yield USE_WHOLE
    if flow.forks_after(policy.latest_forks) or any(map(operator.lt, policy.latest_forks, usual.latest_forks)):
        yield f"parity.forks={_listed(policy.latest_forks)}"
    if flow.pairs < policy.least_pairs:
        yield f"parity.looks={_listed([policy.least_pairs * times for times in (1, 2, 4)])}"
    elif flow.stages.get(CONVERGENCE) == Status.INCONCLUSIVE and flow.seeds:
        yield f"parity.seeds={_listed(range(max(flow.seeds) + 1, max(flow.seeds) + 1 + len(flow.seeds)))}"


def _for_floors(flow: Evidence, policy: Policy) -> Iterator[str]:
    """The held-out size and the share of FLOPs depend on the data and the model, so no one setting is sure to do."""
    if flow.progress is not None and flow.progress < policy.least_progress > flow.least_progress:
        yield f"parity.least_progress={policy.least_progress:g}"
    steps = max(flow.steps, policy.least_steps, 1)
    if flow.fp8_step_share is not None and flow.fp8_step_share < policy.least_fp8_step_share:
        yield f"train.bf16_warmup={(1 - policy.least_fp8_step_share) / 2:.2g}"
    if flow.probes is not None and flow.probes < policy.least_probes:
        yield f"probes.interval={max(1, steps // (2 * policy.least_probes))}"


def _listed(values: Sequence[object]) -> str:
    return f"[{','.join(map(str, values))}]"
