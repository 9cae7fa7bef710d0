"""The release gate: does the recorded evidence for a tree satisfy a policy?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fp8gate.validation.findings import Finding, Report, Status, Verdict
from fp8gate.validation.gate import floors, libraries
from fp8gate.validation.gate.evidence import Evidence, judged
from fp8gate.validation.gate.pooling import same_trial
from fp8gate.validation.rules import serving
from fp8gate.validation.stage_names import ALL_STAGES, CONVERGENCE, SERVING, STABILITY, STAGES


@dataclass(frozen=True, kw_only=True)
class Policy:
    """It comes from whoever runs the gate, never from the commit."""

    profile: str
    stages: tuple[str, ...] = STAGES
    recipes: tuple[str, ...] = ()
    """That a flow must have judged; by default, any."""
    backend: str | None = None
    largest_margin: float
    least_progress: float = 0.0
    least_steps: int = 0
    least_long_steps: int = 0
    least_pairs: int = 0
    design: str | None = None
    """`forks` or `whole`; by default, either."""
    latest_forks: tuple[float, ...] = (0.1, 0.2, 0.6)
    """Later forks see less of the harm that is done early."""
    least_parameters: int = 0
    least_fp8_share: float = 0.0
    least_fp8_step_share: float = 0.0
    least_held_out_tokens: int = 0
    least_held_out_examples: int = 0
    least_probes: int = 0
    serving_variants: tuple[str, ...] = serving.VARIANTS
    largest_accuracy_margin: float = 0.3
    largest_agreement_margin: float = 10.0
    """These three apply if `stages` lists serving. `largest_margin` covers its loss and KL divergence."""
    architecture: str | None = None
    data_digest: str | None = None
    workload: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    same_libraries: bool = True
    """Whether the libraries that `versions` does not pin must be those of the gate's machine."""
    allow_waivers: bool = True
    allow_emulated: bool = False
    allow_unattested: bool = False
    allow_unjudged: bool = False
    """Whether a flow counts in which `probes.accept` let something go unchecked."""
    allow_altered_recipes: bool = False
    binding: tuple[str, ...] = ()
    """No key of a file: the floors that also refuse evidence which cannot show them. `floors.binding` finds them."""

    def __post_init__(self) -> None:
        if not self.stages or not set(self.stages) <= set(ALL_STAGES):
            raise ValueError(f"stages must list some of {', '.join(ALL_STAGES)}; got {list(self.stages)}")
        if not self.serving_variants or not set(self.serving_variants) <= set(serving.VARIANTS):
            raise ValueError(f"serving_variants must list some of {', '.join(serving.VARIANTS)}")
        if self.design not in (None, "forks", "whole"):
            raise ValueError(f"design must be forks or whole, got {self.design!r}")
        if len(self.latest_forks) != 3:
            raise ValueError("latest_forks must list three shares of the steps, as parity.forks does")
        if not 0 < self.largest_margin <= 100:
            raise ValueError(f"largest_margin must be above 0 and at most 100, got {self.largest_margin}")


