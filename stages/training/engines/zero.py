"""The training loop under DeepSpeed's ZeRO 1, 2 and 3."""

import copy
import functools
import gc
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only

from fp8gate.kernels.backends import Backend
from fp8gate.kernels.backends.te_state import load_state
from fp8gate.stages.training.engines.data_parallel import RankTrainer
from fp8gate.stages.training.engines.deepspeed_json import for_batch
from fp8gate.stages.training.precision import Conversion
from fp8gate.stages.training.trainer import Watcher

SHARD_KEYS = ("base_optimizer_state", "single_partition_of_fp32_groups", "optimizer_state_dict", "fp32_flat_groups")
"""What changes in the state of ZeRO's optimisers. The rest is objects that a safe `torch.load` refuses."""
USUAL_BUCKET = 500_000_000
"""Elements. DeepSpeed allocates as many even for a smaller model."""


def import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
    import deepspeed

    # On a CPU it would first spend minutes compiling a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class _Root(nn.Module):
    """What DeepSpeed wraps. Its engine turns an outer autocast off, so the loss is computed in here."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class _RecomputeFirst(torch.autograd.Function):
    """At a block's end, this sets off its recomputation before any of its layers begins the backward pass.

    Else the last layer's would, and running that layer forward again makes ZeRO 3 release the weight it still needs.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.new_empty(1))
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return gradient


