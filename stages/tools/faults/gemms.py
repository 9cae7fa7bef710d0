"""Faults in GEMMs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends.base import CUBLAS_PROMOTION
from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.kernels.bounds import modelled_mm
from fp8gate.kernels.quantise import Quantised

TILE = 32
LONG_K = 1024
"""Under it the bit-exact model, which is slow, would lose next to nothing."""


class TwoPercentLarge(Emulated):
    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        return super().multiply(a, Quantised(b.data, b.descale * 1.02), gemm)


class SwapsGridAxes(Emulated):
    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        return super().multiply(Quantised(a.data, a.descale.T.reshape(a.descale.shape)), b, gemm)


class SkipsOutputTile(Emulated):
    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        product = super().multiply(a, b, gemm)
        product[16:32, TILE : 2 * TILE] = 0
        return product


class DropsLastKTile(Emulated):
    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        if gemm == "wgrad":
            codes = a.data.view(torch.uint8).clone()
            codes[:, -TILE:] = 0
            a = Quantised(codes.view(a.data.dtype), a.descale)
        return super().multiply(a, b, gemm)


class NeverPromotesWgrad(Emulated):
    """Declares Hopper's default mode, the hardest one to tell from its fast mode."""

    def accumulation(self, gemm: str) -> Accumulation:
        return Accumulation("hopper", CUBLAS_PROMOTION)

    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        if gemm != "wgrad" or a.data.shape[1] < LONG_K:
            return super().multiply(a, b, gemm)
        return modelled_mm(a, b, Accumulation("hopper")).bfloat16()


class Races(Emulated):
    calls = 0

    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        product = super().multiply(a, b, gemm)
        self.calls += 1
        if self.calls % 20 == 0 and product.shape[1] >= 2 * TILE:
            product[:16, :TILE] = product[:16, TILE : 2 * TILE].clone()
        return product


class SumsPadding(Emulated):
    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        tail = (0, -a.data.shape[1] % TILE)
        left, right = (pad(each.dequantise()[None], tail, mode="replicate")[0] for each in (a, b))
        with torch.autocast(self.device.type, enabled=False):
            return (left @ right.T).bfloat16()
