"""The code under test, with what is declared about it: a backend's layer, or the user's class or function."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends import Backend, DelayedState
from fp8gate.kernels.recipes import GEMMS, Recipe


@dataclass(frozen=True, kw_only=True, eq=False)
class Subject:
    target: str
    """A backend's name, or MODULE:NAME."""
    recipe: Recipe
    device: torch.device
    accumulations: Mapping[str, Accumulation]
    """By GEMM."""
    multiple: int = 1
    """Every side of a case is rounded up to a multiple of this."""


@dataclass(frozen=True, kw_only=True, eq=False)
class GemmSubject(Subject):
    function: Callable[..., Any]
    """With the signature of `block_scaled_mm`."""


def _recompute(layer: nn.Module, x: Tensor) -> Any:
    # Stopping early would skip whatever the layer does to its state at the end of a forward pass.
    with set_checkpoint_early_stop(False):
        return checkpoint(layer, x, use_reentrant=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerSubject(Subject):
    build: Callable[..., nn.Module]
    """From inputs, outputs and perhaps `bias=True` to a new layer on the device."""
    built_in: bool = False
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    evaluating: Callable[[Iterable[nn.Module]], AbstractContextManager[object]] = nullcontext
    recompute: Callable[[nn.Module, Tensor], Any] = _recompute
    delayed_state: Callable[[nn.Module], Mapping[str, DelayedState]] = lambda layer: {}


def layer_of_backend(backend: Backend) -> LayerSubject:
    return LayerSubject(
        target=backend.name,
        recipe=backend.recipe,
        device=backend.device,
        accumulations={gemm: backend.accumulation(gemm) for gemm in GEMMS},
        multiple=backend.multiple,
        build=lambda inputs, outputs, bias=False: backend.linear(
            nn.Linear(inputs, outputs, bias, device=backend.device)
        ),
        built_in=True,
        autocast=backend.autocast,
        evaluating=backend.evaluating,
        recompute=backend.checkpoint,
        delayed_state=backend.delayed_state,
    )


def layer_of_class(cls: Callable[..., Any], declared: Subject) -> LayerSubject:
    def build(inputs: int, outputs: int, bias: bool = False) -> nn.Module:
        layer = cls(inputs, outputs, bias=bias)
        weight = getattr(layer, "weight", None)
        if not (isinstance(layer, nn.Module) and isinstance(weight, Tensor) and weight.shape == (outputs, inputs)):
            raise TypeError(f"{declared.target} must build a torch module with a weight[out_features, in_features]")
        return layer.to(declared.device)

    return LayerSubject(build=build, **vars(declared))
