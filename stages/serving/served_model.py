"""A language model as a server runs it, in BF16 or FP8.

The casts are exact. Products are summed in FP32 and rounded to BF16, so no GPU's kernels are involved.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fp8gate.kernels.formats import decode, encode
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.serving.checkpoint.stacked_experts import unstack_experts
from fp8gate.stages.training.linear_layers import Layout
from fp8gate.validation.errors import CannotJudge

MAKES_LATENT, EXPANDS_LATENT = "kv_a_proj_with_mqa", "kv_b_proj"


@dataclass(frozen=True, eq=False)
class Static:
    """A cast with a calibrated descale. What lies beyond its range saturates."""

    descale: float
    format: str

    def __call__(self, x: Tensor) -> Tensor:
        return decode(encode(x / self.descale, self.format), self.format) * self.descale


@dataclass(frozen=True, eq=False)
class Dynamic:
    recipe: Recipe

    def __call__(self, x: Tensor) -> Tensor:
        return quantise(x.reshape(-1, x.shape[-1]), self.recipe, "input").dequantise().reshape(x.shape)


@dataclass(frozen=True, eq=False)
class Fp8Layer:
    weight: Quantised
    cast: Static | Dynamic | None
    """Of the input; None where only the weight is in FP8."""

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(self.cast(x) if self.cast and x.numel() else x, self.weight.dequantise(), bias)


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to serve the model. The default is BF16."""

    layers: Mapping[str, Fp8Layer] = field(default_factory=dict)
    cache: Mapping[str, Static] = field(default_factory=dict)
    """By attention module, with `.k` or `.v` appended."""
    others: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors outside FP8 in which a checkpoint differs from its baseline."""


BF16 = Variant()
Watcher = Callable[[str, Tensor, Tensor], Tensor]
"""Takes the name of a linear layer or of cached keys or values, the input and the output. Returns the output."""


def rounded(x: Tensor) -> Tensor:
    return x.bfloat16().float()


class Served:
    """Takes the model over. Its linear layers' weights are kept in BF16."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        unstack_experts(model)
        layout = Layout(model)
        if layout.uses_transformer_engine:
            raise CannotJudge("serving takes a model of plain torch layers, not Transformer Engine's")
        self.layout, self.device = layout, device
        self._variant, self._running = BF16, [""]
        self._watcher: Watcher | None = None
        self._rotary_widths = _latent_attention(layout.plain)
        self._unseen = {(attention, part) for attention in self._rotary_widths for part in ("latent", "rotary")}
        elsewhere = {
            id(each)
            for name, each in model.named_parameters(remove_duplicate=False)
            if name.removesuffix(".weight") not in layout.plain
        }
        for tensor in model.requires_grad_(False).eval().parameters():
            tensor.data = rounded(tensor.data) if tensor.is_floating_point() else tensor.data
        for name, layer in layout.plain.items():
            if id(layer.weight) not in elsewhere:
                layer.weight.data = layer.weight.data.bfloat16()
            vars(layer)["forward"] = functools.partial(self._linear, name, layer)
        for name, module in model.named_modules():
            if name not in layout.plain:
                module.register_forward_pre_hook(functools.partial(self._enter, name))
                module.register_forward_hook(self._leave, always_call=True)
        for name in layout.experts:
            experts = model.get_submodule(name)
            vars(experts)["forward"] = functools.partial(_one_by_one, experts)
        self.model = model.to(device)

    @property
    def sees_whole_cache(self) -> bool:
        """False until both parts of every latent cache have passed by. A scale for one part could clip the other."""
        return not self._unseen

    def logits(self, tokens: Tensor, variant: Variant = BF16, watcher: Watcher | None = None) -> Tensor:
        self._variant, self._watcher = variant, watcher
        with _replacing(self.model, variant.others), _Attention(self._through_cache):
            output = self.model(tokens.to(self.device))
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != tokens.shape:
            raise CannotJudge("serving takes a language model, which turns tokens [rows, length] into their logits")
        return logits.float()

    def _linear(self, name: str, layer: nn.Linear, x: Tensor) -> Tensor:
        attention, _, leaf = name.rpartition(".")
        if leaf == EXPANDS_LATENT and attention in self._rotary_widths:
            self._unseen.discard((attention, "latent"))
            x = self._cached("k", x)
        x, fp8 = rounded(x), self._variant.layers.get(name)
        y = rounded(fp8(x, layer.bias) if fp8 else functional.linear(x, layer.weight.float(), layer.bias))
        return self._watcher(name, x, y) if self._watcher else y

    def _through_cache(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Of latent attention's keys and values, only the rotary end of the keys is cached as it is."""
        if (width := self._rotary_widths.get(self._running[-1])) is None:
            return self._cached("k", key), self._cached("v", value)
        self._unseen.discard((self._running[-1], "rotary"))
        expanded, rotary = key.split([key.shape[-1] - width, width], -1)
        return torch.cat([expanded, self._cached("k", rotary)], -1), value

    def _cached(self, which: str, x: Tensor) -> Tensor:
        name, exact = f"{self._running[-1]}.{which}", rounded(x)
        y = cast(exact) if (cast := self._variant.cache.get(name)) else exact
        return (self._watcher(name, exact, y) if self._watcher else y).to(x.dtype)

    def _enter(self, name: str, *_: object) -> None:
        self._running.append(name)

    def _leave(self, *_: object) -> None:
        self._running.pop()


class _Attention(TorchFunctionMode):
    """Passes keys and values through the cache where attention reads them, which is after any rotation."""

    def __init__(self, cached: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.cached = cached

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        named = dict(zip(("query", "key", "value"), args, strict=False)) | (kwargs or {})
        query, key, value = named.pop("query"), named.pop("key"), named.pop("value")
        return func(query, *self.cached(key, value), *args[3:], **named)


def _latent_attention(layers: Mapping[str, nn.Linear]) -> dict[str, int]:
    """The modules of DeepSeek's multi-head latent attention, each with the width of its rotary key.

    vLLM caches the normalised latent and the rotary key, both under `k_scale`, and never the expanded keys and values.
    """
    widths = {}
    for name, layer in layers.items():
        attention, _, leaf = name.rpartition(".")
        if leaf == EXPANDS_LATENT and (compressing := layers.get(f"{attention}.{MAKES_LATENT}")):
            widths[attention] = compressing.out_features - layer.in_features
    return widths


def _one_by_one(experts: nn.Module, x: Tensor, offsets: Tensor) -> Tensor:
    """A grouped GEMM would read the experts' BF16 weights, and pass their FP8 ones by."""
    parts = x.tensor_split(offsets[:-1].tolist())
    return torch.cat([layer(part) for layer, part in zip(experts.children(), parts, strict=True)])


@contextmanager
def _replacing(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    state = model.state_dict(keep_vars=True) if tensors else {}
    before = {name: state[name].data for name in tensors}
    for name, each in tensors.items():
        state[name].data = each.to(before[name])
    try:
        yield
    finally:
        for name, each in before.items():
            state[name].data = each