def judge(
    flows: Mapping[str, Evidence],
    policy: Policy,
    *,
    subject: str,
    command: str,
    here: Mapping[str, str] | None = None,
    folder: str | None = None,
) -> Report:
    """`flows` are those of one tree by run ID, newest first. `command` is the one that would supply evidence.

    `here` holds the versions on the gate's machine, and `folder` is the one that is asked about. A failure on the
    clean tree stands, whatever passed before or since: else a retry could erase it.
    """

    def finding(status: Status, message: str, run: str | None = None, *, required: bool = True) -> Finding:
        if run and (model := flows[run].model):
            message += f"; it judged {judged(model, flows[run].folder, flows[run].config_file)}"
        return Finding("gate", "evidence", subject, status, message, required=required, details={"run": run})

    here = here if policy.same_libraries else None
    relevant = {run: flow for run, flow in flows.items() if flow.profile == policy.profile and flow.is_for(folder)}
    failed = {run: flow for run, flow in relevant.items() if not flow.dirty and flow.verdict == Verdict.FAIL}
    lifted = {run: why for run, flow in failed.items() if (why := _lifted(flow, policy, here))}
    notes = [
        finding(Status.WARN, f"flow {run} failed ({failed[run].reason}), but {why}", run, required=False)
        for run, why in lifted.items()
    ]
    if standing := [run for run in failed if run not in lifted]:
        cure = f"mend the code, or say why this does not count: fp8gate waive {' '.join(standing)} --reason TEXT"
        notes += [finding(Status.FAIL, f"flow {run} failed: {failed[run].reason}", run) for run in standing]
        return Report(notes + [finding(Status.SKIPPED, cure, required=False)] * policy.allow_waivers)
    refusals = []
    for run, whole in relevant.items():
        if run in lifted:
            continue
        flow = whole.about(policy.recipes)
        reasons = [*shortfalls(flow, policy), *_other_libraries(flow, policy, here), *_unpooled(run, flows, policy)]
        if not reasons:
            backends = ", ".join(f"{recipe} on {backend}" for recipe, backend in flow.backends.items())
            message = f"flow {run} passed at a margin of {flow.margin:g}% over {flow.steps} steps: {backends}"
            return Report([*notes, finding(Status.PASS, message.removesuffix(": "), run)])
        refusals.append(
            finding(Status.SKIPPED, f"flow {run} does not count: {'; '.join(reasons)}", run, required=False)
        )
    others = sorted({flow.profile for flow in flows.values()} - {policy.profile})
    others += sorted({f"the folder {flow.folder}" for flow in flows.values() if not flow.is_for(folder)})
    besides = f" (there are flows for {', '.join(others)})" if others else ""
    missing = f"no {policy.profile} flow that counts has passed{besides}; supply one with: {command}"
    return Report([*notes, *refusals, finding(Status.INCONCLUSIVE, missing)])


def _lifted(failure: Evidence, policy: Policy, here: Mapping[str, str] | None) -> str | None:
    """Why a failure no longer stands. Every subject that failed must have computed with a library that has changed."""
    if (excuse := failure.excuse) and policy.allow_waivers:
        return f"{excuse.by} {'waived it' if failure.waiver else 'approved its baseline'}: {excuse.reason}"
    changed = libraries.changed(failure, {**(here or {}), **policy.versions})
    # Evidence of the first release names only the first subject that failed, in its reason.
    subjects = failure.failing or [failure.reason.partition(":")[0]]
    causes = [sorted(libraries.computed_with(failure.about([each])) & changed.keys()) for each in subjects]
    return changed[causes[0][0]] if all(causes) else None


def _other_libraries(flow: Evidence, policy: Policy, here: Mapping[str, str] | None) -> Iterator[str]:
    if here is None:
        return
    for name, change in libraries.changed(flow, here).items():
        if name not in policy.versions:
            yield f"{change} as installed here"
    for name in sorted(libraries.computed_with(flow) - {*here, *policy.versions}):
        yield f"it ran on {name} {flow.versions[name]}, which is not installed here: pin versions.{name} in a policy"


def _unpooled(run: str, flows: Mapping[str, Evidence], policy: Policy) -> Iterator[str]:
    """A flow pools the seeds of those that had finished when it started. This finds the ones that had not."""
    flow, order = flows[run], list(flows)
    for other in order[order.index(run) + 1 :]:
        earlier = flows[other].about(policy.recipes)
        is_open = earlier.stages.get(CONVERGENCE) == Status.INCONCLUSIVE and same_trial(flow, earlier)
        if is_open and not set(earlier.seeds_seen) <= set(flow.seeds):
            yield f"it left out seeds of the inconclusive flow {other}: run it again, which pools them"


def ran_ignored_code(name: str) -> str:
    return f"it ran {name}, which git ignores, so the commit lacks it: add it with `git add --force`, or install it"


