"""One rank's part of an implementation: the user's function, or fp8gate's own on some backend."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.expert_parallel import ShardedExperts
from fp8gate.kernels.grouped import Experts
from fp8gate.stages.conformance.alone.subjects import Subject


@dataclass(frozen=True, eq=False)
class Shard:
    forward: Callable[[Tensor, Tensor, Tensor], Any]
    """Of `x`, `chosen` and `gates`."""
    weights: Sequence[Tensor]
    """One for each of this rank's experts, or one for them all."""

    def __call__(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Any:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            return self.forward(x, chosen, gates)

    def take_gradients(self) -> list[Tensor | None]:
        """By expert."""
        taken: list[Tensor | None] = []
        for weight in self.weights:
            count = len(weight) if weight.ndim == 3 else 1
            taken += [None] * count if weight.grad is None else weight.grad.reshape(count, *weight.shape[-2:]).unbind()
            weight.grad = None
        return taken


Implementation = Callable[[Subject, Tensor], Shard]
"""From this rank's `weight[experts, N, K]`. It is pickled to the ranks."""


def of_function(load: Callable[[], Callable[..., Any]], subject: Subject, weight: Tensor) -> Shard:
    function, weight = load(), weight.clone().requires_grad_()
    return Shard(lambda x, chosen, gates: function(x, chosen, gates, weight, distributed.group.WORLD), [weight])


def of_backend(
    backend: str | None, subject: Subject, weight: Tensor, kind: type[ShardedExperts] = ShardedExperts
) -> Shard:
    """With no backend, in BF16."""
    masters = Experts.of(len(weight), weight.shape[2], weight.shape[1], subject.device)
    for master, own in zip(masters.linears, weight, strict=True):
        master.weight.detach().copy_(own)
    opened = open_backend(backend, subject.recipe, subject.device) if backend else None
    layer = kind(opened.experts(masters), opened.recipe) if opened else kind(masters, None)

    def forward(x: Tensor, chosen: Tensor, gates: Tensor) -> Any:
        with opened.autocast() if opened else nullcontext():
            return layer(x, chosen, gates)

    return Shard(forward, [master.weight for master in masters.linears])
