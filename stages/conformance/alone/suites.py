"""Whole checks: which cases are run on what, and what happens to a failure."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.backends import Backend
from fp8gate.kernels.recipes import FLAVOURS, PRECISIONS, ROLES, SCALE_RULES, Recipe
from fp8gate.stages.conformance import definition
from fp8gate.stages.conformance.alone import cast_check, gemm_check, layer_cases, layer_check
from fp8gate.stages.conformance.alone.cast_cases import CastCase, cast_cases
from fp8gate.stages.conformance.alone.fused_check import check_fused
from fp8gate.stages.conformance.alone.gemm_cases import GemmCase, behaviour_plans, gemm_cases, product_plans
from fp8gate.stages.conformance.alone.layer_runner import activation_dtype, own_random_state
from fp8gate.stages.conformance.alone.layer_script import LayerCase, Step, settled
from fp8gate.stages.conformance.alone.saved_cases import save
from fp8gate.stages.conformance.alone.shrinking import Case, shrink
from fp8gate.stages.conformance.alone.subjects import GemmSubject, LayerSubject, Subject, layer_of_backend
from fp8gate.stages.conformance.case_results import CaseResult, as_report, failure, guarded, summarise
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status

KNOWN_FLOORS = (0.0, 1e-12, 1e-4)
"""Of amax: Transformer Engine's, torchao's and DeepGEMM's."""


def check_backend(backend: Backend, *, seed: int = 0, evidence: Path | None = None) -> list[Finding]:
    """A backend's casts and scales, its layer's three GEMMs, and that layer's life across steps.

    The first failure of each check is saved in the folder `evidence`. An exception from the backend becomes an
    inconclusive finding of the check `crash`, which `as_report` turns into an error.
    """
    subject = layer_of_backend(backend)
    with own_random_state(subject.device):
        cases = (case for role in ROLES for case in cast_cases(backend.recipe, role, backend.multiple, seed))
        outcomes = _run_all(cases, subject, backend, evidence)
        outcomes += _layer_outcomes(subject, seed, evidence, thorough=False)
    findings = summarise(backend.recipe.name, cast_check.CLAIMS | layer_check.CLAIMS, outcomes)
    return findings + check_fused(backend, experts=False, seed=seed)


def check_layer(subject: LayerSubject, *, seed: int = 0, evidence: Path | None = None) -> Report:
    with own_random_state(subject.device):
        outcomes = _layer_outcomes(subject, seed, evidence, thorough=True)
    return as_report(summarise(subject.recipe.name, layer_check.CLAIMS, outcomes))


def check_gemm(subject: GemmSubject, *, seed: int = 0, evidence: Path | None = None) -> Report:
    """The report's `extra` says how the function was seen to accumulate, and its error against K."""
    seen: dict[str, Any] = {"accumulation": None, "error_against_k": None}
    outcomes = _run_all(gemm_cases(subject, seed, product_plans(subject)), subject, None, evidence)
    if not failure(outcomes):
        outcomes += _run_all(gemm_cases(subject, seed, behaviour_plans(subject)), subject, None, evidence)
    probed = guarded(gemm_check.describe_gemm(subject, seed, seen), "the probe of its accumulation", "extra")
    if not failure(outcomes):
        outcomes += probed
    return replace(as_report(summarise(subject.recipe.name, gemm_check.CLAIMS, outcomes)), extra=seen)


def replay(case: Case, subject: Subject, backend: Backend | None = None) -> Report:
    """One saved case. Casts need the `backend`."""
    outcomes = _run(case, subject, backend)
    claims = cast_check.CLAIMS | (gemm_check.CLAIMS if isinstance(case, GemmCase) else layer_check.CLAIMS)
    ran = {outcome.check for outcome in outcomes}
    findings = summarise(subject.recipe.name, {check: claims[check] for check in claims if check in ran}, outcomes)
    # Intact inputs alone show nothing about the saved failure.
    return as_report([replace(each, required=False) if each.check == "inputs" else each for each in findings])


