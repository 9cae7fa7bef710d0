"""Backends: each runs a recipe, or says why it cannot."""

import contextlib

import torch

from fp8gate.kernels.backends.ao import Torchao
from fp8gate.kernels.backends.base import Backend, DelayedState, Unsupported
from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.kernels.backends.native import Native
from fp8gate.kernels.backends.te import TransformerEngine
from fp8gate.kernels.recipes import Recipe

__all__ = ["BACKENDS", "Backend", "DelayedState", "Unsupported", "open_backend"]

BACKENDS: dict[str, type[Backend]] = {
    "te": TransformerEngine,
    "native": Native,
    "torchao": Torchao,
    "emulated": Emulated,
}
"""In the order in which `auto` tries them on a GPU."""


def open_backend(name: str, recipe: Recipe, device: torch.device | str) -> Backend:
    """The named backend, or with `auto` the first that runs the recipe on FP8 hardware, else `emulated`."""
    device = torch.device(device)
    if name == "auto":
        for backend in BACKENDS.values() if device.type == "cuda" else ():
            with contextlib.suppress(Unsupported):
                return backend(recipe, device)
        return Emulated(recipe, device)
    if name not in BACKENDS:
        raise Unsupported(f"unknown backend {name!r}; choose from auto, {', '.join(BACKENDS)}")
    return BACKENDS[name](recipe, device)
