"""Recording what goes in and out of linear layers during one forward and backward pass, without changing it."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass(eq=False)
class Call:
    """One call of a layer, each tensor as `[tokens, width]`."""

    x: Tensor
    y: Tensor | None = None
    dy: Tensor | None = None
    dx: Tensor | None = None


@dataclass(eq=False)
class Trace:
    """All calls of a layer, and the gradient that reached its master weight."""

    calls: list[Call] = field(default_factory=list)
    dweight: Tensor | None = None

    @property
    def trained(self) -> list[Call]:
        """The calls that the backward pass went through. Under recompute, each has a twin that it did not."""
        return [call for call in self.calls if call.dy is not None]


@contextmanager
def capture(layers: Mapping[str, nn.Module], weights: Mapping[str, Tensor]) -> Iterator[dict[str, Trace]]:
    traces = {name: Trace() for name in layers}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            trace = traces[name]
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(_before, trace)))
            hooks.enter_context(layer.register_forward_hook(functools.partial(_after, trace), prepend=True))
            if weights[name].requires_grad:
                hooks.enter_context(weights[name].register_hook(functools.partial(_keep, trace, "dweight")))
        yield traces


def _before(trace: Trace, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    # The gradient of a view is this layer's alone, even if other layers read the same input.
    x = inputs[0].view_as(inputs[0])
    trace.calls.append(Call(_rows(x)))
    if x.requires_grad and torch.is_grad_enabled():
        x.register_hook(functools.partial(_keep, trace.calls[-1], "dx"))
    return (x, *inputs[1:])


def _after(trace: Trace, _: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
    trace.calls[-1].y = _rows(y)
    if y.requires_grad:
        y.register_hook(functools.partial(_keep, trace.calls[-1], "dy"))
    # The model may change the output in place.
    return y.clone()


def _keep(record: Call | Trace, key: str, gradient: Tensor) -> None:
    setattr(record, key, _rows(gradient))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])
