"""The readings behind the early warnings, taken on one pass's live tensors without changing them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8gate.kernels.blocks import amax
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.scales import scale_for
from fp8gate.stages.training.probes.gemm_check import losses_of
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.rules.early_warnings import WATCH

GATED_INPUTS = ("down", "down_proj", "w2", "fc2", "linear_fc2")
"""The usual names of the layer that takes the SwiGLU product."""
QUERIES = 256
"""The last ones of the first example, for the attention logits."""


class Readings:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._values: dict[str, Tensor] = {}
        self._last_layer = ""

    @contextmanager
    def watch(self, step: int, sink: Callable[[int, Mapping[str, float]], None]) -> Iterator[None]:
        """Enter this around one forward and backward pass. Of several calls and ranks, the largest value counts."""
        trainer, self._values = self.trainer, {}
        memory = _memory(trainer.device)
        with ExitStack() as hooks, _Attention(self._attention):
            for name in trainer.precision.layout.masters:
                layer = trainer.model.get_submodule(name)
                # First in line: ZeRO 3's own hook releases the weight.
                hooks.enter_context(layer.register_forward_hook(functools.partial(self._layer, name), prepend=True))
            yield
        values = torch.stack(list(self._values.values())).tolist() if self._values else []
        own = dict(zip(self._values, values, strict=True)) | memory
        metrics: dict[str, float] = {}
        for each in trainer.of_all_ranks(own):
            metrics |= {name: max(value, metrics.get(name, value)) for name, value in each.items()}
        sink(step, metrics)

    def _note(self, name: str, value: Tensor) -> None:
        key, value = WATCH + name, value.float().reshape(())
        self._values[key] = torch.maximum(self._values[key], value) if key in self._values else value

    def _layer(self, name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self._last_layer, active = name, self.trainer.precision.active
        if not inputs[0].numel():
            return
        states = active.backend.delayed_state(layer) if active else {}
        read = functools.partial(self._tensor, name, {role: each.scale.clone() for role, each in states.items()})
        read("input", inputs[0])
        read("weight", layer.get_parameter("weight"))
        if output.requires_grad:
            output.register_hook(functools.partial(read, "gradient"))

    @torch.no_grad()
    def _tensor(self, name: str, scales: Mapping[str, Tensor], role: str, tensor: Tensor) -> None:
        x, active = tensor.detach().reshape(-1, tensor.shape[-1]).float(), self.trainer.precision.active
        self._note(f"{name}/{role}/amax", largest := amax(x))
        if role == "input" and any(part in GATED_INPUTS for part in name.split(".")[-2:]):
            channels = x.abs().amax(dim=0)
            usual = channels.masked_fill(channels == 0, torch.nan).nanmedian()
            self._note(f"{name}/{role}/outlier", largest / usual)
        if not (active and name in active.layers):
            return
        recipe, scale = active.backend.recipe, scales.get(role)
        if recipe.history and scale is None:
            return
        cast = quantise(x, recipe, role, None if scale is None else scale.view(1, 1))
        for loss, share in losses_of(x, cast).items():
            self._note(f"{name}/{role}/{loss}", share)
        if scale is not None:
            ratio = torch.where(largest > 0, scale / scale_for(largest, recipe, role), 1.0)
            self._note(f"{name}/{role}/overshoot", ratio)
            self._note(f"{name}/{role}/headroom", 1 / ratio)

    @torch.no_grad()
    def _attention(self, query: Tensor, key: Tensor, causal: bool, scale: float | None) -> None:
        """Named after the module that holds the last projection before it."""
        if query.ndim != 4 or not query.numel():
            return
        queries, keys = query[0, :, -QUERIES:].float(), key[0].float()
        logits = queries @ keys.repeat_interleave(len(queries) // len(keys), dim=0).mT
        if causal:
            logits = logits.tril(query.shape[2] - queries.shape[1])
        name = self._last_layer.rpartition(".")[0] or "model"
        self._note(f"{name}/softmax/logit", amax(logits) * (scale or query.shape[-1] ** -0.5))


class _Attention(TorchFunctionMode):
    """Fused attention never shows its logits, so its operands are taken on their way in."""

    def __init__(self, see: Callable[[Tensor, Tensor, bool, float | None], None]) -> None:
        super().__init__()
        self.see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            self.see(given["query"], given["key"], given.get("is_causal", False), given.get("scale"))
        return func(*args, **kwargs or {})


def _memory(device: torch.device) -> dict[str, float]:
    """Between two steps, where a leak shows and a probe's tensors do not."""
    held = {"memory/host_bytes": float(psutil.Process().memory_info().rss)}
    if device.type == "cuda":
        held["memory/device_bytes"] = torch.cuda.memory_allocated(device)
        held["memory/device_reserved_bytes"] = torch.cuda.memory_reserved(device)
    return held
