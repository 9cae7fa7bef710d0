"""A layer of SwiGLU experts, from the tokens to the weighted sum of their results, as one fused path.

The quantisers gather the routed tokens, compute SwiGLU and apply the routes' weights to the gradient, so none of those
tensors reaches memory in BF16. As in `swiglu.py`, experts that something watches are called step by step, with the same
arithmetic between them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels import sliced
from fp8gate.kernels.backends.native import InOneLaunch
from fp8gate.kernels.grouped import Experts, gemm_of
from fp8gate.kernels.grouped_gemm import MULTIPLE, Products, Rows, check_operands, parts_of, through_layers
from fp8gate.kernels.hopper import casts, mlp
from fp8gate.kernels.quantise import Quantised, stand_in
from fp8gate.kernels.routing import Routes
from fp8gate.kernels.swiglu import autocast, has_backward, is_watched, swiglu

__all__ = ["SwigluExperts", "expert_mlp"]


def expert_mlp(x: Tensor, routes: Routes, gates: Tensor, gate_up: Experts, down: Experts) -> Tensor:
    """For each token of `x[tokens, K]`, its experts' `down(silu(gate) * up)`, weighted by `gates[tokens, top_k]`.

    The sum is FP32. It is fused for BF16 tokens and `native` experts on Hopper, whose width divides by 128, and the
    host then waits for nothing. Other experts are simply called.
    """
    x = autocast(x)
    if not (fuses(gate_up, down) and x.dtype == torch.bfloat16 and type(routes) is Routes):
        gate, up = gate_up(routes.dispatch(x), routes.offsets).chunk(2, dim=-1)
        return routes.combine(down(nn.functional.silu(gate) * up, routes.offsets), gates)
    _check(x, routes, gates, gate_up, down)
    order, offsets, gates = routes.order.contiguous(), routes.offsets.contiguous(), gates.float()
    (up_weights, up_scales), (down_weights, down_scales) = parts_of(list(gate_up)), parts_of(list(down))
    y: Tensor
    if is_watched((gate_up, down, *gate_up, *down)) or not has_backward(x, up_weights):
        positions = routes.positions()
        rows = _Dispatch.apply(x, order, positions, True)  # type: ignore[no-untyped-call]
        rows = down(swiglu(gate_up(rows, offsets)), offsets).bfloat16()
        y = _Combine.apply(rows, gates, order, positions)  # type: ignore[no-untyped-call]
        return y
    first = Products.of(_gemm(gate_up).recipe, up_weights, up_scales, x.device, dgrad=x.requires_grad)
    second = Products.of(_gemm(down).recipe, down_weights, down_scales, x.device, dgrad=True)
    y = _FusedExperts.apply(x, gates, order, offsets, first, second, *up_weights, *down_weights)  # type: ignore[no-untyped-call]
    return y


class SwigluExperts(nn.Module):
    """The same experts without the routing: called like `Experts`, on rows that stand expert after expert.

    SwiGLU is computed inside the quantiser wherever `expert_mlp` would do that, with the same bits.
    """

    def __init__(self, gate_up: Experts, down: Experts) -> None:
        super().__init__()
        if len(gate_up) != len(down):
            raise ValueError(f"gate_up has {len(gate_up)} experts, but down has {len(down)}")
        self.gate_up, self.down = gate_up, down

    def forward(self, rows: Tensor, offsets: Tensor, given: Quantised | None = None) -> Tensor:
        """`given` is as in `through_layers`, and only for one-launch experts that nothing watches."""
        gate_up, down = self.gate_up, self.down
        fused = fuses(gate_up, down) and (rows := autocast(rows)).dtype == torch.bfloat16
        if fused and not is_watched((gate_up, down, *gate_up, *down)) and has_backward(rows, gate_up.parameters()):
            return self._fused(rows, offsets, given)
        if given is None:
            both = gate_up(rows, offsets)
        else:
            both = through_layers(_gemm(gate_up).recipe, list(gate_up), rows, offsets, given)
        gate, up = both.chunk(2, dim=-1)
        y: Tensor = down(swiglu(both) if fused else nn.functional.silu(gate) * up, offsets)
        return y

    def _fused(self, rows: Tensor, offsets: Tensor, given: Quantised | None) -> Tensor:
        (up_weights, up_scales), (down_weights, down_scales) = parts_of(list(self.gate_up)), parts_of(list(self.down))
        check_operands(rows, up_weights[0], offsets, len(up_weights))
        first = Products.of(_gemm(self.gate_up).recipe, up_weights, up_scales, rows.device, dgrad=rows.requires_grad)
        second = Products.of(_gemm(self.down).recipe, down_weights, down_scales, rows.device, dgrad=True)
        y: Tensor = _FusedRows.apply(rows, offsets.contiguous(), given, first, second, *up_weights, *down_weights)  # type: ignore[no-untyped-call]
        return y


def dispatch(x: Tensor, routes: Routes, *, gather: bool) -> Tensor:
    """`routes.dispatch` of BF16 tokens on Hopper, with the fused path's gradient. Without `gather`, a `stand_in`."""
    rows: Tensor = _Dispatch.apply(x, routes.order, routes.positions(), gather)  # type: ignore[no-untyped-call]
    return rows


