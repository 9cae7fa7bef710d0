"""The training loop's steps: BF16 first, then FP8 if there is a backend."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.backends.te_state import load_state
from fp8gate.kernels.blocks import amax
from fp8gate.stages.training.precision import Conversion, Precision
from fp8gate.stages.training.probes.routing import RoutingWatch
from fp8gate.stages.training.seeding import reseed
from fp8gate.stages.training.workload import Workload
from fp8gate.validation.findings import Finding

T = TypeVar("T")
Watcher = Callable[[], AbstractContextManager[object]]
"""Entered around the forward and backward pass of a step's first micro-batch."""
FUSED_REHEARSALS = 4
"""The GEMMs inside a fused module or attention cannot be seen from outside. Each FP8 pass primes one more in a row."""
EVALUATION_SEED = 2**32
"""Outside the range of the arms' seeds, so that a loss that draws noise is evaluated alike in all of them."""


class Trainer:
    """One arm. Its weights, batches and random numbers depend on the seed and step only, which pairs the arms."""

    precision_class = Precision
    rank, ranks = 0, 1

    def __init__(
        self, config: Config, workload: Workload, device: torch.device, *, seed: int, backend: Backend | None
    ) -> None:
        self.config, self.workload, self.device, self.seed, self.backend = config, workload, device, seed, backend
        self.steps_done = 0
        self.ladder: Callable[[int], float] | None = None
        """If set, it takes the schedule's place: from the steps done to a multiple of the peak learning rate."""
        reseed(self.device, seed)
        self.model = workload.model().to(device).train()
        self.optimiser = workload.optimiser(self.model)
        self.peak_rates = [group["lr"] for group in self.optimiser.param_groups]
        self.precision = self.precision_class(self.model, device, workload.own_layers)
        if config.train.recompute:
            # A block without weights, such as an activation, saves next to nothing, and may work in place.
            for block in (each for each in blocks_of(self.model) if next(each.parameters(), None) is not None):
                block.forward = functools.partial(self.recompute, block.forward)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.backend:
            self.backend.close()

    @property
    def switch_is_due(self) -> bool:
        return bool(self.backend and not self.precision.active and self.steps_done >= self.config.train.bf16_steps)

    def switch(self, backend: Backend) -> Conversion:
        """Go over to FP8."""
        conversion = self.precision.convert(backend, self.config.layers)
        self.precision.use(conversion)
        if backend.recipe.history:
            self.prime(conversion)
        return conversion

    def prime(self, conversion: Conversion) -> None:
        """Fill delayed scaling's history from a BF16 pass over the coming batch.

        BF16 steps record no amax, and at scale 1 small gradients underflow to zero.
        """
        bf16 = {name: self.precision.bf16[name] for name in conversion.layers}
        with recording_amaxes(bf16) as seen, self.precision.in_bf16():
            self._rehearse()
        largest = {name: [max(map(float, each), default=0.0) for each in both] for name, both in seen.items()}
        largest = self.priming_amaxes(largest)
        conversion.backend.prime({conversion.layers[name]: (x, dy) for name, (x, dy) in largest.items()})
        # Transformer Engine updates attention's backward scales only in the backward pass of one of its linear layers.
        fused = self.precision.layout.fused or (conversion.attention and not conversion.backend.emulated)
        for _ in range(FUSED_REHEARSALS if fused else 0):
            self._rehearse()

    def priming_amaxes(self, seen: dict[str, list[float]]) -> dict[str, list[float]]:
        """By layer, its input's and its gradient's, from those that this rank saw."""
        return seen

    def _rehearse(self) -> None:
        """A pass over the coming batch that leaves the model's buffers, such as running means, as they were."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        self.dry_pass()
        for buffer, before in buffers:
            buffer.copy_(before)

    def dry_pass(self) -> None:
        """Forward and backward over the coming batch, with no update to follow."""
        self.accumulate_gradients()

    def step(self, watcher: Watcher = nullcontext) -> dict[str, Tensor]:
        """One update. The loss and gradient norm stay on the device, so that nothing waits for them."""
        if self.backend and self.switch_is_due:
            self.switch(self.backend)
        routing = RoutingWatch(self.model)
        with routing.watching():
            loss = self.accumulate_gradients(watcher)
        for group, peak in zip(self.optimiser.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * self.schedule()
        norm = self.update()
        self.steps_done += 1
        return {"train/loss": loss, "train/gradient_norm": norm} | routing.of_step()

    def unwatched_step(self) -> dict[str, Tensor]:
        """A step that no probe looks at."""
        return self.step()

    def update(self) -> Tensor:
        """Clip the gradients and apply them. Returns their norm before clipping."""
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.config.train.gradient_clip)
        self.optimiser.step()
        return norm

    def schedule(self) -> float:
        """The share of the peak learning rate for the coming step."""
        if self.ladder:
            return self.ladder(self.steps_done)
        steps = self.config.train.steps
        rising = max(1, round(self.config.train.learning_rate_warmup * steps))
        return max(0.0, min((self.steps_done + 1) / rising, (steps - self.steps_done) / (steps - rising + 1)))

    def accumulate_gradients(self, watcher: Watcher = nullcontext) -> Tensor:
        """Leave the coming step's gradients on the parameters, and return its loss."""
        self.model.zero_grad()
        parts, total = self.micro_batches(), torch.zeros((), device=self.device)
        for index, part in enumerate(parts):
            total += self.backward(part, index, watcher if index == 0 else nullcontext)
        return total

    def backward(self, part: Any, index: int, watcher: Watcher) -> Tensor:
        """One micro-batch's pass. Returns its share of the step's loss."""
        with watcher():
            loss = self.loss(part) / self.config.train.accumulation
            loss.backward()
        return loss.detach()

    def batch(self, steps_done: int) -> Any:
        """The whole batch of the step after so many. This also seeds that step's random numbers."""
        reseed(self.device, self.seed, steps_done + 1)
        return self.workload.data.batches.train(self.seed, steps_done)

    def micro_batches(self) -> list[Any]:
        """Of the coming step."""
        batch = self._on_device(self.batch(self.steps_done))
        return split(batch, self.config.train.accumulation, self.workload.data.batch_size)

    def loss(self, batch: Any) -> Tensor:
        with self.precision.autocast():
            return self.workload.loss(self.model, batch)

    def recompute(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if self.precision.active:
            return self.precision.active.backend.checkpoint(forward, *args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    def evaluate(self) -> float:
        """The held-out loss in the precision now in use."""
        reseed(self.device, EVALUATION_SEED)
        with self.evaluating():
            losses = [self.loss(self._on_device(batch)) for batch in self.workload.data.batches.held_out()]
        return float(torch.stack(losses).double().mean())

    def measure(self, name: str) -> float:
        """One of the user's own metrics, in the precision now in use."""
        reseed(self.device, EVALUATION_SEED)
        with self.evaluating(), self.precision.autocast():
            return float(self.workload.metrics[name](self.model))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Forward passes in here change nothing."""
        active = self.precision.active
        self.model.eval()
        try:
            with torch.no_grad(), active.backend.evaluating(self.model.modules()) if active else nullcontext():
                yield
        finally:
            self.model.train()

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "in_fp8": self.precision.active is not None,
            "model": self.model.state_dict(),
            "optimiser": self.optimiser.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.backend and state["in_fp8"]:
            self.precision.use(self.precision.convert(self.backend, self.config.layers))
        load_state(self.model, state["model"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.steps_done = state["steps_done"]

    def parameter_count(self) -> int:
        with self.whole():
            return sum(each.numel() for each in self.model.parameters())

    def model_state(self) -> dict[str, Any]:
        """The whole model's. Every rank must call this, inside `whole`."""
        return self.model.state_dict()

    def weights(self) -> Tensor:
        """All that the optimiser trains, flat."""
        return torch.cat([each.detach().flatten() for group in self.optimiser.param_groups for each in group["params"]])

    def gradient(self) -> Tensor:
        """The coming step's, flat. Do not train on afterwards."""
        self.accumulate_gradients()
        return torch.cat([each.grad.flatten() for each in self.model.parameters() if each.grad is not None])

    def plain_gradient(self) -> Tensor | None:
        """What `gradient` must give, summed without the engine's help. None where there is no engine to check."""
        return None

    def whole(self) -> AbstractContextManager[object]:
        """Enter this to read the model's parameters, which an engine may keep in shards."""
        return nullcontext()

    def of_all_ranks(self, value: T) -> list[T]:
        """Every rank must call this at the same point."""
        return [value]

    def pooled(self, findings: list[Finding]) -> list[Finding]:
        """One rank's findings as the whole arm's."""
        return findings

    def _on_device(self, batch: Any) -> Any:
        if self.device.type == "cpu":
            return batch
        return tree_map_only(Tensor, lambda each: each.to(self.device, non_blocking=True), batch)


def split(batch: Any, parts: int, rows: int) -> list[Any]:
    """A batch of so many rows, in equal parts."""

    def cut(index: int, each: Tensor) -> Tensor:
        return each.chunk(parts)[index] if each.shape[:1] == (rows,) else each

    return [batch] if parts == 1 else [tree_map_only(Tensor, functools.partial(cut, i), batch) for i in range(parts)]


@contextmanager
def recording_amaxes(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, tuple[list[Tensor], list[Tensor]]]]:
    """By layer, the amax of every input and of every output's gradient."""
    seen: dict[str, tuple[list[Tensor], list[Tensor]]] = {name: ([], []) for name in layers}

    def record(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[name][0].append(amax(inputs[0].detach()))
        if output.requires_grad:
            output.register_hook(lambda gradient: seen[name][1].append(amax(gradient)))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(record, name)))
        yield seen


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks: the children of the list that holds the most parameters."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=[]))
