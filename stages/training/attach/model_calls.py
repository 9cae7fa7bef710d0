"""Noticing each call of the whole model, also where `torch.compile` hides its hooks."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
PIPELINE_STAGES, SHAPE_INFERENCE = "torch.distributed.pipelining.stage", "_forward_metadata_inference"
_entries: dict[nn.Module, "OutermostCall"] = {}
"""The hooks look their entry up here, so that a copy or a pickle of the model carries none."""


def unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, OptimizedModule | DistributedDataParallel):
        model = model.get_submodule("_orig_mod" if isinstance(model, OptimizedModule) else "module")
    return model


def is_inferring_shapes() -> bool:
    """Whether a pipeline makes this call only to learn its shapes. It does so with gradients, on unwritten memory."""
    frames = traceback.walk_stack(None) if PIPELINE_STAGES in sys.modules else ()
    return any(frame.f_code.co_name == SHAPE_INFERENCE for frame, _ in frames)


class OutermostCall:
    """Calls `before(entry, arguments)` and `after(entry, output)` around the outermost call of `model`."""

    def __init__(
        self,
        model: nn.Module,
        before: Callable[["OutermostCall", Arguments], None],
        after: Callable[["OutermostCall", Any], None],
    ) -> None:
        if model in _entries:
            raise ValueError("this model is attached already")
        self.model, self.before, self.after = model, before, after
        self.depth, self.wrapped = 0, False
        """`wrapped` says that the call under way is compiled as a whole."""
        self._hooks = (
            model.register_forward_pre_hook(_enter, prepend=True, with_kwargs=True),
            model.register_forward_hook(_leave, always_call=True),
        )
        self._compiled_call = model._compiled_call_impl
        if compiled_call := self._compiled_call:
            model._compiled_call_impl = lambda *args, **kwargs: self.around(compiled_call, (args, kwargs))
        _entries[model] = self
        _watch_compiled_wrappers()

    def around(self, call: Callable[..., Any], arguments: Arguments) -> Any:
        if self.wrapped or self.depth:
            return call(*arguments[0], **arguments[1])
        self.wrapped, output = True, None
        try:
            self.before(self, arguments)
            output = call(*arguments[0], **arguments[1])
        finally:
            self.after(self, output)
            self.wrapped = False
        return output

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._compiled_call:
            self.model._compiled_call_impl = self._compiled_call
        _entries.pop(self.model, None)


def _enter(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling() and (entry := _entries.get(model)) and not entry.wrapped:
        entry.depth += 1
        if entry.depth == 1:
            entry.before(entry, (args, kwargs))


def _leave(model: nn.Module, _: object, output: Any) -> None:
    if not torch.compiler.is_compiling() and (entry := _entries.get(model)) and entry.depth and not entry.wrapped:
        entry.depth -= 1
        if not entry.depth:
            entry.after(entry, output)


@functools.cache
def _watch_compiled_wrappers() -> None:
    """On the class, because trainers often compile the model themselves, after `attach`."""
    original = OptimizedModule.__call__

    def call(wrapper: OptimizedModule, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (entry := _entries.get(unwrapped(wrapper))):
            return entry.around(functools.partial(original, wrapper), (args, kwargs))
        return original(wrapper, *args, **kwargs)

    OptimizedModule.__call__ = call  # type: ignore[method-assign, assignment]
