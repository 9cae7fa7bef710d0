"""The block-scaled FP8 GEMM."""

import torch
from torch import Tensor

from fp8gate.kernels.quantise import Quantised


def block_scaled_mm(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor) -> Tensor:
    """FP8 `a[M, K]` times FP8 `b[N, K]` transposed, as BF16 `[M, N]`."""
    product = Quantised(a, a_descale).dequantise(torch.float64) @ Quantised(b, b_descale).dequantise(torch.float64).T
    return product.bfloat16()


def promotion_interval(block_k: int) -> int:
    """The most products that the Hopper path leaves in the narrow accumulator."""
    return 128
