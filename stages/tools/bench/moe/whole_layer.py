"""Each library's forward and backward pass through a whole layer of SwiGLU experts, from the tokens' choices on."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends.te_experts import Expert
from fp8gate.kernels.expert_mlp import expert_mlp
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.routing import routes_of
from fp8gate.stages.tools.bench.moe import contenders
from fp8gate.stages.tools.bench.moe.cases import WholeLayer
from fp8gate.stages.tools.bench.moe.contenders import LOOP, Contender, Pass
from fp8gate.validation.arms import BASELINE


@dataclass(frozen=True)
class Tokens:
    x: Tensor
    gates: Tensor
    chosen: Tensor
    dy: Tensor
    sizes: list[int]


Layer = Callable[[Tokens], Pass]
Grouped = Callable[[Tensor, Any], Tensor]
"""From rows and their groups, as the library takes them, to the rows of the result."""


def weights_for(shape: WholeLayer, draw: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """Scaled so that the activation sees values near 1."""
    gate_up, down = draw(shape.experts, 2 * shape.k, shape.n), draw(shape.experts, shape.n, shape.k)
    return gate_up.mul_(shape.n**-0.5).requires_grad_(), down.mul_(shape.k**-0.5).requires_grad_()


def batch_for(shape: WholeLayer, sizes: list[int], draw: Callable[..., Tensor]) -> Tokens:
    """The routes are dealt to the tokens at random, so a token may visit an expert twice."""
    x, dy = (draw(sum(sizes) // shape.top_k, shape.n) for _ in range(2))
    experts = torch.arange(shape.experts).repeat_interleave(torch.tensor(sizes))
    chosen = experts[torch.randperm(len(experts), generator=torch.Generator().manual_seed(0))].view(-1, shape.top_k)
    gates = draw(*chosen.shape).float().softmax(1)
    return Tokens(x.requires_grad_(), gates.requires_grad_(), chosen.to(x.device), dy.float(), sizes)


@contextlib.contextmanager
def opened(contender: Contender, weights: tuple[Tensor, Tensor]) -> Iterator[Layer]:
    """Raises Unsupported if the contender cannot run these weights here."""
    if contender == LOOP:
        yield _of_experts([contenders.masters_over(weight) for weight in weights], contextlib.nullcontext)
    elif contender.backend == "torch":
        contenders.require_grouped_mm(weights[0].device)
        gemms = [functools.partial(_grouped_mm, weight) for weight in weights]
        yield lambda tokens: _around(gemms, weights, tokens, functools.partial(_routed, tokens), contextlib.nullcontext)
    else:
        fp8 = contender.recipe != BASELINE
        with contenders.backend_of(contender, weights[0].device) as backend:
            layers: list[Any] = [contenders.experts_over(backend, weight, fp8=fp8) for weight in weights]
            scope = backend.autocast if fp8 else contextlib.nullcontext
            if not isinstance(layers[0][0], Expert):
                yield _of_experts(layers, scope)
                return

            def layer(tokens: Tokens) -> Pass:
                # Transformer Engine takes padded groups and their sizes on the host, so its routes come free.
                routed = _padded(tokens, backend.multiple if fp8 else 1)
                modules = [experts[0].grouped.module for experts in layers]
                return _around(modules, _parameters(layers), tokens, lambda: routed, scope)

            yield layer


def _parameters(layers: Sequence[Experts]) -> list[Tensor]:
    return [layer.get_parameter("weight") for experts in layers for layer in experts]


def _pass(forward: Callable[[], Tensor], weights: Sequence[Tensor], tokens: Tokens) -> Pass:
    def run() -> Sequence[Tensor]:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, (tokens.x, tokens.gates, *weights), tokens.dy)

    def parts(results: Sequence[Tensor]) -> list[Tensor]:
        matrices = [matrix for weight in results[3:] for matrix in (weight if weight.ndim == 3 else [weight])]
        return [*results[:3], *itertools.compress(matrices, tokens.sizes * 2)]

    return Pass(run, parts)


def _of_experts(layers: Sequence[Experts], scope: Callable[[], Any]) -> Layer:
    def forward(tokens: Tokens) -> Tensor:
        with scope():
            return expert_mlp(tokens.x, routes_of(tokens.chosen, len(layers[0])), tokens.gates, *layers)

    return lambda tokens: _pass(functools.partial(forward, tokens), _parameters(layers), tokens)


# ---- The rivals: a library's grouped GEMMs, with compiled steps around them that gather and never scatter ----


@dataclass(frozen=True)
class Routed:
    order: Tensor
    """Of each row, its route. Padding repeats route 0."""
    positions: Tensor
    groups: Tensor | list[int]


def _routed(tokens: Tokens) -> Routed:
    routes = routes_of(tokens.chosen, len(tokens.sizes))
    return Routed(routes.order, routes.positions(), routes.offsets)


def _padded(tokens: Tokens, multiple: int) -> Routed:
    routed, missing = _routed(tokens), [-size % multiple for size in tokens.sizes]
    runs = zip(routed.order.split(tokens.sizes), missing, strict=True)
    order = torch.cat([nn.functional.pad(run, (0, count)) for run, count in runs])
    shifts = torch.tensor([0, *itertools.accumulate(missing)], device=order.device)
    sizes = [size + count for size, count in zip(tokens.sizes, missing, strict=True)]
    return Routed(order, routed.positions + shifts[tokens.chosen], sizes)


def _grouped_mm(weight: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(rows, weight.mT, offsets)


def _around(
    gemms: Sequence[Grouped],
    weights: Sequence[Tensor],
    tokens: Tokens,
    route: Callable[[], Routed],
    scope: Callable[[], Any],
) -> Pass:
    apply: Callable[..., Tensor] = _Step.apply

    def forward() -> Tensor:
        routed = route()
        with scope():
            both = gemms[0](apply(_dispatch, _dispatch_back, tokens.x, routed.order, routed.positions), routed.groups)
            rows = gemms[1](apply(_swiglu, _swiglu_back, both), routed.groups)
        return apply(_combine, _combine_back, rows, tokens.gates, routed.order, routed.positions)

    return _pass(forward, weights, tokens)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], gradient: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.gradient = gradient
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradient(dy, *ctx.saved_tensors)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Once for each width, whatever the number of rows."""
    compiled = functools.cache(lambda: torch.compile(function, fullgraph=True, dynamic=False))

    def call(*tensors: Tensor) -> Any:
        tensors = tuple(tensor.detach() for tensor in tensors)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(*tensors)

    return call


