"""What a layer computed at each step, against the recipe's definition."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.blocks import amax
from fp8gate.kernels.bounds import BF16_ROUNDING, measure
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import ROLES
from fp8gate.stages.conformance import definition
from fp8gate.stages.conformance.alone.cast_check import LOST_INFINITY
from fp8gate.stages.conformance.alone.layer_runner import Pass, drive
from fp8gate.stages.conformance.alone.layer_script import ACTIONS, History, LayerCase, Scales, Step
from fp8gate.stages.conformance.alone.subjects import LayerSubject, Subject
from fp8gate.stages.conformance.case_results import CaseResult, failure, of_agreement
from fp8gate.stages.training.probes.taps.linear_call import wrong_bias_gradient
from fp8gate.validation.findings import Status

CLAIMS = {
    "fprop": "fprop is within its bound, element by element",
    "dgrad": "dgrad is within its bound, element by element",
    "wgrad": "wgrad is within its bound, element by element",
    "life": "The layer conforms across updates, evaluation, recompute, accumulation and resume",
    "repeats": "Every repeated call conforms",
    "bias": "A bias is added to the output, and gets the sum of the output's gradient",
    "non-finite": "NaN and infinity stay visible, and none arises from finite values",
    "inputs": "Inputs are left unchanged",
}
LEAST = torch.finfo(torch.float32).tiny
OPERANDS = {
    "fprop": (("input", False), ("weight", False)),
    "dgrad": (("gradient", False), ("weight", True)),
    "wgrad": (("gradient", True), ("input", True)),
}
"""Each GEMM's two roles, and whether its K runs down that tensor's rows."""


def run_layer(subject: LayerSubject, case: LayerCase) -> Iterator[list[CaseResult]]:
    """The outcomes of each step."""
    return judge_passes(subject, case, drive(subject, case))


def judge_passes(subject: LayerSubject, case: LayerCase, passes: Iterable[Pass]) -> Iterator[list[CaseResult]]:
    history = History(subject.recipe)
    judged: dict[tuple[Step, Scales], tuple[Pass, list[CaseResult]]] = {}
    for run in passes:
        where, choices, outcomes = _where(case, run), history.choices(), []
        earlier = judged.get((run.step, choices[0]))
        if earlier and all(_same(result, earlier[0].results.get(gemm)) for gemm, result in run.results.items()):
            outcomes = earlier[1]
        elif run.step.action != "unchecked":
            attempts = (_judge(subject, case, run, scales, where) for scales in choices)
            outcomes = next(attempts)
            if failure(outcomes):
                outcomes = next((other for other in attempts if not failure(other)), outcomes)
            judged[run.step, choices[0]] = run, outcomes
        history.record(run.step)
        if case.check == "life" and run.step.action != "overlap" and not failure(outcomes):
            outcomes = [*outcomes, *_judge_history(subject, case, run, history, where)]
        if run.step.lenient and (wrong := failure(outcomes)):
            # The layer's state may now differ from the recipe's, so later steps would only repeat this.
            yield [replace(wrong, status=Status.WARN, message=f"{wrong.message}; do not use this layer that way")]
            return
        if run.overwritten:
            message = f"The layer wrote to its {' and '.join(run.overwritten)} {where}"
            yield [CaseResult("inputs", case.name, Status.FAIL, message), *outcomes]
        else:
            yield [CaseResult("inputs", case.name), *outcomes]


def _judge(subject: Subject, case: LayerCase, run: Pass, scales: Scales, where: str) -> list[CaseResult]:
    tensors, outcomes = dict(zip(ROLES, run.step.tensors, strict=True)), []
    finite = all(amax(each).isfinite() for each in tensors.values())
    casts: dict[tuple[str, bool], Quantised] = {}

    def operand(gemm: str, role: str, by_rows: bool) -> Quantised:
        x, scale = tensors[role].T if by_rows else tensors[role], scales[ROLES.index(role)]
        if not subject.recipe.uniform:
            return definition.operand(x, subject.recipe, gemm, role, scale)
        if (role, by_rows) not in casts:
            rows, k = subject.recipe.block(role)
            if by_rows and rows == k:
                return operand(gemm, role, False).transposed()
            casts[role, by_rows] = definition.cast(x, subject.recipe, role, scale)
        return casts[role, by_rows]

    for gemm, result in run.results.items():
        check, title = case.check or gemm, f"{gemm} {where}"
        a, b = (tensors[role].T if by_rows else tensors[role] for role, by_rows in OPERANDS[gemm])
        if problem := malformed(result, (len(a), len(b))):
            outcomes.append(CaseResult(check, case.name, Status.FAIL, f"{title}: {problem}"))
        elif not (a.numel() and b.numel()):
            stale = CaseResult(check, case.name, Status.FAIL, f"{title}: not zero, though there was nothing to sum")
            outcomes.append(stale if result.count_nonzero() else CaseResult(check, case.name))
        elif run.step.action == "extreme":
            # Hardware may flush such values to zero, so no more is asked than that nothing is made up.
            sound = (result.detach().cpu().double().abs() <= 2 * a.double().abs() @ b.double().abs().T + LEAST).all()
            wrong = CaseResult(check, case.name, Status.FAIL, f"{title}: not finite, or too large; cap the scale")
            outcomes.append(CaseResult(check, case.name) if sound else wrong)
        elif run.step.action == "biased" and gemm == "fprop":
            left, right = (operand(gemm, *each) for each in OPERANDS[gemm])
            outcomes.append(_judge_bias(subject, run, left, right, CaseResult(check, case.name), where))
        elif finite:
            left, right = (operand(gemm, *each) for each in OPERANDS[gemm])
            agreement = measure(result, left, right, subject.accumulations[gemm])
            outcomes.append(of_agreement(check, case.name, agreement, title))
        else:
            outcomes.append(_judge_non_finite(result.cpu(), a, b, CaseResult(check, case.name), title))
    return outcomes


def _judge_bias(
    subject: Subject, run: Pass, x: Quantised, weight: Quantised, passed: CaseResult, where: str
) -> CaseResult:
    y, bias, sums = run.results["fprop"].cpu().double(), run.step.bias, subject.accumulations["fprop"]
    gradient = run.layer.get_parameter("bias").grad
    # The bias and the sum are each rounded once more.
    agreement = measure(y - bias, x, weight, sums, BF16_ROUNDING * (y.abs() + bias.abs()))
    if not agreement.ok and gradient is None and measure(y, x, weight, sums).ok:
        return replace(passed, status=Status.WARN, message="The layer ignores its bias: build it only without one")
    if not agreement.ok:
        return of_agreement(passed.check, passed.case, agreement, f"fprop {where}")
    dy = run.step.dy
    # A layer may sum the gradient before its cast, or after either of its casts.
    casts = (
        definition.operand(dy, subject.recipe, "dgrad", "gradient", None),
        definition.operand(dy.T, subject.recipe, "wgrad", "gradient", None).transposed(),
    )
    summed = (dy, *(cast.dequantise() for cast in casts))
    problems = (
        ["gets no gradient"] if gradient is None else [wrong_bias_gradient(gradient.cpu(), each) for each in summed]
    )
    return replace(passed, status=Status.FAIL, message=f"The bias {where} {problems[0]}") if all(problems) else passed


def _judge_non_finite(result: Tensor, a: Tensor, b: Tensor, passed: CaseResult, title: str) -> CaseResult:
    """Libraries differ in what else a non-finite value spoils, but it must reach every sum that it is part of."""
    for spoils, status, text in (
        (Tensor.isnan, Status.FAIL, "a NaN was hidden, so a broken run would look healthy"),
        (Tensor.isinf, Status.WARN, f"an infinity was saturated; {LOST_INFINITY}"),
    ):
        if ((spoils(a).any(1)[:, None] | spoils(b).any(1)) & result.isfinite()).any():
            return replace(passed, status=status, message=f"{title}: {text}")
    return passed


def _judge_history(
    subject: LayerSubject, case: LayerCase, run: Pass, history: History, where: str
) -> Iterator[CaseResult]:
    """A history that can be seen must hold each amax once. Libraries differ on zeros and on the oldest slot."""
    for role, state in subject.delayed_state(run.layer).items():
        kept = [each for each in state.history.tolist() if each]
        seen = [each for each in history.amaxes[ROLES.index(role)] if each]
        if kept != seen and not (len(seen) == subject.recipe.history and kept == seen[1:]):
            message = f"The {role} history {where} holds {_amaxes(kept)}, not {_amaxes(seen)}"
            yield CaseResult("life", case.name, Status.FAIL, message)


def _amaxes(history: list[float]) -> str:
    return f"{len(history)} amaxes ending in [{', '.join(f'{each:.4g}' for each in history[-3:])}]"


def malformed(result: Any, shape: tuple[int, int]) -> str | None:
    if isinstance(result, Tensor) and result.is_floating_point() and result.shape == shape:
        return None
    gave = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
    return f"gave {gave} where a float tensor {list(shape)} was due"


def _same(result: Any, earlier: Any) -> bool:
    return isinstance(result, Tensor) and isinstance(earlier, Tensor) and torch.equal(result, earlier)


def _where(case: LayerCase, run: Pass) -> str:
    tokens, inputs, outputs = run.step.shape
    where = f'in "{case.name}" ({tokens} tokens, {inputs} to {outputs})'
    if not case.check:
        return where
    how = " ".join(each for each in (ACTIONS[run.step.action], run.step.note) if each)
    return f"{where} at step {run.number}" + (f", {how}" if how else "")
