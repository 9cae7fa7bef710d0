"""The products that the GEMM is measured on, and how far an output is from its reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import recipe_named

INPUTS = ("normal", "heavy-tailed")
OUTLIER_SHARE = 0.01
OUTLIER_FACTOR = 100.0


@dataclass(frozen=True, kw_only=True)
class Case:
    size: int
    """M and N."""
    k: int
    inputs: str
    seed: int = 0

    def __str__(self) -> str:
        return f"{self.size}x{self.size}x{self.k} {self.inputs}"

    def draw(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Float32 `a[M, K]` and `b[N, K]`, the same for one seed on one kind of device."""
        generator = torch.Generator(device).manual_seed(
            (self.size * 1_000_003 + self.k) * 2 + INPUTS.index(self.inputs) + self.seed * 1_000_000_007
        )
        both = torch.randn(2, self.size, self.k, device=device, generator=generator)
        if self.inputs == "heavy-tailed":
            outliers = torch.rand(both.shape, device=device, generator=generator) < OUTLIER_SHARE
            both = torch.where(outliers, both * OUTLIER_FACTOR, both)
        return both[0], both[1]


def cast(x: Tensor, block_rows: int, block_k: int) -> Quantised:
    """E4M3 with arbitrary FP32 scales. Descales of single rows are column-major, as the fused quantiser writes them."""
    recipe = recipe_named("blockwise", block_rows=block_rows, block_k=block_k, scale_rule="exact")
    operand = quantise(x, recipe, "input")
    return Quantised(operand.data, operand.descale.T.contiguous().T) if block_rows == 1 else operand


def exact_product(a: Quantised, b: Quantised) -> Tensor:
    return a.dequantise(torch.float64) @ b.dequantise(torch.float64).T


@dataclass(frozen=True, kw_only=True)
class Errors:
    rms: float
    """`|C - R| / |R|` in the Frobenius norm."""
    max: float
    """`max |C - R| / max |R|`."""
    floored: float
    """The largest `|C - R| / max(|R|, RMS of R)` of any element."""

    @classmethod
    def of(cls, output: Tensor, reference: Tensor) -> "Errors":
        error, size = (output.double() - reference).abs(), reference.abs()
        floored = error / size.clamp(min=size.square().mean().sqrt())
        rms, most, worst = torch.stack([error.norm() / size.norm(), error.max() / size.max(), floored.max()]).tolist()
        return cls(rms=rms, max=most, floored=worst)

    @classmethod
    def of_yardstick(cls, reference: Tensor) -> "Errors":
        """The yardstick is an exact sum, held in FP32 and rounded to BF16."""
        return cls.of(reference.float().bfloat16(), reference)

    def over(self, other: "Errors") -> "Errors":
        return Errors(rms=self.rms / other.rms, max=self.max / other.max, floored=self.floored / other.floored)