@_compiled
def _dispatch(x: Tensor, order: Tensor, positions: Tensor) -> Tensor:
    return x[order // positions.shape[1]]


@_compiled
def _dispatch_back(drows: Tensor, x: Tensor, order: Tensor, positions: Tensor) -> tuple[Tensor | None, ...]:
    return functools.reduce(torch.add, drows[positions].float().unbind(1)).bfloat16(), None, None


@_compiled
def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=1)
    return nn.functional.silu(gate) * up


@_compiled
def _swiglu_back(dhidden: Tensor, both: Tensor) -> tuple[Tensor]:
    gate, up = both.chunk(2, dim=1)
    return (torch.cat([torch.ops.aten.silu_backward(dhidden * up, gate), dhidden * nn.functional.silu(gate)], dim=1),)


@_compiled
def _combine(rows: Tensor, gates: Tensor, order: Tensor, positions: Tensor) -> Tensor:
    return functools.reduce(torch.add, (rows[positions] * gates[..., None]).unbind(1))


@_compiled
def _combine_back(
    dy: Tensor, rows: Tensor, gates: Tensor, order: Tensor, positions: Tensor
) -> tuple[Tensor | None, ...]:
    is_routed = positions.flatten()[order] == torch.arange(order.shape[0], device=order.device)
    drows = dy[order // gates.shape[1]] * (gates.flatten()[order] * is_routed)[:, None]
    return drows.bfloat16(), (rows[positions] * dy[:, None]).sum(2), None, None
