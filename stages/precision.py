"""Switching a model's linear layers between BF16 and FP8, over one set of FP32 master weights."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from fp8gate.conf.schema import LayersConfig
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.linear import RoundedLinear


def is_selected(name: str, layers: LayersConfig) -> bool:
    """Whether the config asks for this layer in FP8."""
    return any(fnmatchcase(name, each) for each in layers.include) and not any(
        fnmatchcase(name, each) for each in layers.exclude
    )


@dataclass(frozen=True, eq=False)
class Conversion:
    """FP8 stand-ins for some of a model's layers, by name."""

    backend: Backend
    layers: dict[str, nn.Module]


class Precision:
    """Puts stand-ins into the model. They share the masters' parameters, so the optimiser never notices."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.masters = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
        self.bf16 = {name: self.bf16_layer(name, master) for name, master in self.masters.items()}
        self.active: Conversion | None = None
        self.use(None)

    def bf16_layer(self, name: str, master: nn.Linear) -> nn.Module:
        return RoundedLinear(master) if self.device.type == "cpu" else master

    def convert(self, backend: Backend, layers: LayersConfig) -> Conversion:
        selected = {name: master for name, master in self.masters.items() if is_selected(name, layers)}
        return Conversion(backend, {name: backend.linear(master) for name, master in selected.items()})

    def use(self, conversion: Conversion | None) -> None:
        """Run in FP8 from now on, or with None in BF16."""
        self.active = conversion
        for name, layer in (self.bf16 | (conversion.layers if conversion else {})).items():
            self.model.set_submodule(name, layer.train(self.model.training))

    @contextmanager
    def in_bf16(self) -> Iterator[None]:
        before = self.active
        self.use(None)
        try:
            yield
        finally:
            self.use(before)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Around each forward pass."""
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type != "cpu"),
            self.active.backend.autocast() if self.active else nullcontext(),
        ):
            yield