def combine(rows: Tensor, routes: Routes, gates: Tensor) -> Tensor:
    """`routes.combine` of BF16 rows on Hopper, by the fused path's kernels."""
    y: Tensor = _Combine.apply(rows, gates.float(), routes.order, routes.positions())  # type: ignore[no-untyped-call]
    return y


def fuses(gate_up: Experts, down: Experts) -> bool:
    """Whether the experts suit the fused path."""
    if not all(type(experts) is Experts and isinstance(_gemm(experts), InOneLaunch) for experts in (gate_up, down)):
        return False
    first, second = gate_up.first, down.first
    return bool(
        first.out_features == 2 * second.in_features
        and second.in_features % casts.SIDE == 0
        and first.in_features % MULTIPLE == second.out_features % MULTIPLE == 0
    )


def _gemm(experts: Experts) -> Any:
    return gemm_of(experts.first)


def _check(x: Tensor, routes: Routes, gates: Tensor, gate_up: Experts, down: Experts) -> None:
    """The kernels trust these sizes."""
    tokens, inputs = x.shape[0], gate_up[0].in_features
    wanted = [(tokens, inputs), (tokens, routes.top_k), (tokens * routes.top_k,), (len(gate_up),), (len(down),)]
    got = [tuple(tensor.shape) for tensor in (x, gates, routes.order, routes.offsets, routes.offsets)]
    if got != wanted:
        raise ValueError(
            f"expected x, gates, the routes' order and their offsets of shapes {wanted[:4]}, got {got[:4]}"
        )
    if (routes.order.dtype, routes.offsets.dtype) != (torch.int64, torch.int32):
        raise ValueError("the routes' order must be int64 and their offsets int32, as routes_of gives them")
    if any(tensor.device != x.device for tensor in (gates, routes.order, routes.offsets)):
        raise ValueError(f"the gates and the routes must be on {x.device}, as x is")


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, positions: Tensor, gather: bool) -> Tensor:
        ctx.save_for_backward(positions)
        return sliced.values_of(x, casts.GATHERED, None, order) if gather else stand_in(x, (len(order), x.shape[1]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return mlp.sum_routes(gradient, ctx.saved_tensors[0], None), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gates: Tensor, order: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(rows, gates, order, positions)
        return mlp.sum_routes(rows, positions, gates)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rows, gates, order, positions = ctx.saved_tensors
        return sliced.values_of(dy, casts.WEIGHTED, gates, order), mlp.dot_routes(rows, positions, dy), None, None


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gates: Tensor,
        order: Tensor,
        offsets: Tensor,
        first: Products,
        second: Products,
        *weights: Tensor,
    ) -> Tensor:
        rows, kept = _forward(ctx, Rows(x, casts.GATHERED, None, order), offsets, None, first, second, weights)
        positions = Routes(order, offsets, gates.shape[1]).positions()
        ctx.save_for_backward(gates, order, positions, rows, *kept)
        return mlp.sum_routes(rows, positions, gates)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gates, order, positions, rows, *kept = ctx.saved_tensors
        drows, dweights = _backward(ctx, Rows(dy, casts.WEIGHTED, gates, order), kept)
        dx = None if drows is None else mlp.sum_routes(drows, positions, None)
        dgates = mlp.dot_routes(rows, positions, dy) if ctx.needs_input_grad[1] else None
        return dx, dgates, None, None, None, None, *dweights


class _FusedRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        offsets: Tensor,
        given: Quantised | None,
        first: Products,
        second: Products,
        *weights: Tensor,
    ) -> Tensor:
        results, kept = _forward(ctx, Rows(rows), offsets, given, first, second, weights)
        ctx.save_for_backward(*kept)
        return results

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        drows, dweights = _backward(ctx, Rows(dy), ctx.saved_tensors)
        return drows, None, None, None, None, *dweights


def _forward(
    ctx: Any,
    rows: Rows,
    offsets: Tensor,
    given: Quantised | None,
    first: Products,
    second: Products,
    weights: Sequence[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """Both GEMMs with SwiGLU between them, and the tensors that `_backward` needs."""
    experts = len(weights) // 2
    both, up_kept = first.forward(rows, weights[:experts], offsets, given)
    results, down_kept = second.forward(Rows(both, casts.SWIGLU), weights[experts:], offsets)
    ctx.products, ctx.experts, ctx.up_kept = (first, second), experts, len(up_kept)
    return results, [offsets, both, *up_kept, *down_kept]


def _backward(ctx: Any, dresults: Rows, saved: Sequence[Tensor]) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gradients of the rows and of each weight."""
    (first, second), (offsets, both, *kept), frozen = ctx.products, saved, [None] * ctx.experts
    dhidden, ddown = second.backward(dresults, kept[ctx.up_kept :], offsets)
    drows, dgate_up = first.backward(Rows(both, casts.SWIGLU_GRADIENT, dhidden), kept[: ctx.up_kept], offsets)
    return drows, [*(dgate_up or frozen), *(ddown or frozen)]
