"""Any recipe on any device: real FP8 codes, multiplied in FP32."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from fp8gate.kernels.attention.emulated import EmulatedAttention
from fp8gate.kernels.backends.base import Backend, DelayedState, views_of
from fp8gate.kernels.linear import Linear
from fp8gate.kernels.quantise import Quantised, quantise


class Emulated(Backend):
    name = "emulated"
    emulated = True
    has_attention = True

    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised:
        return quantise(x, self.recipe, role, scale)

    def quantise_both(self, x: Tensor, role: str, scale: Tensor | None = None) -> tuple[Quantised, Quantised]:
        cast = self.quantise(x, role, scale)
        rows, k = self.recipe.block(role)
        return cast, cast.transposed() if rows == k else self.quantise(x.T, role, scale)

    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        kind = self.device.type
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            return (a.dequantise() @ b.dequantise().T).bfloat16()

    def linear(self, master: nn.Linear) -> nn.Module:
        return Linear(master, self)

    def attention(self, heads: int, width: int) -> nn.Module:
        return EmulatedAttention(self.recipe)

    def delayed_state(self, layer: nn.Module) -> dict[str, DelayedState]:
        return views_of(layer.delayed if isinstance(layer, Linear) else None)
