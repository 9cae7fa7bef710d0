"""The operands that a block-scaled GEMM is shown."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from fp8gate.kernels.formats import FORMATS
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import GEMMS, Recipe
from fp8gate.stages.conformance import definition
from fp8gate.stages.conformance.alone.layer_cases import LONG_K, TILE
from fp8gate.stages.conformance.alone.layer_check import OPERANDS
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.sample_tensors import LAYOUTS, draw, round_up, stream

CALLS = 400
"""A fault in one call of a hundred escapes so many once in 55 checks, and one in twenty never."""


@dataclass(frozen=True, eq=False)
class GemmCase:
    name: str
    gemm: str
    a: Quantised
    b: Quantised
    check: str
    need: str = "core"
    layout: str = "contiguous"
    calls: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        """M, N, K."""
        return self.a.data.shape[0], self.b.data.shape[0], self.a.data.shape[1]


@dataclass(frozen=True)
class GemmSpec:
    name: str
    shape: tuple[int, int, int]
    """M, N, K."""
    data: str = "varied"
    gemm: str = "fprop"
    exponents: tuple[int, int] = (0, 0)
    """Powers of two by which the descales of `a` and `b` are moved."""
    layout: str = "contiguous"
    check: str = ""
    calls: int = 1

    @property
    def core(self) -> bool:
        plain = self.gemm == "fprop" and self.layout == "contiguous" and self.data != "non-finite"
        return plain and self.shape[2] <= LONG_K and not any(length % TILE for length in self.shape)


def product_plans(subject: Subject) -> Iterator[GemmSpec]:
    cube = (TILE, TILE, TILE)
    for gemm in GEMMS:
        yield GemmSpec("varied magnitudes", (256, 256, 256), gemm=gemm)
        yield GemmSpec("heavy tails", (128, 384, 640), "heavy", gemm)
        yield GemmSpec("every pair of codes", (256, 256, 256), "codes", gemm)
        yield GemmSpec("subnormals", cube, "subnormal", gemm)
        yield GemmSpec("zero blocks", (256, 256, 384), "sparse", gemm)
        # A sum that is never promoted loses several percent of positive data by right, which is slow to confirm.
        declared = subject.accumulations[gemm]
        narrow = declared.model != "fp32" and declared.promote_every is None
        yield GemmSpec("long K", (128, 128, LONG_K), "normal" if narrow else "positive", gemm)
        yield GemmSpec("ragged", (133, 171, 333), gemm=gemm)
    yield GemmSpec("all zeros", cube, "zero")
    for exponents in ((-95, 30), (30, -95), (85, -30), (-30, 85), (-40, -40), (40, 40)):
        yield GemmSpec(f"descales moved by 2^{exponents[0]} and 2^{exponents[1]}", (128, 256, 256), exponents=exponents)
    # On a GPU, more tiles than it has multiprocessors: a persistent kernel must come back for more.
    on_cpu = subject.device.type == "cpu"
    yield GemmSpec("many tiles", (1152, 640, 384) if on_cpu else (4224, 2304, 1152))
    for shape in ((1, 1, 1), (1, 256, 256), (256, 1, 128), (77, 128, 256), (128, 200, 256), (96, 160, 224)):
        yield GemmSpec("ragged", shape)
    for k in (16, 129, 272, 1000):
        yield GemmSpec("ragged K", (128, 128, k))
    for layout in LAYOUTS[1:]:
        yield GemmSpec(layout, (256, 384, 256), layout=layout)
    for shape in ((128, 128, 144), (45, 150, 300)):
        yield GemmSpec("ragged and padded", shape, layout="padded")
    yield GemmSpec("very long K", (128, 128, 32768), "normal")


def behaviour_plans(subject: Subject) -> Iterator[GemmSpec]:
    """Cases that mean something only once ordinary products are right."""
    on_cpu = subject.device.type == "cpu"
    yield GemmSpec("non-finite codes", (128, 128, 256), "non-finite", check="non-finite")
    yield GemmSpec("repeated calls", (256, 256, 256) if on_cpu else (2048, 2048, 1024), check="repeats", calls=CALLS)


def gemm_cases(subject: Subject, seed: int, plans: Iterable[GemmSpec]) -> Iterator[GemmCase]:
    for plan in plans:
        m, n, k = (round_up(length, subject.multiple) for length in plan.shape)
        name = f"{plan.name}, {plan.gemm} {m}x{n}x{k}"
        random = stream(seed, name)
        operands = []
        for rows, (role, _), exponent in zip((m, n), OPERANDS[plan.gemm], plan.exponents, strict=True):
            operand = _operand(plan.data, rows, k, subject.recipe, role, random)
            operands.append(replace(operand, descale=operand.descale * 2.0**exponent))
        a, b = operands
        need = "core" if plan.core else "extra"
        yield GemmCase(name, plan.gemm, a, b, plan.check or plan.gemm, need, plan.layout, plan.calls)


def _operand(data: str, rows: int, k: int, recipe: Recipe, role: str, random: torch.Generator) -> Quantised:
    if data not in ("codes", "subnormal", "non-finite"):
        return definition.cast(draw(data, rows, k, random), recipe, role)
    name = recipe.format(role)
    varied = definition.cast(draw("varied", rows, k, random), recipe, role)
    values = definition.code_values(name)
    codes = varied.data.view(torch.uint8)
    if data == "codes":
        # One product in each sum, so that a small code cannot hide behind a large one.
        finite = torch.from_numpy(np.flatnonzero(np.isfinite(values))).byte()
        codes = torch.zeros_like(codes)
        codes[:, k // 2 + 5] = finite[torch.arange(rows) % len(finite)]
    elif data == "subnormal":
        small = torch.from_numpy(np.flatnonzero(np.abs(values) < 2.0 ** FORMATS[name].least_normal_exponent)).byte()
        codes = small[torch.randint(len(small), codes.shape, generator=random)]
    else:
        for row, code in enumerate(np.flatnonzero(~np.isfinite(values)).tolist()):
            codes[3 + 7 * row, int(torch.randint(k, (), generator=random))] = code
    return Quantised(codes.view(varied.data.dtype), varied.descale)