def shortfalls(flow: Evidence, policy: Policy) -> Iterator[str]:
    """Every reason why this flow is not the pass that the policy asks for."""
    if flow.dirty:
        yield ran_ignored_code(flow.ignored_code) if flow.ignored_code else "it ran on uncommitted changes"
    if flow.verdict is None:
        yield "it did not finish"
        return
    if flow.verdict == Verdict.ERROR:
        yield f"it crashed ({flow.reason})"
        return
    for stage in policy.stages:
        if (status := flow.stages.get(stage)) not in (Status.PASS, Status.WARN):
            yield f"{stage} was {status} ({flow.reason})" if status else f"it left out {stage}"
    if not (flow.attested or policy.allow_unattested):
        yield "it is unattested: nothing shows that its runs came from this tree or ran in FP8"
    if flow.passed_over and policy.workload is None:
        yield f"it left out the {flow.passed_over} of fp8gate.yaml; if that is meant, pin workload in a policy"
    if flow.accepted and not policy.allow_unjudged:
        yield f"it accepted {', '.join(flow.accepted)} without a check, which takes allow_unjudged in the policy"
    if flow.emulated and not policy.allow_emulated:
        yield f"it emulated {', '.join(flow.emulated)}"
    if missing := [recipe for recipe in policy.recipes if recipe not in flow.backends]:
        yield f"it left out {', '.join(missing)}"
    if flow.margin is None or not flow.margin <= policy.largest_margin:
        yield f"its margin is {flow.margin}%, above {policy.largest_margin:g}%"
    if CONVERGENCE in policy.stages:
        if policy.design not in (None, flow.design):
            yield f"its parity design is {flow.design}, not {policy.design}"
        if flow.forks_after(policy.latest_forks):
            yield f"it forked at {flow.forks} of the steps, later than {list(policy.latest_forks)}"
    if SERVING in policy.stages and SERVING in flow.stages:
        largest = dict.fromkeys(("loss", "kl"), policy.largest_margin)
        largest |= {"accuracy": policy.largest_accuracy_margin, "agreement": policy.largest_agreement_margin}
        yield from serving.shortfalls(flow.serving_margins, policy.serving_variants, largest)
    sizes = {
        "steps": (flow.steps, policy.least_steps),
        "steps in its long run": (flow.long_steps, policy.least_long_steps if STABILITY in policy.stages else 0),
        "pairs at its first look": (flow.pairs, policy.least_pairs),
        "parameters": (flow.parameters, policy.least_parameters),
    }
    for unit, (has, least) in sizes.items():
        if not has >= least:
            yield f"it has {has:,} {unit}, under {least:,}"
    yield from floors.shortfalls(flow, policy)
    backends = ", ".join(sorted({flow.backends.get(each, "none") for each in policy.recipes or flow.backends}))
    pins = {
        "backend": (backends, policy.backend),
        "architecture": (flow.hardware.get("architecture"), policy.architecture),
        "data digest": (flow.data_digest, policy.data_digest),
        "workload": (flow.workload, policy.workload),
        **{name: (flow.versions.get(name), version) for name, version in policy.versions.items()},
    }
    for name, (found, pinned) in pins.items():
        if pinned is not None and found != pinned:
            yield f"its {name} is {found or 'unknown'}, not {pinned}"


def foreseen(planned: Evidence, stages: Sequence[str], policy: Policy) -> list[str]:
    """Why the policy would refuse a flow that is about to run these stages, even if every check passed."""
    hoped = replace(
        planned,
        verdict=Verdict.PASS,
        stages=dict.fromkeys(stages, Status.PASS),
        progress=100.0,
        # Those of a trainer of the user's own show only when it runs.
        attested=True,
        parameters=planned.parameters or policy.least_parameters,
    )
    reasons = list(shortfalls(hoped, policy))
    if planned.least_progress < policy.least_progress:
        needed = f"it counts only if its baseline improves by {policy.least_progress:g}%"
        reasons.append(f"{needed}, and it asks for {planned.least_progress:g}% (least_progress)")
    return reasons
