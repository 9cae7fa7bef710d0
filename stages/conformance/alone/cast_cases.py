"""The tensors that a backend's own cast is shown."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.conformance import definition
from fp8gate.stages.conformance.sample_tensors import at_unit_scale, codes_and_ties, draw, in_bf16, round_up, stream

EXPONENTS = (-110, 127)
"""Of amax: from the least whose scale and descale are both normal FP32 numbers in every format, to FP32's largest."""
EDGES = (1.0, math.sqrt(2), 1.5, 1.75, 1.875, 1.9375)
"""Significands of amax at which one scale rule or another steps to the next power of two."""
STALE_SCALES = (1.0, 0.0123, 777.7, 3.1e7, 2.0**120)
"""Delayed scales that fit unit-sized data, flush most of it, or saturate it, the last even past FP32."""


@dataclass(frozen=True, eq=False)
class CastCase:
    name: str
    role: str
    x: Tensor
    """BF16 or FP32, as it is handed over."""
    scale: float | None = None
    layout: str = "contiguous"


def cast_cases(recipe: Recipe, role: str, multiple: int, seed: int) -> Iterator[CastCase]:
    random, name = stream(seed, f"casts of {role}"), recipe.format(role)
    side = round_up(256, multiple)

    def case(title: str, x: Tensor, layout: str = "contiguous", scale: float | None = None) -> CastCase:
        if recipe.history and scale is None:
            scale = definition.delayed_scale(x[x.isfinite()].abs().max().item(), recipe, role)
        return CastCase(f"{role}, {title}", role, x, scale, layout)

    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    in_range = every[every.abs() <= definition.largest(name)]
    yield case("every BF16 value in range", at_unit_scale(in_range, name, side, random).bfloat16())
    beside_ties = at_unit_scale(codes_and_ties(name, step=2.0**-23), name, round_up(128, multiple), random)
    yield case("ties and their FP32 neighbours", beside_ties * 2.0**-7)
    yield case("heavy tails", draw("heavy", side, side, random).bfloat16())
    yield case("zero blocks", draw("sparse", side, side, random))
    small = round_up(32, multiple)
    yield case("all zeros", torch.zeros(small, small))
    ragged = round_up(133, multiple), round_up(171, multiple)
    for layout in ("padded", "transposed"):
        yield case(f"ragged and {layout}", draw("varied", *ragged, random), layout)
    if recipe.history:
        for scale in STALE_SCALES:
            yield case(f"stale scale {scale:.3g}", draw("heavy", 2 * small, 2 * small, random), scale=scale)
    else:
        for x in _amax_sweep(recipe.block(role), multiple, random):
            yield case("amaxes of every size", x)
    yield case("amax under FP32's normal range", in_bf16(draw("normal", small, small, random) * 2.0**-130))
    for value in (math.nan, math.inf, -math.inf):
        x = draw("normal", small, small, random)
        x[3, 5] = value
        yield case(str(value), x)


def _amax_sweep(block: tuple[int, int], multiple: int, random: torch.Generator) -> Iterator[Tensor]:
    """Matrices whose blocks have amaxes at, and one BF16 step either side of, every edge, over all exponents."""
    edges = in_bf16(torch.tensor(EDGES))
    significands = torch.cat([edges, edges + 2.0**-7, torch.where(edges == 1, 1 - 2.0**-8, edges - 2.0**-7)])
    shape = [round_up(max(32, 2 * min(side, 128)), multiple) for side in block]
    sides = [min(side or length, length) for side, length in zip(block, shape, strict=True)]
    rows, columns = (-(-length // side) for side, length in zip(sides, shape, strict=True))
    count = round_up(2 * len(significands), rows * columns)
    exponents = torch.linspace(EXPONENTS[0] + 1, EXPONENTS[1], count).round()[torch.randperm(count, generator=random)]
    amaxes = torch.ldexp(significands[torch.arange(count) % len(significands)].double(), exponents).float()
    for grid in amaxes.view(-1, rows, columns):
        tiles = torch.rand(rows, columns, sides[0] * sides[1], generator=random) * 1.8 - 0.9
        peaks = torch.randint(tiles.shape[2], (rows, columns, 1), generator=random)
        tiles.scatter_(2, peaks, tiles.gather(2, peaks).sign())
        x = (tiles * grid[..., None]).view(rows, columns, *sides).transpose(1, 2).reshape(rows * sides[0], -1)
        yield in_bf16(x[: shape[0], : shape[1]])
