"""What a block-scaled GEMM returned, against FP64 of its dequantised operands."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fp8gate.kernels.blackbox import LEAST_SIDE, UNSPLIT_SIDE, error_against_k, identify
from fp8gate.kernels.bounds import measure
from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.conformance.alone.gemm_cases import GemmCase
from fp8gate.stages.conformance.alone.layer_check import malformed
from fp8gate.stages.conformance.alone.subjects import GemmSubject
from fp8gate.stages.conformance.case_results import CaseResult, of_agreement
from fp8gate.stages.conformance.sample_tensors import Handed, round_up
from fp8gate.validation.findings import Status

CLAIMS = {
    "fprop": "Products of inputs and weights are within their bound, element by element",
    "dgrad": "Products of gradients and weights are within their bound, element by element",
    "wgrad": "Products of gradients and inputs are within their bound, element by element",
    "repeats": "Every repeated call conforms",
    "non-finite": "NaN and infinity reach their own sums and no others",
    "inputs": "Inputs are left unchanged",
}


def run_gemm(subject: GemmSubject, case: GemmCase) -> Iterator[list[CaseResult]]:
    """The outcomes of each call. Calls alternate between two inputs in the same memory, so a stale result shows."""
    variants = [(case.a, case.b), (_rolled(case.a), _rolled(case.b))][: case.calls]
    handed = [Handed(each, case.layout, subject.device) for each in _arguments(case.a, case.b)]
    on_device = [(_moved(a, subject.device), _moved(b, subject.device)) for a, b in variants]
    conforming: dict[int, Tensor] = {}
    for call in range(case.calls):
        variant = call % len(variants)
        if call:
            for each, values in zip(handed, _arguments(*on_device[variant]), strict=True):
                each.refill(values)
        result = call_gemm(subject, *(each.tensor for each in handed))
        where = f'In "{case.name}"' + (f", call {call + 1} of {case.calls}" if case.calls > 1 else "")
        names = ("a", "a_descale", "b", "b_descale")
        if overwritten := [name for name, each in zip(names, handed, strict=True) if not each.intact]:
            yield [CaseResult("inputs", case.name, Status.FAIL, f"{where}: wrote to {' and '.join(overwritten)}")]
        elif problem := malformed(result, case.shape[:2]):
            yield [CaseResult(case.check, case.name, Status.FAIL, f"{where}: {problem}")]
        elif variant not in conforming or not torch.equal(result, conforming[variant]):
            agreement = measure(result, *on_device[variant], subject.accumulations[case.gemm])
            conforming[variant] = result.clone()
            yield [CaseResult("inputs", case.name), of_agreement(case.check, case.name, agreement, where)]


def describe_gemm(subject: GemmSubject, seed: int, into: dict[str, Any]) -> Iterator[list[CaseResult]]:
    """Put how the function accumulates `into` a report. This judges nothing: bounds follow what is declared."""
    recipe = subject.recipe

    def grid(data: Tensor, role: str) -> Tensor:
        sides = [-(-length // side) if side else 1 for length, side in zip(data.shape, recipe.block(role), strict=True)]
        return torch.ones(sides, device=data.device)

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        result: Tensor = call_gemm(subject, a, grid(a, "input"), b, grid(b, "weight"))
        return result

    on_cpu, name = subject.device.type == "cpu", recipe.format("input")
    side = round_up(LEAST_SIDE if on_cpu else UNSPLIT_SIDE, subject.multiple)
    into["accumulation"] = asdict(identify(multiply, subject.device, name=name, side=side))
    errors = error_against_k(multiply, subject.device, name=name, side=side, seed=seed)
    into["error_against_k"] = [{"k": k, "error": error} for k, error in errors.items()]
    yield []


def call_gemm(subject: GemmSubject, *arguments: Tensor) -> Any:
    """The function's result, as a torch tensor if it speaks DLPack."""
    on_gpu = subject.device.type == "cuda"
    if on_gpu:
        # Another framework has streams of its own.
        torch.cuda.synchronize(subject.device)
    with torch.no_grad():
        result = subject.function(*arguments)
    if not isinstance(result, Tensor) and hasattr(result, "__dlpack__"):
        result = from_dlpack(result)
    if on_gpu:
        torch.cuda.synchronize(subject.device)
    return result.detach() if isinstance(result, Tensor) else result


def _arguments(a: Quantised, b: Quantised) -> tuple[Tensor, ...]:
    return a.data, a.descale, b.data, b.descale


def _rolled(operand: Quantised) -> Quantised:
    return Quantised(operand.data.view(torch.uint8).roll(1, 0).view(operand.data.dtype), operand.descale * 2)


def _moved(operand: Quantised, device: torch.device) -> Quantised:
    return Quantised(operand.data.view(torch.uint8).to(device).view(operand.data.dtype), operand.descale.to(device))
