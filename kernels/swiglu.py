"""A SwiGLU MLP whose activation is computed inside the quantiser.

The activation and its gradient are an MLP's largest tensors. Here they go to memory in FP8 only. Layers that something
watches are called one by one instead, with the same arithmetic between them. So a probe judges the very numbers that
the fused path gives, and conformance holds the two to the same bits.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends.native import Native
from fp8gate.kernels.fused_quantise import is_fused, push_each, rule_for
from fp8gate.kernels.hopper import casts, mlp
from fp8gate.kernels.linear import Linear, amax_of
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import Recipe

__all__ = ["swiglu_mlp"]


def swiglu_mlp(x: Tensor, gate_up: nn.Module, down: nn.Module) -> Tensor:
    """`down(silu(gate) * up)`, where `gate_up(x)` holds the gate and then the up projection.

    It is fused for BF16 inputs to `native` blockwise or delayed layers without bias, whose FFN width divides by 128.
    Other layers are simply called, on Hopper with one kernel for the activation between them.
    """
    if not (type(gate_up) is Linear and type(down) is Linear and fuses(gate_up, down)):
        return _plain(x, gate_up, down)
    rows = autocast(x).reshape(-1, x.shape[-1])
    if not (rows.dtype == torch.bfloat16 and is_fused(rows, down.kernels.recipe, "input")):
        return _plain(x, gate_up, down)
    if is_watched((gate_up, down)) or not has_backward(x, [gate_up.weight]):
        both: Tensor = gate_up(x)
        y: Tensor = down(swiglu(both.reshape(len(rows), -1)).view(*x.shape[:-1], -1))
        return y
    y = _FusedMlp.apply(rows, gate_up.weight, down.weight, gate_up, down)  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], down.out_features)


def fuses(gate_up: Linear, down: Linear) -> bool:
    """Whether the layers suit the fused path. Scales that need a first read would gain nothing from it."""
    recipe = down.kernels.recipe
    return (
        type(down.kernels) is Native
        and gate_up.kernels is down.kernels
        and recipe.uniform
        and (recipe.history > 0 or recipe.block("input") == (1, casts.SIDE))
        and gate_up.bias is None
        and down.bias is None
        and gate_up.out_features == 2 * down.in_features
        and down.in_features % casts.SIDE == 0
    )


def is_watched(modules: Iterable[nn.Module]) -> bool:
    """Whether skipping their calls would skip a hook, or a `forward` that was put in the place of theirs."""
    every = nn.modules.module
    shared = (every._global_forward_hooks, every._global_forward_pre_hooks)
    return any((*shared, every._global_backward_hooks, every._global_backward_pre_hooks)) or any(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
        for module in modules
    )


def has_backward(x: Tensor, weights: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(weight.requires_grad for weight in weights))


def autocast(x: Tensor) -> Tensor:
    """x in the type that autocast would give a linear layer."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def quantise_swiglu(
    both: Tensor, gradient: Tensor | None, recipe: Recipe, scale: Tensor | None = None
) -> tuple[Quantised, Quantised]:
    """Both orientations of SwiGLU's result, or, given that result's gradient, of the gradient of its input."""
    role, source = ("input", casts.SWIGLU) if gradient is None else ("gradient", casts.SWIGLU_GRADIENT)
    rule = rule_for(recipe, role, casts.STRIPS if scale is None else casts.GIVEN, source, turned=True)
    outputs = casts.cast(both, gradient, rule, scale)
    return Quantised(outputs[0], outputs[1], *outputs[4:]), Quantised(*outputs[2:4])


def _plain(x: Tensor, gate_up: nn.Module, down: nn.Module) -> Tensor:
    both = gate_up(x)
    if mlp.takes(both):
        hidden = swiglu(both.reshape(-1, both.shape[-1])).view(*both.shape[:-1], both.shape[-1] // 2)
    else:
        gate, up = both.chunk(2, dim=-1)
        hidden = nn.functional.silu(gate) * up
    y: Tensor = down(hidden)
    return y


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return mlp.swiglu(both, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        if mlp.takes_gradient(gradient):
            return mlp.swiglu(both, gradient)
        # `sliced.values_of` gives the same through an operator that torch cannot differentiate.
        gate, up = both.float().chunk(2, dim=1)
        sigmoid = gate.sigmoid()
        return torch.cat(
            [gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), gradient * gate * sigmoid], dim=1
        ).bfloat16()


def swiglu(both: Tensor) -> Tensor:
    """What the fused quantisers cast, as a BF16 tensor."""
    hidden: Tensor = _Swiglu.apply(both.bfloat16())  # type: ignore[no-untyped-call]
    return hidden


class _FusedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, first: Linear, second: Linear) -> Tensor:
        kernels = first.kernels
        up_scales, down_scales = ({} if layer.delayed is None else layer.delayed.current() for layer in (first, second))
        cast_x, x_by_token = kernels.quantise_both(x, "input", up_scales.get("input"))
        cast_gate_up, gate_up_by_output = kernels.quantise_both(gate_up, "weight", up_scales.get("weight"))
        both = kernels.multiply(cast_x, cast_gate_up, "fprop")
        cast_hidden, hidden_by_token = quantise_swiglu(both, None, kernels.recipe, down_scales.get("input"))
        cast_down, down_by_output = kernels.quantise_both(down, "weight", down_scales.get("weight"))
        turned = (x_by_token, gate_up_by_output, hidden_by_token, down_by_output)
        kept = [part for cast in turned for part in (cast.data, cast.descale)]
        if first.delayed is not None:
            # The fused casts always bring their own amax.
            seen = ((cast_x, x), (cast_gate_up, gate_up), (cast_hidden, both), (cast_down, down))
            kept += [up_scales["gradient"], down_scales["gradient"], *(amax_of(*pair) for pair in seen)]
        ctx.save_for_backward(both, *kept)
        ctx.layers = first, second
        return kernels.multiply(cast_hidden, cast_down, "fprop")

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (first, second), (both, *kept) = ctx.layers, ctx.saved_tensors
        kernels = first.kernels
        x, gate_up, hidden, down = (Quantised(*kept[at : at + 2]) for at in range(0, 8, 2))
        up_scale, down_scale, *amaxes = kept[8:] or [None, None]
        needs_dx, needs_dgate_up, needs_ddown = ctx.needs_input_grad[:3]
        cast_dy, dy_by_token = kernels.quantise_both(dy, "gradient", down_scale)
        ddown = kernels.multiply(dy_by_token, hidden, "wgrad") if needs_ddown else None
        dhidden = kernels.multiply(cast_dy, down, "dgrad")
        dboth, dboth_by_token = quantise_swiglu(both, dhidden, kernels.recipe, up_scale)
        dx = kernels.multiply(dboth, gate_up, "dgrad") if needs_dx else None
        dgate_up = kernels.multiply(dboth_by_token, x, "wgrad") if needs_dgate_up else None
        if amaxes:
            seen = [*amaxes[:2], amax_of(dboth, both), *amaxes[2:], amax_of(cast_dy, dy)]
            push_each([first.delayed, second.delayed], torch.stack(seen))
        return dx, dgate_up, ddown, None, None
