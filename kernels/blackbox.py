"""How a GEMM accumulates, found from its results alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.accumulators import FLOAT32_FRACTION_BITS
from fp8gate.kernels.formats import decode, encode, format_named

Multiply = Callable[[Tensor, Tensor], Tensor]
"""FP8 `a[M, K]` and `b[N, K]` to `a @ b.T` without scales, in BF16 or anything finer."""

PROBE_K = 8192
LEAST_SIDE = 128
"""Rows that the probes fill."""
UNSPLIT_SIDE = 4096
"""Rows at which a GPU library has enough tiles not to split K, which would look like promotion."""
EXPONENTS = range(7, -7, -1)
"""Of the powers of two that are normal in every FP8 format."""
BIG = 2.0 ** EXPONENTS[0]
SMALL_PRODUCTS = 31
"""With the big one they fill a group on Hopper. Their sum is exact in BF16, and odd, so it needs the last bit."""
PLACES = (16, *range(32, 4096, 32))
"""The promotion intervals that can be told."""
GROWTH_KS = (128, 512, 2048, 8192, 32768)
GROWTH_ROWS = 256
"""Of each operand, whose products are compared with FP64."""


@dataclass(frozen=True)
class Identified:
    bits: int
    """Fraction bits that a sum keeps: 13 on Hopper and Ada, 23 in FP32. 26 is that or more, and 0 a wrong sum."""
    promote_every: int | None
    """Products after which a narrow sum moves to a wider one. None if it is not narrow, or stays past 4064."""

    @property
    def narrow(self) -> bool:
        """Whether a product that this sum loses would survive in FP32, so that promotion can be seen."""
        return 0 < self.bits <= FLOAT32_FRACTION_BITS - 2

    def __str__(self) -> str:
        if not self.bits:
            return "even a sum of equal products is wrong"
        kept = f"sums keep {self.bits} fraction bits"
        if not self.narrow:
            return kept + (", at least as many as FP32" if self.bits >= FLOAT32_FRACTION_BITS else "")
        if self.promote_every is None:
            return f"{kept} and are not promoted within {PLACES[-1]} products"
        return f"{kept} and are promoted every {self.promote_every} products"


def identify(multiply: Multiply, device: torch.device, *, name: str = "e4m3", side: int = LEAST_SIDE) -> Identified:
    """Each sum opens with a big product and closes with its negative. What is left shows which small ones survived."""
    if side < LEAST_SIDE:
        raise ValueError(f"the probe needs at least {LEAST_SIDE} rows, got {side}")

    def product(a: Tensor, b: Tensor) -> Tensor:
        a[:, 0], a[:, -1], b[:, 0], b[:, -1] = BIG, -BIG, BIG, BIG
        a, b = (_as_operand(each, name, side, device) for each in (a, b))
        return multiply(a, b)[:LEAST_SIDE, :LEAST_SIDE].double().cpu()

    powers = torch.tensor([2.0**exponent for exponent in EXPONENTS])
    small = torch.zeros(len(powers), PROBE_K)
    small[:, 1 : 1 + SMALL_PRODUCTS] = powers[:, None]
    left = product(small, small.clone())[: len(powers), : len(powers)]
    depths = torch.arange(len(powers))[:, None] + torch.arange(len(powers))
    lost = depths[left != SMALL_PRODUCTS * torch.outer(powers, powers)]
    bits = max(int(lost.min()) - 1, 0) if len(lost) else int(depths.max())
    if not (found := Identified(bits, None)).narrow:
        return found

    # One product too small for the narrow sum survives only if the big one has been moved out before it comes.
    depth = bits + 2
    a = torch.zeros(len(PLACES), PROBE_K)
    a[torch.arange(len(PLACES)), torch.tensor(PLACES)] = powers[depth // 2]
    left = product(a, torch.full((1, PROBE_K), powers[depth - depth // 2].item()))[: len(PLACES), 0]
    return Identified(bits, next((place for place, value in zip(PLACES, left.tolist(), strict=True) if value), None))


def error_against_k(
    multiply: Multiply,
    device: torch.device,
    *,
    name: str = "e4m3",
    side: int = LEAST_SIDE,
    ks: Sequence[int] = GROWTH_KS,
    seed: int = 0,
) -> dict[int, float]:
    """RMS error on standard normal data, as a multiple of that of the exact product rounded to BF16."""
    random, rows, errors = torch.Generator().manual_seed(seed), min(side, GROWTH_ROWS), {}
    for k in ks:
        a, b = (_as_operand(16 * torch.randn(rows, k, generator=random), name, side, device) for _ in range(2))
        left, right = (decode(each.view(torch.uint8)[:rows], name).double() for each in (a, b))
        exact = left @ right.T
        got = multiply(a, b)[:rows, :rows].to(exact)
        errors[k] = ((got - exact).norm() / (exact.bfloat16().double() - exact).norm()).item()
    return errors


def _as_operand(values: Tensor, name: str, rows: int, device: torch.device) -> Tensor:
    """FP8, with rows of zeros added."""
    codes = torch.zeros(rows, values.shape[1], dtype=torch.uint8, device=device)
    codes[: len(values)] = encode(values, name).to(device)
    return codes.view(format_named(name).dtype)
