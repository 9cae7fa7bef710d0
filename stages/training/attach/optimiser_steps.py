"""Noticing each step of any optimiser."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from fp8gate.stages.training.probes.inspector import HookResult


class OptimiserSteps:
    """`before` and `after` each follow the optimiser's own hooks, which may set the learning rate or clip."""

    def __init__(self, before: Callable[[Optimizer, Any, Any], HookResult], after: Callable[[Optimizer], None]) -> None:
        self._before, self._after = before, after
        self._last_hooks: dict[int, RemovableHandle] = {}
        """By optimiser, for one step."""
        self._hooks = register_optimizer_step_pre_hook(self._begins), register_optimizer_step_post_hook(self._ends)

    def close(self) -> None:
        for hook in (*self._hooks, *self._last_hooks.values()):
            hook.remove()

    def _begins(self, optimiser: Optimizer, args: Any, kwargs: Any) -> HookResult:
        if torch.compiler.is_compiling():
            return None
        self._unhook(optimiser)
        if not optimiser._optimizer_step_pre_hooks:
            return self._before(optimiser, args, kwargs)
        # Global hooks run ahead of an optimiser's own.
        self._last_hooks[id(optimiser)] = optimiser.register_step_pre_hook(self._before)
        return None

    def _ends(self, optimiser: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._unhook(optimiser)
            self._after(optimiser)

    def _unhook(self, optimiser: Optimizer) -> None:
        if hook := self._last_hooks.pop(id(optimiser), None):
            hook.remove()
