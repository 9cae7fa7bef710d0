"""Replaying a step's forward and backward pass as a CUDA graph, since a small model's step is mostly Python.

A graph launches the very kernels of the pass that it recorded. So the steps that probes watch, which run eagerly,
show what runs in all the others.
"""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend
from fp8gate.stages.training.trainer import Trainer, Watcher

REPLAYABLE_BACKENDS = ("te", "native", "torchao")


def can_replay(config: Config, device: torch.device, backend: Backend | None) -> bool:
    """Only where every step is known to launch the same kernels: experts and a user's own code may not."""
    dense = config.model.kind == "llama" and config.data.kind != "custom" and not (config.loss or config.own_layers)
    on_nvidia = device.type == "cuda" and not torch.version.hip
    if backend and backend.recipe.attention == "fp8":
        return False
    return dense and on_nvidia and not config.train.recompute and (not backend or backend.name in REPLAYABLE_BACKENDS)


@dataclass(frozen=True, eq=False)
class _Recording:
    graph: torch.cuda.CUDAGraph
    batches: list[Tensor]
    loss: Tensor
    gradients: list[Tensor | None]


class ReplayingTrainer(Trainer):
    """In each precision, the first unwatched step runs eagerly, and the second is recorded."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unwatched = False
        self._warm_for: object = self
        self._recording: _Recording | None = None

    def __exit__(self, *_: object) -> None:
        self._recording = None
        super().__exit__()

    def unwatched_step(self) -> dict[str, Tensor]:
        self._unwatched = not self.switch_is_due
        try:
            return self.step()
        finally:
            self._unwatched = False

    def accumulate_gradients(self, watcher: Watcher = nullcontext) -> Tensor:
        if not self._unwatched:
            return super().accumulate_gradients(watcher)
        if self._warm_for is not self.precision.active:
            self._warm_for, self._recording = self.precision.active, None
            with _on_the_side():
                return super().accumulate_gradients()
        batches = self.micro_batches()
        recording = self._recording = self._recording or self._record([each.clone() for each in batches])
        for recorded, batch in zip(recording.batches, batches, strict=True):
            recorded.copy_(batch)
        recording.graph.replay()
        for parameter, gradient in zip(self.model.parameters(), recording.gradients, strict=True):
            parameter.grad = gradient
        return recording.loss.clone()

    def _record(self, batches: list[Tensor]) -> _Recording:
        """Nothing runs yet."""
        # An autograd node that a probe left in a reference cycle would hold on to the default stream.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        self.model.zero_grad()
        with torch.cuda.graph(graph, stream=_side_stream()):
            loss = torch.zeros((), device=self.device)
            for index, batch in enumerate(batches):
                loss += self.backward(batch, index, nullcontext)
        return _Recording(graph, batches, loss, [each.grad for each in self.model.parameters()])


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """The default stream cannot be recorded. cuBLAS keeps a workspace for each stream, so there is only one other."""
    return torch.cuda.Stream()


@contextmanager
def _on_the_side() -> Iterator[None]:
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        yield
    torch.cuda.synchronize()
