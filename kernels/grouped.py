"""Experts: linear layers of one shape, each applied to its own run of rows.

A grouped GEMM is defined as that and no more. Each expert has its own scales, blocks along the tokens start afresh at
its first row, and one that gets no rows has a gradient of zero.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

GroupedGemm = Callable[[Sequence[nn.Module], Tensor, Tensor], Tensor]
"""From the experts, `x[rows, K]` and the offsets to `[rows, N]`."""
BF16_ALIGNMENT = 8
"""Elements: `torch._grouped_mm` wants rows of a multiple of 16 bytes."""


class Experts(nn.ModuleList):
    """Called with `x[rows, K]` and int32 `offsets`, the row at which each expert's run ends.

    An expert stays a layer of its own, even when one GEMM serves them all: its forward hooks see its rows. So what
    watches, primes or gathers a linear layer needs to know nothing of experts.
    """

    @classmethod
    def of(cls, count: int, inputs: int, outputs: int, device: torch.device | None = None) -> Self:
        return cls(nn.Linear(inputs, outputs, bias=False, device=device) for _ in range(count))

    @classmethod
    def joined(cls, layers: Iterable[nn.Module], gemm: GroupedGemm) -> Self:
        """The layers carry `gemm` along, into whichever `Experts` they are put."""
        experts = cls(layers)
        for layer in experts:
            vars(layer)["grouped_gemm"] = gemm
        return experts

    @property
    def first(self) -> Any:
        """A rank's share keeps the experts' numbers as their names, so it may have no index 0."""
        return next(iter(self))

    @property
    def linears(self) -> list[nn.Linear]:
        """The experts as masters, or ValueError if they do not suit a grouped GEMM."""
        plain = [layer for layer in self if isinstance(layer, nn.Linear)]
        shapes = {(each.in_features, each.out_features) for each in plain}
        if len(plain) != len(self) or len(shapes) != 1 or any(each.bias is not None for each in plain):
            raise ValueError("experts must be linear layers of one shape, without a bias")
        return plain

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        layers = list(self)
        if x.ndim != 2 or offsets.shape != (len(layers),):
            shapes = f"{list(x.shape)} and {list(offsets.shape)}"
            raise ValueError(f"{len(layers)} experts take x[rows, K] and offsets[{len(layers)}], got {shapes}")
        gemm = gemm_of(layers[0]) or (_in_bf16 if _suits_grouped_mm(layers, x) else None)
        if gemm is None:
            return torch.cat([layer(part) for layer, part in zip(layers, x.split(sizes_of(offsets)), strict=True)])
        if not any(layer._forward_pre_hooks or layer._forward_hooks for layer in layers):
            return gemm(layers, x, offsets)
        sizes = sizes_of(offsets)
        parts = [_run_pre_hooks(layer, part) for layer, part in zip(layers, x.split(sizes), strict=True)]
        calls = list(zip(layers, parts, gemm(layers, torch.cat(parts), offsets).split(sizes), strict=True))
        # Backwards, so that hooks which keep a stack see nested calls.
        return torch.cat([_run_hooks(*call) for call in reversed(calls)][::-1])


def gemm_of(layer: nn.Module) -> GroupedGemm | None:
    """None for a layer that is no FP8 expert."""
    return vars(layer).get("grouped_gemm")


def sizes_of(offsets: Tensor) -> list[int]:
    """The host waits for the device here."""
    return [end - start for start, end in itertools.pairwise([0, *offsets.tolist()])]


def offsets_of(sizes: Iterable[int], device: torch.device) -> Tensor:
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def one_by_one(multiple: int, layers: Sequence[nn.Module], x: Tensor, offsets: Tensor) -> Tensor:
    """A GEMM for each expert. Rows of zeros, which change no amax and no sum, fill its run to a `multiple`."""
    results = []
    for layer, part in zip(layers, x.split(sizes_of(offsets)), strict=True):
        missing = -len(part) % multiple if len(part) else multiple
        results.append(layer.forward(nn.functional.pad(part, (0, 0, 0, missing)) if missing else part)[: len(part)])
    return torch.cat(results)


def on_padded_runs(
    multiply: Callable[[Tensor, list[int]], Tensor], multiple: int, x: Tensor, offsets: Tensor
) -> Tensor:
    """Call a grouped GEMM that takes the runs' sizes, and needs each to be a `multiple` and one not to be empty."""
    sizes = sizes_of(offsets)
    missing = [-size % multiple for size in sizes]
    missing[0] += 0 if len(x) else multiple
    zeros = x.new_zeros(multiple, x.shape[1])
    pieces = [piece for part, count in zip(x.split(sizes), missing, strict=True) for piece in (part, zeros[:count])]
    y = multiply(torch.cat(pieces), [size + count for size, count in zip(sizes, missing, strict=True)])
    return torch.cat(y.split([len(piece) for piece in pieces])[::2])


def _suits_grouped_mm(layers: Sequence[nn.Module], x: Tensor) -> bool:
    if not (x.is_cuda and len(x) and torch.is_autocast_enabled("cuda") and not torch.version.hip):
        return False
    return (
        torch.get_autocast_dtype("cuda") == torch.bfloat16
        and torch.cuda.get_device_capability(x.device) >= (9, 0)
        and all(
            type(layer) is nn.Linear
            and layer.bias is None
            and layer.in_features % BF16_ALIGNMENT == layer.out_features % BF16_ALIGNMENT == 0
            for layer in layers
        )
    )


def _in_bf16(layers: Sequence[nn.Module], x: Tensor, offsets: Tensor) -> Tensor:
    weight = torch.stack([layer.get_parameter("weight").bfloat16() for layer in layers])
    if weight.requires_grad:
        # Some torch versions never write the gradient of an expert without rows.
        idle = offsets.diff(prepend=offsets.new_zeros(1)) == 0
        weight.register_hook(lambda gradient: gradient.masked_fill(idle[:, None, None], 0))
    y: Tensor = torch._grouped_mm(x.bfloat16(), weight.mT, offsets.int())
    if y.requires_grad:
        # It refuses the expanded gradient that a plain sum gives.
        y.register_hook(Tensor.contiguous)
    return y


def _run_pre_hooks(layer: nn.Module, x: Tensor) -> Tensor:
    for key, hook in list(layer._forward_pre_hooks.items()):
        if key in layer._forward_pre_hooks_with_kwargs:
            changed = (hook(layer, (x,), {}) or (None,))[0]
        else:
            changed = hook(layer, (x,))
        if changed is not None:
            x = changed[0] if isinstance(changed, tuple) else changed
    return x


def _run_hooks(layer: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    for key, hook in list(layer._forward_hooks.items()):
        changed = hook(layer, (x,), {}, y) if key in layer._forward_hooks_with_kwargs else hook(layer, (x,), y)
        y = y if changed is None else changed
    return y