class ZeroTrainer(RankTrainer):
    def __init__(self, *args: Any, settings: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._deepspeed, self._is_whole = import_deepspeed(self.device), False
        self._sharded = settings["zero_optimization"]["stage"] == 3
        groups = self.optimiser.param_groups
        groups[:] = [group for group in groups if any(each.requires_grad for each in group["params"])]
        self.peak_rates = [group["lr"] for group in groups]
        self._trained = [each for group in groups for each in group["params"] if each.requires_grad]
        modules, parts = list(self.model.modules()), self.config.train.accumulation
        others = {key for module in modules for key in (*module._forward_pre_hooks, *module._forward_hooks)}
        own = for_batch(copy.deepcopy(settings), self.workload.data.batch_size, self.ranks, parts)
        size = sum(each.numel() for each in self._trained)
        own["zero_optimization"].setdefault("reduce_bucket_size", min(size, USUAL_BUCKET))
        if self._sharded and distributed.get_backend() == "gloo":
            # On a GPU under torch 2.11, ZeRO 3's reduce-scatter through Gloo lost half of the gradient.
            own["zero_optimization"]["reduce_scatter"] = False
        self.engine = self._deepspeed.initialize(model=_Root(self.model), optimizer=self.optimiser, config=own)[0]
        self._hooks = {module: self._take_hooks(module, others) for module in modules}
        for module in self._hooks:
            self._attach(module, module)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.engine.destroy()
        # An engine's tensors hang in reference cycles, and the next arm needs their memory.
        self.__dict__.clear()
        gc.collect()

    def _take_hooks(self, module: nn.Module, others: set[int]) -> list[list[Callable[..., Any]]]:
        """ZeRO 3's, which gather a module's weights before its pass and release them after."""
        tables = (module._forward_pre_hooks, module._forward_hooks) if self._sharded else ({}, {})
        return [[table.pop(key) for key in list(table) if key not in others] for table in tables]

    def _attach(self, module: nn.Module, known: nn.Module) -> None:
        """To ZeRO 3, a call of `module` is one of `known`, which has the same parameters."""

        def relay(hook: Callable[..., Any], _: nn.Module, *args: Any) -> Any:
            return None if self._is_whole else hook(known, *args)

        before, after = self._hooks[known]
        for hook in before:
            module.register_forward_pre_hook(functools.partial(relay, hook))
        for hook in after:
            module.register_forward_hook(functools.partial(relay, hook))

    def _adopt(self, conversion: Conversion) -> None:
        for name, layer in conversion.layers.items():
            if layer is not self.precision.bf16[name]:
                self._attach(layer, self.precision.bf16[name])

    @contextmanager
    def whole(self) -> Iterator[None]:
        """In here the model runs as if DeepSpeed were not there."""
        if self._is_whole or not self._sharded:
            yield
            return
        with self._deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            self._is_whole = True
            try:
                yield
            finally:
                self._is_whole = False

    def switch(self, backend: Backend) -> Conversion:
        with self.whole():
            conversion = super().switch(backend)
        self._adopt(conversion)
        return conversion

    def recompute(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def marked(*args: Any, **kwargs: Any) -> Any:
            return tree_map_only(Tensor, _RecomputeFirst.apply, forward(*args, **kwargs))

        return super().recompute(marked if self._sharded and torch.is_grad_enabled() else forward, *args, **kwargs)

    def dry_pass(self) -> None:
        for _ in self._gradients_past_zero():
            pass

    def _gradients_past_zero(self) -> Iterator[tuple[Tensor, ...]]:
        """Of each micro-batch. ZeRO would keep those of `backward`."""
        for part in self.micro_batches():
            loss = self.loss(part) / self.config.train.accumulation
            yield torch.autograd.grad(loss, self._trained, materialize_grads=True)

    def plain_gradient(self) -> Tensor:
        with self.whole():
            parts = (torch.cat([each.float().flatten() for each in own]) for own in self._gradients_past_zero())
            return self._mean(functools.reduce(torch.add, parts))

    def loss(self, batch: Any) -> Tensor:
        compute = functools.partial(super().loss, batch)
        loss: Tensor = compute() if self._is_whole else self.engine.module(compute)
        return loss

    def own_backward(self, part: Any, index: int, watcher: Watcher) -> Tensor:
        parts = self.config.train.accumulation
        with ExitStack() as afterwards, watcher():
            loss: Tensor = self.engine(functools.partial(super().loss, part))
            self.engine.backward(loss)
            if watcher is not nullcontext:
                # A watcher reads the weights as it closes.
                afterwards.enter_context(self.whole())
        if index + 1 < parts:
            self.engine.step()
        return loss.detach() / parts

    def update(self) -> Tensor:
        """DeepSpeed skips a step whose gradient is not finite. Its norm must still show that."""
        self.engine.step()
        norm = self.engine.get_global_grad_norm() if self.engine.was_step_applied() else math.inf
        return torch.as_tensor(norm).detach().clone()

    def measure(self, name: str) -> float:
        """A metric may call the model another number of times on each rank, which ZeRO 3 could not follow."""
        with self.whole():
            return super().measure(name)

    def weights(self) -> Tensor:
        return torch.cat([self._deepspeed.utils.safe_get_full_fp32_param(each).flatten() for each in self._trained])

    def gradient(self) -> Tensor:
        self.accumulate_gradients()
        gradient = torch.cat([self._deepspeed.utils.safe_get_full_grad(each).flatten() for each in self._trained])
        for group in self.optimiser.param_groups:
            group["lr"] = 0.0
        self.engine.step()
        return gradient

    def state_dict(self) -> dict[str, Any]:
        """This rank's own. DeepSpeed's checkpoints would give every rank the buffers of rank 0, FP8 state included."""
        shards, model = self.engine.optimizer.state_dict(), self.model.state_dict()
        for name, _ in self.model.named_parameters(remove_duplicate=False) if self._sharded else ():
            del model[name]
        return {
            "steps_done": self.steps_done,
            "in_fp8": self.precision.active is not None,
            "model": model,
            "optimiser": {key: _detached(shards[key]) for key in SHARD_KEYS if key in shards},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self.whole():
            if self.backend and state["in_fp8"]:
                self.precision.use(conversion := self.precision.convert(self.backend, self.config.layers))
                self._adopt(conversion)
            weights = dict(self.model.named_parameters(remove_duplicate=False)) if self._sharded else {}
            load_state(self.model, {name: each.detach().clone() for name, each in weights.items()} | state["model"])
        zero = self.engine.optimizer
        if self._sharded:
            zero.checkpoint_event_prologue()
        zero.load_state_dict([zero.state_dict() | state["optimiser"]] * self.ranks, load_from_fp32_weights=True)
        if self._sharded:
            zero.checkpoint_event_epilogue()
        self.steps_done = state["steps_done"]


def _detached(part: Any) -> Any:
    """DeepSpeed hangs attributes on its flat tensors, and some of them are views."""
    return [each.detach() for each in part] if isinstance(part, list) else part
