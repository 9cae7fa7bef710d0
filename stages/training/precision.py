"""Switching a model's linear layers between BF16 and FP8, over one set of FP32 master weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import nn

from fp8gate.conf.schema import LayersConfig
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.backends.own import OwnLayers
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.linear import RoundedLinear
from fp8gate.stages.training.linear_layers import Layout, input_by_position
from fp8gate.validation.errors import CannotJudge


@dataclass(frozen=True, eq=False)
class Conversion:
    """The FP8 form of some of a model's layers, by name."""

    backend: Backend
    layers: dict[str, nn.Module]
    attention: dict[str, nn.Module] = field(default_factory=dict)
    """By the name of a built-in attention module, its FP8 core."""


class Precision:
    """Puts stand-ins into the model. They share the masters' parameters, so the optimiser never notices."""

    def __init__(self, model: nn.Module, device: torch.device, own: OwnLayers | None = None) -> None:
        self.model, self.device = model, device
        self.layout = Layout(model, own.classes if own else ())
        self.bf16 = {name: self.bf16_layer(master) for name, master in self.layout.plain.items()} | self.layout.own
        names = {master: name for name, master in self.layout.plain.items()}
        self._places = {
            place: names[each] for place, each in model.named_modules(remove_duplicate=False) if each in names
        }
        self._take_keywords(self.bf16)
        self.active: Conversion | None = None
        if own:
            own.switch(model, None)
        self.use(None)

    def bf16_layer(self, master: nn.Linear) -> nn.Module:
        return RoundedLinear(master) if self.device.type == "cpu" else master

    def convert(self, backend: Backend, layers: LayersConfig) -> Conversion:
        masters, (selected, _) = self.layout.masters, self.layout.select(layers, backend.multiple)
        experts: dict[str, nn.Module] = {}
        for names in self.layout.experts.values():
            if names[0] in selected:
                experts |= zip(names, backend.experts(Experts(masters[name] for name in names)), strict=True)
        lone = {name: backend.linear(cast(nn.Linear, masters[name])) for name in selected if name not in experts}
        self._take_keywords(lone)
        converted = {name: (experts if name in experts else lone)[name] for name in selected}
        return Conversion(backend, converted, self._cores(backend, layers) if backend.recipe.attention == "fp8" else {})

    def _cores(self, backend: Backend, layers: LayersConfig) -> dict[str, nn.Module]:
        names = self.layout.select_attention(layers)
        if not names:
            raise CannotJudge(
                f"recipe.{backend.recipe.name}.attention=fp8 finds no attention of a built-in model to convert; "
                "judge your own with `attach` or `fp8gate check-attention`"
            )
        sides = {name: (each.heads, each.out.in_features // each.heads) for name, each in self.layout.attention.items()}
        return {name: backend.attention(*sides[name]).to(self.device) for name in names}

    def _take_keywords(self, layers: Mapping[str, nn.Module]) -> None:
        """`nn.Linear` may be called with `input=`, and each stand-in has its own name for that."""
        experts = {name for group in self.layout.experts.values() for name in group}
        for name, layer in layers.items():
            if name in self.layout.plain and name not in experts:
                layer.register_forward_pre_hook(input_by_position, with_kwargs=True, prepend=True)

    def use(self, conversion: Conversion | None) -> None:
        """Run in FP8 from now on, or with None in BF16."""
        if self.active:
            self.active.backend.activate(self.model, False)
        self.active = conversion
        layers = self.bf16 | (conversion.layers if conversion else {})
        for place, name in self._places.items():
            self.model.set_submodule(place, layers[name].train(self.model.training))
        for name, attention in self.layout.attention.items():
            core = conversion.attention.get(name) if conversion else None
            attention.core = None if core is None else core.train(self.model.training)
        if conversion:
            conversion.backend.activate(self.model, True)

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
