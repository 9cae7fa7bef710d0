"""From a failing case to a small one that still fails."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.conformance.alone.cast_cases import CastCase
from fp8gate.stages.conformance.alone.gemm_cases import GemmCase
from fp8gate.stages.conformance.alone.layer_check import OPERANDS
from fp8gate.stages.conformance.alone.layer_script import LayerCase, settled
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.sample_tensors import round_up

Case = CastCase | GemmCase | LayerCase

ATTEMPTS = 40
"""Runs spent on one failure: enough to halve three sides of 256 down to the least, trying both halves."""
MOST_CALLS = 32
"""In a case that is still worth cutting down: a layer's life has about twenty."""
LEAST_SIDE = 16
"""No side is cut finer than this, which FP8 GEMMs on a GPU ask for."""


def shrink(case: Case, subject: Subject, fails: Callable[[Case], bool]) -> Case:
    """Greedily. A failure that needs many calls is too rare or too slow to follow, and is kept whole."""
    if isinstance(case, GemmCase) and case.calls > MOST_CALLS:
        return case
    if isinstance(case, LayerCase) and case.rounds * sum(step.times for step in case.steps) > MOST_CALLS:
        return case
    candidates = _smaller(case, subject)
    for _ in range(ATTEMPTS):
        if (candidate := next(candidates, None)) is None:
            break
        if fails(candidate):
            case, candidates = candidate, _smaller(candidate, subject)
    return case


def _smaller(case: Case, subject: Subject) -> Iterator[Case]:
    unit = round_up(LEAST_SIDE, subject.multiple)
    if isinstance(case, CastCase):
        rows, columns = (_halves(length, unit) for length in case.x.shape)
        yield from (replace(case, x=case.x[part]) for part in rows)
        yield from (replace(case, x=case.x[:, part]) for part in columns)
    elif isinstance(case, GemmCase):
        yield from _smaller_gemms(case, subject.recipe, unit)
    else:
        yield from (settled(each, subject.recipe) for each in _smaller_layers(case, unit))


def _halves(length: int, unit: int, block: int = 0) -> list[slice]:
    """Cut between blocks while there are several."""
    cut = round_up(length // 2, round_up(block, unit) if 0 < block < length else unit)
    if cut >= length and 0 < block < length:
        cut = block
    return [slice(0, cut), slice(cut, length)] if 0 < cut < length else []


def _smaller_layers(case: LayerCase, unit: int) -> Iterator[LayerCase]:
    steps, whole = case.steps, slice(None)
    if len(steps) > 2:
        for kept in (steps[: len(steps) // 2], steps[len(steps) // 2 :], steps[:-2], steps[:-1], steps[1:]):
            if kept and kept[-1].action != "overlap" and kept[0].action != "accumulate":
                yield replace(case, steps=kept)
    for axis, length in enumerate(steps[0].shape):
        for part in _halves(length, unit):
            tokens, inputs, outputs = (part if each == axis else whole for each in range(3))
            cut = (s.holding([s.x[tokens, inputs], s.weight[outputs, inputs], s.dy[tokens, outputs]]) for s in steps)
            yield replace(case, steps=tuple(cut))


def _smaller_gemms(case: GemmCase, recipe: Recipe, unit: int) -> Iterator[GemmCase]:
    a_block, b_block = (recipe.block(role) for role, _ in OPERANDS[case.gemm])
    m, n, k = case.shape
    for part in _halves(k, unit, recipe.block_k):
        yield replace(case, a=_cut(case.a, 1, part, a_block), b=_cut(case.b, 1, part, b_block))
    yield from (replace(case, a=_cut(case.a, 0, part, a_block)) for part in _halves(m, unit, a_block[0]))
    yield from (replace(case, b=_cut(case.b, 0, part, b_block)) for part in _halves(n, unit, b_block[0]))


def _cut(operand: Quantised, axis: int, part: slice, block: tuple[int, int]) -> Quantised:
    data = operand.data.view(torch.uint8).narrow(axis, part.start, part.stop - part.start).view(operand.data.dtype)
    if not (side := block[axis]):
        return Quantised(data, operand.descale)
    first = part.start // side
    return Quantised(data, operand.descale.narrow(axis, first, -(-part.stop // side) - first))
