"""Running an attention function on each case, and judging its output and its three gradients."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.attention.bounds import FP8_ERROR, RESULTS, Agreement, Problem, measure
from fp8gate.stages.conformance.alone.layer_runner import activation_dtype, own_random_state
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.attention.cases import ORDINARY, Case, cases, with_nan
from fp8gate.stages.conformance.case_results import CaseResult, as_report, failure, guarded, summarise
from fp8gate.validation.findings import Report, Status

CLAIMS = {
    "output": "The output is within what the recipe's roundings explain",
    "dq": "The queries' gradient is within what the recipe's roundings explain",
    "dk": "The keys' gradient is within what the recipe's roundings explain",
    "dv": "The values' gradient is within what the recipe's roundings explain",
    "precision": "The output carries the rounding of the recipe's format",
    "non-finite": "A NaN stays visible",
    "inputs": "Inputs are left unchanged",
}
PRIMING_CALLS = 4
"""Under delayed scaling a call shows one more tensor's true amax: dO's, then dS's, then the three gradients'."""

COARSE = 1.55
"""Times the noise, on ordinary values. Every legal cast gives 1, stochastic rounding 1.4, and one bit less 1.7."""
CURE = (
    "; but it is within bounds on other values than powers of two. That is a small fault, unless the function "
    "multiplies, centres or rotates its inputs before it casts them: then use --transforms-inputs"
)

Attention = Callable[..., Any]


def check_attention(
    function: Attention, subject: Subject, *, seed: int = 0, backward: bool = True, transforms_inputs: bool = False
) -> Report:
    """`function(q, k, v, causal=False)`. Only the subject's recipe, device and multiple count.

    The first case that fails ends it.
    """
    recipe, multiple = subject.recipe, subject.multiple
    given = list(cases(recipe, multiple, seed, transformed=transforms_inputs))
    with own_random_state(subject.device):
        outcomes = _until_a_failure(function, subject, given, backward=backward)
        failed = [each for each in outcomes if each.status is Status.FAIL]
        exact = {case.name for case in given if case.problem.exact_inputs}
        if failed and all(each.check in RESULTS and each.value and each.case in exact for each in failed):
            spread = sorted(cases(recipe, multiple, seed, transformed=True), key=lambda c: c.name != failed[0].case)
            if not failure(_until_a_failure(function, subject, spread, backward=backward)):
                outcomes = [
                    replace(each, status=Status.INCONCLUSIVE, message=each.message + CURE) if each in failed else each
                    for each in outcomes
                ]
    claims = {check: claim for check, claim in CLAIMS.items() if backward or check not in RESULTS[1:]}
    return as_report(summarise(subject.recipe.name, claims, outcomes))


def _until_a_failure(function: Attention, subject: Subject, given: list[Case], *, backward: bool) -> list[CaseResult]:
    outcomes: list[CaseResult] = []
    for case in given:
        case = case if backward else replace(case, problem=replace(case.problem, do=None))
        outcomes += guarded(_run(function, subject, case), case.name, case.need)
        if failure(outcomes):
            return outcomes
    return outcomes + guarded(_run_nan(function, subject), "a NaN in a query", "extra")


def _run(function: Attention, subject: Subject, case: Case) -> Iterator[list[CaseResult]]:
    problem = case.problem
    for _ in range(1 + PRIMING_CALLS * bool(subject.recipe.history)):
        results, intact = _call(function, subject, problem)
    shapes = dict(zip(RESULTS, (each.shape for each in (problem.q, problem.q, problem.k, problem.v)), strict=True))
    where = f'in "{case.name}" (queries {list(problem.q.shape)}, keys {list(problem.k.shape)})'
    overwrote = CaseResult("inputs", case.name, Status.FAIL, f"The function wrote to its inputs {where}")
    outcomes = [CaseResult("inputs", case.name) if intact else overwrote]
    for name, result in list(results.items()):
        if not (isinstance(result, Tensor) and result.is_floating_point() and result.shape == shapes[name]):
            gave = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            cure = "; for a function without a backward pass, use --forward-only" * (name != "output")
            message = f"{name} {where}: gave {gave} where a float tensor {list(shapes[name])} was due{cure}"
            outcomes.append(CaseResult(name, case.name, Status.FAIL, message))
            del results[name]
    for name, agreement in measure(results, problem, subject.recipe).items():
        status = Status.PASS if agreement.ok else Status.FAIL
        outcomes.append(
            CaseResult(name, case.name, status, f"{name} {where}: {agreement.describe()}", agreement.excess)
        )
        if (case.name, name) == (ORDINARY, "output"):
            outcomes.append(_precision(agreement, subject.recipe.forward_format))
    yield outcomes


def _precision(output: Agreement, forward_format: str) -> CaseResult:
    if output.error < FP8_ERROR:
        message = f"The output is only {output.error:.1g} from the exact one, so this is not FP8 attention"
        return CaseResult("precision", ORDINARY, Status.WARN, message)
    if output.ok and output.error > COARSE * output.noise:
        message = (
            f"The output's error is {output.error / output.noise:.2g} times what {forward_format} explains "
            f"(limit {COARSE:g}); if the function uses another format, declare it with --forward-format"
        )
        return CaseResult("precision", ORDINARY, Status.FAIL, message)
    return CaseResult("precision", ORDINARY)


def _run_nan(function: Attention, subject: Subject) -> Iterator[list[CaseResult]]:
    problem, name = with_nan(subject.multiple), "a NaN in a query"
    output = _call(function, subject, problem)[0]["output"]
    if isinstance(output, Tensor) and output.shape == problem.q.shape:
        hidden = output.cpu()[problem.q.isnan().any(-1)].isfinite().any()
        message = "A NaN in a query was hidden, so a broken run would look healthy"
        yield [CaseResult("non-finite", name, Status.FAIL if hidden else Status.PASS, message)]


def _call(function: Attention, subject: Subject, problem: Problem) -> tuple[dict[str, Any], bool]:
    """The results by name, and whether the inputs are still as they were."""
    dtype = activation_dtype(subject.device)
    sources = [problem.q, problem.k, problem.v, *([] if problem.do is None else [problem.do])]
    given = [each.to(subject.device, dtype, copy=True) for each in sources]
    inputs = [each.requires_grad_(problem.do is not None) for each in given[:3]]
    with torch.set_grad_enabled(problem.do is not None):
        output = function(*inputs, causal=problem.causal)
    results = {"output": output.detach().clone() if isinstance(output, Tensor) else output}
    if problem.do is not None and isinstance(output, Tensor) and output.shape == problem.do.shape:
        if output.requires_grad:
            output.backward(given[3].to(output.dtype))
        results |= {name: each.grad for name, each in zip(RESULTS[1:], inputs, strict=True)}
    return results, all(torch.equal(now.detach().float().cpu(), was) for now, was in zip(given, sources, strict=True))