def save_layer(
    folder: Path,
    backend: Backend,
    name: str,
    x: Tensor,
    weight: Tensor,
    dy: Tensor,
    scales: Mapping[str, Tensor | float] | None = None,
) -> str:
    """Save what the layer `name` saw inside a model, and return the command that replays it on a new layer.

    Delayed scaling passes the scales of that step, by role. If a new layer of this backend fails on the tensors,
    they are cut down first. If it does not, the fault lies in the model's state or wiring, and they are kept whole.
    """
    subject, recipe, dtype = layer_of_backend(backend), backend.recipe, activation_dtype(backend.device)
    x, dy = (each.detach().flatten(0, -2).to(dtype).float().cpu() for each in (x, dy))
    step = Step(x, weight.detach().float().cpu(), dy)
    steps: tuple[Step, ...] = (step,)
    if recipe.history:
        lead_in = step.tensors
        if scales:
            tops = (definition.largest(recipe.format(r)) / 2**recipe.margin / float(scales[r]) for r in ROLES)
            x, weight, dy = (torch.full_like(each, top) for each, top in zip(step.tensors, tops, strict=True))
            lead_in = x.to(dtype).float(), weight, dy.to(dtype).float()
        steps = (Step(*lead_in, action="unchecked"), step)
    case: Case = LayerCase(name, steps)
    with own_random_state(subject.device):
        if wrong := failure(_run(case, subject, backend)):
            case = _smallest(case, wrong.check, subject, backend)
    return save(folder, subject, case)


def _layer_outcomes(subject: LayerSubject, seed: int, evidence: Path | None, *, thorough: bool) -> list[CaseResult]:
    def run(cases: Iterable[LayerCase]) -> list[CaseResult]:
        return _run_all((settled(case, subject.recipe) for case in cases), subject, None, evidence)

    outcomes = run(layer_cases.gemm_cases(subject, seed, thorough))
    if failure(outcomes):
        # A wrong GEMM would fail every later case too, and be blamed on the layer's state.
        return outcomes
    any_shape = all(each.status is Status.PASS for each in outcomes)
    return outcomes + run(layer_cases.life_cases(subject, seed, thorough, any_shape))


def _run_all(
    cases: Iterable[Case], subject: Subject, backend: Backend | None, evidence: Path | None
) -> list[CaseResult]:
    outcomes: list[CaseResult] = []
    failed: set[str] = set()
    for case in cases:
        for outcome in _run(case, subject, backend):
            if outcome.status is Status.FAIL and outcome.check not in failed:
                failed.add(outcome.check)
                outcome = replace(outcome, message=outcome.message + _hint(case, subject))
                if evidence is not None:
                    smallest = _smallest(case, outcome.check, subject, backend)
                    try:
                        outcome = replace(outcome, replay=save(evidence, subject, smallest))
                    except OSError as error:
                        outcome = replace(outcome, message=f"{outcome.message} (not saved: {error})")
            outcomes.append(outcome)
    return outcomes


def _run(case: Case, subject: Subject, backend: Backend | None) -> list[CaseResult]:
    if isinstance(case, CastCase) and backend is not None:
        return guarded(cast_check.run_cast(backend, case), case.name, "core")
    if isinstance(case, GemmCase) and isinstance(subject, GemmSubject):
        return guarded(gemm_check.run_gemm(subject, case), case.name, case.need)
    if isinstance(case, LayerCase) and isinstance(subject, LayerSubject):
        return guarded(layer_check.run_layer(subject, case), case.name, case.need)
    raise CannotJudge(f"{subject.target} cannot run the case {case.name!r}, which was saved for another kind of target")


def _smallest(case: Case, check: str, subject: Subject, backend: Backend | None) -> Case:
    def fails(candidate: Case) -> bool:
        return failure(each for each in _run(candidate, subject, backend) if each.check == check) is not None

    return shrink(case, subject, fails)


def _hint(case: Case, subject: Subject) -> str:
    """Name one changed field under which a user's layer would pass this case. The verdict follows what was declared."""
    if not (isinstance(subject, LayerSubject) and isinstance(case, LayerCase)) or subject.built_in or case.check:
        return ""
    for field, value, recipe in _neighbours(subject.recipe):
        outcomes = _run(settled(case, recipe), replace(subject, recipe=recipe), None)
        if all(each.status is Status.PASS for each in outcomes):
            return f" (this case conforms with --{field.replace('_', '-')} {value}: declare that if it is meant)"
    return ""


def _neighbours(recipe: Recipe) -> Iterator[tuple[str, object, Recipe]]:
    formats = ("e4m3", "e5m2")
    rules = SCALE_RULES[:2] if recipe.history else SCALE_RULES
    choices: dict[str, tuple[Any, ...]] = {
        "amax_floor": KNOWN_FLOORS,
        "scale_rule": rules,
        "forward_format": formats,
        "gradient_format": formats,
        "flavour": FLAVOURS,
    }
    for field, values in choices.items():
        for value in values:
            if value != getattr(recipe, field):
                yield field, value, replace(recipe, **{field: value})
    for gemm in ("wgrad", "dgrad") if recipe.uniform else ():
        for value in PRECISIONS[1:]:
            yield gemm, value, replace(recipe, **dict[str, Any]({gemm: value}))
