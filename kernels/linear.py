"""The FP8 linear layer, and the BF16 layer that it is compared with."""

import copy
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fp8gate.kernels.blocks import amax
from fp8gate.kernels.delayed import DelayedScales, is_recomputing
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import GEMMS, USES, Recipe


class Kernels(Protocol):
    """What a layer needs of its backend."""

    recipe: Recipe

    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised: ...

    def quantise_both(self, x: Tensor, role: str, scale: Tensor | None = None) -> tuple[Quantised, Quantised]:
        """`x` and its transpose, each quantised along its own last axis."""

    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        """`a @ b.T` as BF16."""


class SharedLinear(nn.Module):
    """A stand-in for a linear layer that trains the very same parameters."""

    def __init__(self, master: nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = master.weight.shape
        self.weight = master.weight
        self.bias: nn.Parameter | None = master.bias


class Linear(SharedLinear):
    """Runs fprop, dgrad and wgrad as the recipe says, over the master's high-precision weights.

    Delayed scales advance in the backward pass. So an evaluation or a recomputed forward pass changes nothing.
    """

    def __init__(self, master: nn.Linear, kernels: Kernels, scales: type[DelayedScales] = DelayedScales) -> None:
        super().__init__(master)
        self.kernels = kernels
        self.delayed = scales(kernels.recipe, master.weight.device) if kernels.recipe.history else None
        self.exceptions = None if kernels.recipe.uniform else _Exceptions(kernels)

    @property
    def gemms(self) -> Kernels:
        return self.kernels if self.exceptions is None else self.exceptions

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(kind := x.device.type):
            x = _as(torch.get_autocast_dtype(kind), x)
        rows = x.reshape(-1, self.in_features)
        scales = self.delayed.current() if self.delayed is not None else {}
        y: Tensor
        if torch.is_grad_enabled() and (x.requires_grad or self.weight.requires_grad):
            y = _Fp8Gemms.apply(rows, self.weight, self, scales)
        else:
            cast_rows = self.gemms.quantise(rows, "input", scales.get("input"))
            cast_weight = self.gemms.quantise(self.weight, "weight", scales.get("weight"))
            y = self.gemms.multiply(cast_rows, cast_weight, "fprop").to(x.dtype)
            if self.delayed is not None and self.training and torch.is_grad_enabled() and not is_recomputing():
                # A frozen layer has no backward pass in which to advance.
                seen = [amax_of(cast_rows, rows), amax_of(cast_weight, self.weight), self.delayed.scale.new_zeros(())]
                self.delayed.push(torch.stack(seen))
        y = y.view(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _Exceptions:
    """A backend's kernels under a recipe that treats its GEMMs or their operands differently."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self.recipe = kernels, kernels.recipe
        self.in_fp8 = {gemm: self.recipe.in_fp8(gemm) for gemm in GEMMS}
        self.reused = {role: self.recipe.reuses_fprop(gemms[1], role) for role, gemms in USES.items()}
        casts = {role: [self.recipe.cast(gemm, role) for gemm in gemms] for role, gemms in USES.items()}
        casters = {own: _with_recipe(kernels, own) for pair in casts.values() for own in pair if own}
        self.casters = {role: [casters[own] if own else None for own in pair] for role, pair in casts.items()}
        """By role, what casts the tensor and what casts its transpose."""

    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised:
        caster = self.casters[role][0]
        return Quantised.in_bf16(x) if caster is None else caster.quantise(x, role, scale)

    def quantise_both(self, x: Tensor, role: str, scale: Tensor | None = None) -> tuple[Quantised, Quantised]:
        first, second = self.casters[role]
        if second is not None and first is second:
            return second.quantise_both(x, role, scale)
        cast = self.quantise(x, role, scale)
        if second is not None:
            return cast, second.quantise_both(x, role, scale)[1]
        return cast, (cast if self.reused[role] or first is None else Quantised.in_bf16(x)).transposed()

    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        if self.in_fp8[gemm]:
            return self.kernels.multiply(a, b, gemm)
        left, right = a.widened().data, b.widened().data
        with torch.autocast(left.device.type, enabled=False):
            return (left.float() @ right.float().T).bfloat16() if left.is_cpu else left @ right.T


def _with_recipe(kernels: Kernels, recipe: Recipe) -> Kernels:
    twin = copy.copy(kernels)
    twin.recipe = recipe
    return twin


class _Fp8Gemms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Linear, scales: dict[str, Tensor]) -> Tensor:
        cast_x, x_by_token = layer.gemms.quantise_both(x, "input", scales.get("input"))
        cast_weight, weight_by_output = layer.gemms.quantise_both(weight, "weight", scales.get("weight"))
        amaxes = (amax_of(cast_x, x), amax_of(cast_weight, weight)) if layer.delayed is not None else ()
        ctx.save_for_backward(
            x_by_token.data, x_by_token.descale, weight_by_output.data, weight_by_output.descale, *amaxes
        )
        ctx.layer, ctx.gradient_scale = layer, scales.get("gradient")
        return _as(x.dtype, layer.gemms.multiply(cast_x, cast_weight, "fprop"))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer: Linear = ctx.layer
        x_data, x_descale, weight_data, weight_descale, *amaxes = ctx.saved_tensors
        cast_dy, dy_by_token = layer.gemms.quantise_both(dy, "gradient", ctx.gradient_scale)
        dx = dweight = None
        if ctx.needs_input_grad[0]:
            dx = layer.gemms.multiply(cast_dy, Quantised(weight_data, weight_descale), "dgrad")
        if ctx.needs_input_grad[1]:
            dweight = layer.gemms.multiply(dy_by_token, Quantised(x_data, x_descale), "wgrad")
        if layer.delayed is not None:
            layer.delayed.push(torch.stack([*amaxes, amax_of(cast_dy, dy)]))
        return dx, dweight, None, None


def _as(dtype: torch.dtype, y: Tensor) -> Tensor:
    """Under torch 2.11's compiler, a function that returns the result of a `to` that did nothing gets no gradient."""
    return y if y.dtype == dtype else y.to(dtype)


def amax_of(cast: Quantised, x: Tensor) -> Tensor:
    return amax(x) if cast.amax is None else cast.amax


class RoundedLinear(SharedLinear):
    """BF16 arithmetic for a CPU: operands and results rounded to BF16, sums in FP32.

    That is what a GPU's BF16 GEMM computes, and many times faster than CPU autocast without BF16 instructions.
    """

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else _Round.apply(self.bias)
        y: Tensor = _Round.apply(nn.functional.linear(_Round.apply(x), _Round.apply(self.weight), bias))
        return y


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.bfloat16().float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.bfloat16().float()
