"""How a forward pass's GEMM FLOPs divide among the linear layers."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count


def flop_shares(layers: Mapping[str, nn.Module], forward: Callable[[], object]) -> dict[str, float]:
    """Each layer's share. Attention, convolutions and bare matrix products make up the rest.

    Run this in BF16: torch cannot count inside another library's kernels.
    """
    counts: Counter[str] = Counter()

    def count(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        counts[name] += 2 * inputs[0].shape[-1] * output.numel()

    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    unknown_to_torch = {cpu_attention: _attention, torch.ops.aten._grouped_mm: _grouped}
    counter = FlopCounterMode(display=False, custom_mapping=unknown_to_torch)
    with ExitStack() as hooks, counter:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(count, name)))
        forward()
    total = max(counter.get_total_flops(), counts.total(), 1)
    return {name: counts[name] / total for name in layers}


def _attention(query: Any, key: Any, value: Any, *_: object, **__: object) -> int:
    return int(sdpa_flop_count(query, key, value))


def _grouped(a: Any, b: Any, *_: object, **__: object) -> int:
    return int(2 * math.prod(a) * b[-1])
