"""A SwiGLU MLP whose activation is computed inside the blockwise quantiser.

The activation and its gradient are an MLP's largest tensors. Here they go to memory in FP8 only.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends.native import Native
from fp8gate.kernels.fused_quantise import is_fused, rule_for
from fp8gate.kernels.hopper import casts
from fp8gate.kernels.linear import Kernels, Linear
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import Recipe

__all__ = ["swiglu_mlp"]


def swiglu_mlp(x: Tensor, gate_up: nn.Module, down: nn.Module) -> Tensor:
    """`down(silu(gate) * up)`, where `gate_up(x)` holds the gate and then the up projection.

    It is fused for BF16 inputs to `native` blockwise layers without bias or hooks, whose FFN width divides by 128.
    Other layers are simply called, so probes, which are hooks, see all their GEMMs.
    """
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(gate_up, Linear) and isinstance(down, Linear) and _fuses(rows, gate_up, down):
        y: Tensor = _FusedMlp.apply(rows, gate_up.weight, down.weight, down.kernels)  # type: ignore[no-untyped-call]
        return y.view(*x.shape[:-1], down.out_features)
    gate, up = gate_up(x).chunk(2, dim=-1)
    plain: Tensor = down(nn.functional.silu(gate) * up)
    return plain


def _fuses(rows: Tensor, gate_up: Linear, down: Linear) -> bool:
    for layer in (gate_up, down):
        hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
        if hooked or layer.bias is not None:
            return False
    recipe = down.kernels.recipe
    return (
        isinstance(down.kernels, Native)
        and gate_up.kernels is down.kernels
        and recipe.uniform
        and recipe.block("input") == (1, casts.SIDE)
        and gate_up.out_features == 2 * down.in_features
        and down.in_features % casts.SIDE == 0
        and rows.dtype == torch.bfloat16
        and is_fused(rows, recipe, "input")
    )


def quantise_swiglu(both: Tensor, gradient: Tensor | None, recipe: Recipe) -> tuple[Quantised, Quantised]:
    """Both orientations of SwiGLU's result, or, given that result's gradient, of the gradient of its input."""
    role, source = ("input", casts.SWIGLU) if gradient is None else ("gradient", casts.SWIGLU_GRADIENT)
    outputs = casts.cast(both, gradient, rule_for(recipe, role, casts.STRIPS, source, turned=True))
    return Quantised(*outputs[:2]), Quantised(*outputs[2:])


class _FusedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, kernels: Kernels) -> Tensor:
        cast_x, x_by_token = kernels.quantise_both(x, "input")
        cast_gate_up, gate_up_by_output = kernels.quantise_both(gate_up, "weight")
        both = kernels.multiply(cast_x, cast_gate_up, "fprop")
        cast_hidden, hidden_by_token = quantise_swiglu(both, None, kernels.recipe)
        cast_down, down_by_output = kernels.quantise_both(down, "weight")
        kept = (x_by_token, gate_up_by_output, hidden_by_token, down_by_output)
        ctx.save_for_backward(both, *[part for each in kept for part in (each.data, each.descale)])
        ctx.kernels = kernels
        return kernels.multiply(cast_hidden, cast_down, "fprop")

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kernels: Kernels = ctx.kernels
        both, *parts = ctx.saved_tensors
        x, gate_up, hidden, down = (Quantised(*parts[at : at + 2]) for at in range(0, len(parts), 2))
        needs_dx, needs_dgate_up, needs_ddown, _ = ctx.needs_input_grad
        cast_dy, dy_by_token = kernels.quantise_both(dy, "gradient")
        ddown = kernels.multiply(dy_by_token, hidden, "wgrad") if needs_ddown else None
        dboth, dboth_by_token = quantise_swiglu(both, kernels.multiply(cast_dy, down, "dgrad"), kernels.recipe)
        dx = kernels.multiply(dboth, gate_up, "dgrad") if needs_dx else None
        dgate_up = kernels.multiply(dboth_by_token, x, "wgrad") if needs_dgate_up else None
        return dx, dgate_up, ddown, None
