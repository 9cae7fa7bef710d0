"""A model's linear layers, and which of them the config asks for in FP8."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils.parametrize import is_parametrized

from fp8gate.conf.schema import LayersConfig
from fp8gate.kernels.grouped import Experts
from fp8gate.stages.training.blocks import at_the_ends, block_names, is_within
from fp8gate.stages.training.models.llama import Attention
from fp8gate.stages.training.probes.tensors import classes_of

FUSED = ("LayerNormLinear", "LayerNormMLP", "GroupedLinear")
"""Transformer Engine's modules whose GEMM operands never pass a module's boundary."""


class Layout:
    """Read this before any stand-in is put into the model."""

    def __init__(self, model: nn.Module, own_classes: tuple[type[nn.Module], ...] = ()) -> None:
        self.plain: dict[str, nn.Linear] = {}
        self.own: dict[str, nn.Module] = {}
        """FP8 layers that the model brings. If it has any, its plain layers stay in BF16."""
        self.fused: list[str] = []
        self.foreign: dict[str, str] = {}
        """Linear layers that a stand-in would change, with the reason."""
        self.experts: dict[str, list[str]] = {}
        """Plain layers that share one grouped GEMM, by their group's name."""
        self.attention = {name: each for name, each in model.named_modules() if isinstance(each, Attention)}
        self.blocks = block_names(model)
        self.uses_transformer_engine = False
        for name, module in model.named_modules():
            from_te = classes_of(module, "transformer_engine.pytorch.module")
            self.uses_transformer_engine |= not from_te.isdisjoint(("Linear", *FUSED))
            if "Linear" in from_te or isinstance(module, own_classes):
                self.own[name] = module
            elif not from_te.isdisjoint(FUSED):
                self.fused.append(name)
            elif isinstance(module, nn.Linear) and name:
                if why := _why_foreign(module):
                    self.foreign[name] = why
                else:
                    self.plain[name] = module
            elif "expert" in name.lower() and any(each.ndim == 3 for each in module.parameters(recurse=False)):
                self.foreign[name] = "in BF16: experts in one stacked tensor, which is no linear layer"
        for name, module in model.named_modules():
            if isinstance(module, Experts):
                self._group(name, [f"{name}.{child}" for child, _ in module.named_children()])

    def _group(self, name: str, members: list[str]) -> None:
        if all(each in self.plain and self.plain[each].bias is None for each in members):
            self.experts[name] = members
            return
        for each in members:
            if self.plain.pop(each, None) is not None:
                self.foreign[each] = "one of a group of experts that are not all plain layers without a bias"

    @property
    def masters(self) -> dict[str, nn.Module]:
        return {**self.plain, **self.own}

    def select(self, layers: LayersConfig, multiple: int) -> tuple[list[str], dict[str, str]]:
        """The layers to run in FP8, and those that match the patterns too but are not judged, with the reason.

        A pattern that matches a group of experts, or any one of them, applies to them all.
        """
        ends = at_the_ends(self.blocks, layers.first_blocks_in_bf16, layers.last_blocks_in_bf16)

        def any_of(patterns: tuple[str, ...], names: list[str]) -> bool:
            return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

        def wanted(names: list[str]) -> bool:
            return any_of(layers.include, names) and not any_of(layers.exclude, names)

        as_groups: dict[str, bool] = {}
        for group, members in self.experts.items():
            as_groups |= dict.fromkeys(members, wanted([group, *members]))

        def matches(name: str) -> bool:
            return (as_groups[name] if name in as_groups else wanted([name])) and not is_within(name, ends)

        selected, left_out = [], {name: why for name, why in self.foreign.items() if matches(name)}
        for name, layer in (self.own if self.own or self.fused else self.plain).items():
            rows, columns = layer.get_parameter("weight").shape
            if matches(name) and (name in self.own or rows % multiple == columns % multiple == 0):
                selected.append(name)
            elif matches(name):
                left_out[name] = f"in BF16: {rows} x {columns} does not divide by {multiple}"
        return selected, left_out

    def select_attention(self, layers: LayersConfig) -> list[str]:
        """The built-in attention modules to give an FP8 core. Only `exclude` applies, to the name `<module>.core`."""
        ends = at_the_ends(self.blocks, layers.first_blocks_in_bf16, layers.last_blocks_in_bf16)
        outside = (name for name in self.attention if not is_within(name, ends))
        return [name for name in outside if not any(fnmatchcase(f"{name}.core", each) for each in layers.exclude)]


def replace_conv1d(model: nn.Module) -> nn.Module:
    """GPT-2's `Conv1D` is a linear layer with its weight transposed."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
            weight = module.get_parameter("weight")
            layer = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
            layer.weight = nn.Parameter(weight.detach().T.contiguous(), weight.requires_grad)
            layer.bias = module.get_parameter("bias")
            model.set_submodule(name, layer)
    return model


def input_by_position(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook."""
    return None if args or "input" not in kwargs else ((kwargs["input"],), {})


def _why_foreign(layer: nn.Linear) -> str | None:
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "part of nn.MultiheadAttention, which never calls it"
    if type(layer).forward is not nn.Linear.forward:
        return f"a {type(layer).__name__} with its own forward; name FP8 layers in own_layers"
    hooks = {*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()} - {input_by_position}
    if hooks or is_parametrized(layer) or not isinstance(layer.weight, nn.Parameter):
        return "changed by a hook or a parametrisation"
    return None
