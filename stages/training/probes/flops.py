"""Counting GEMM FLOPs, one operator at a time."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from fp8gate.stages.training.probes.operators import OperatorWatch

_LEFT_OPERAND = {
    **dict.fromkeys(("mm", "bmm", "_int_mm", "_grouped_mm", "block_scaled_mm"), 0),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "_addmm_activation"), 1),
}
"""By operator, the argument whose last axis is summed over."""


def flops_of(operator: str, args: Sequence[Any], result: Any) -> int:
    """Of a matrix product, a convolution or fused attention in a forward pass; otherwise 0."""
    if operator in _LEFT_OPERAND:
        return int(2 * result.numel() * args[_LEFT_OPERAND[operator]].shape[-1])
    if operator == "convolution":
        return int(2 * (args[0] if args[6] else result).numel() * args[1].shape[1:].numel())
    if operator.startswith("_scaled_dot_product") and "backward" not in operator and not args[0].is_nested:
        return int(2 * (args[0].numel() + result[0].numel()) * args[1].shape[-2])
    return 0


def flop_shares(layers: Mapping[str, nn.Module], forward: Callable[[], object]) -> dict[str, float]:
    """Each layer's share of a forward pass. Attention, convolutions and bare matrix products make up the rest.

    Run this in BF16: another library's kernels are not operators.
    """
    counts: Counter[str] = Counter()
    everything: list[int] = []

    def count(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        counts[name] += 2 * inputs[0].shape[-1] * output.numel()

    watch = OperatorWatch(lambda call: everything.append(flops_of(call.name, call.args, call.result)))
    with ExitStack() as hooks, watch:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(count, name)))
        forward()
    total = max(sum(everything), counts.total(), 1)
    return {name: counts[name] / total for name in layers}
