"""The training loop on data-parallel ranks. Each takes its rows of every batch, and all share one delayed scaling."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn

from fp8gate.kernels.backends import Backend, DelayedState
from fp8gate.kernels.bounds import BF16_ROUNDING
from fp8gate.kernels.scales import scale_for
from fp8gate.stages.training.engines.rank_process import beat
from fp8gate.stages.training.precision import Conversion
from fp8gate.stages.training.seeding import reseed
from fp8gate.stages.training.trainer import EVALUATION_SEED, T, Trainer, Watcher, recording_amaxes, split
from fp8gate.validation.arms import worst_of_each
from fp8gate.validation.findings import Finding, Status

REDUCED_ROLES = ("input", "gradient")
"""Every rank casts the same whole weights, so their amax needs no reduction."""


class RankTrainer(Trainer):
    """Needs torch's default process group. It averages whole gradients; DeepSpeed's subclass shards them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        self.amax_group: Any = distributed.group.WORLD
        self._amaxes_checked = 0
        self._wrong_amax = ""

    def micro_batches(self) -> list[Any]:
        parts = self.config.train.accumulation
        pieces = split(self.batch(self.steps_done), parts * self.ranks, self.workload.data.batch_size)
        if self.rank:
            # Else every rank would draw the same dropout masks.
            reseed(self.device, self.seed, self.steps_done + 1, self.rank)
        return [self._on_device(piece) for piece in pieces[self.rank :: self.ranks]]

    def accumulate_gradients(self, watcher: Watcher = nullcontext) -> Tensor:
        beat()
        return self._mean(super().accumulate_gradients(watcher))

    def backward(self, part: Any, index: int, watcher: Watcher) -> Tensor:
        with nullcontext() if watcher is nullcontext else self._checking_amaxes():
            loss = self.own_backward(part, index, watcher)
            self.reduce_amaxes()
        return loss

    def own_backward(self, part: Any, index: int, watcher: Watcher) -> Tensor:
        return super().backward(part, index, watcher)

    def update(self) -> Tensor:
        self.reduce_gradients()
        return super().update()

    def reduce_gradients(self) -> None:
        for each in self.model.parameters():
            if each.grad is not None:
                self._mean(each.grad)

    def switch(self, backend: Backend) -> Conversion:
        conversion = super().switch(backend)
        self.reduce_amaxes()
        return conversion

    @torch.no_grad()
    def reduce_amaxes(self) -> None:
        """Give every rank the largest amaxes, and the scales that follow. Transformer Engine does that itself."""
        layers, active = self._delayed_layers(), self.precision.active
        if not (layers and active) or active.backend.name == "te":
            return
        for role in REDUCED_ROLES:
            states = [each[role] for each in layers.values()]
            histories = torch.stack([each.history for each in states])
            distributed.all_reduce(histories, distributed.ReduceOp.MAX, self.amax_group)
            largest, scales = histories.amax(dim=1), torch.stack([each.scale for each in states])
            usable = (largest > 0) & (largest < math.inf)
            scales = torch.where(usable, scale_for(largest, active.backend.recipe, role), scales)
            torch._foreach_copy_([each.history for each in states], list(histories))
            torch._foreach_copy_([each.scale for each in states], list(scales))

    def evaluate(self) -> float:
        """Each rank takes its rows of a batch, if they divide as those of a training batch do."""
        reseed(self.device, EVALUATION_SEED)
        losses = []
        with self.evaluating():
            for batch in self.workload.data.batches.held_out():
                beat()
                own = split(batch, self.ranks, self.workload.data.batch_size)[self.rank]
                losses.append(self.loss(self._on_device(own)))
        return float(self._mean(torch.stack(losses).double().mean()))

    def of_all_ranks(self, value: T) -> list[T]:
        values = [value] * self.ranks
        distributed.all_gather_object(values, value)
        return values

    def pooled(self, findings: list[Finding]) -> list[Finding]:
        """Of each check, the worst over the ranks."""
        if self._delayed_layers():
            status = Status.FAIL if self._wrong_amax else Status.PASS if self._amaxes_checked else Status.SKIPPED
            message = (
                self._wrong_amax or f"{self._amaxes_checked} amaxes were held to the largest of {self.ranks} ranks"
            )
            findings = [*findings, Finding(findings[0].stage, "amax_ranks", findings[0].subject, status, message)]
        return worst_of_each({f"rank {rank}": found for rank, found in enumerate(self.of_all_ranks(findings))})

    def _mean(self, own: Tensor) -> Tensor:
        distributed.all_reduce(own)
        return own.div_(self.ranks)

    def _delayed_layers(self) -> dict[str, dict[str, DelayedState]]:
        active = self.precision.active
        if not (active and self.ranks > 1 and active.backend.recipe.history and active.backend.shows_state):
            return {}
        return {name: held for name, each in active.layers.items() if (held := active.backend.delayed_state(each))}

    @contextmanager
    def _checking_amaxes(self) -> Iterator[None]:
        """After this pass, each history must end with the largest amax that any rank's tensor really had."""
        modules: dict[str, nn.Module] = {name: self.model.get_submodule(name) for name in self._delayed_layers()}
        with recording_amaxes(modules) as seen:
            yield
        if not modules:
            return
        own = {name: [[float(each) for each in role] for role in both] for name, both in seen.items()}
        everyone = self.of_all_ranks(own)
        for name, states in self._delayed_layers().items():
            if any(len(each[name][1]) != 1 for each in everyone):
                continue  # A layer that is frozen, or called twice, does not push one entry.
            for index, role in enumerate(REDUCED_ROLES):
                amaxes = [each[name][index][-1] for each in everyone]
                if not all(map(math.isfinite, amaxes)):
                    continue
                self._amaxes_checked += 1
                kept, due = float(states[role].history[-1]), max(amaxes)
                # Autocast may round the input on its way into the layer.
                if not (math.isclose(kept, due, rel_tol=2 * BF16_ROUNDING) or self._wrong_amax):
                    self._wrong_amax = (
                        f"{name} {role} at step {self.steps_done + 1}: the history ends with amax {kept:.4g}, but rank "
                        f"{amaxes.index(due)} had {due:.4g}; reduce amax over all {self.ranks} data-parallel ranks"
                    )
