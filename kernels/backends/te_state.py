"""Loading a state dict that may hold Transformer Engine's delayed scaling, which is a pickle inside a tensor."""

import io
import os
import pickle
from collections.abc import Mapping
from enum import EnumType
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends.te_experts import FirstExpert

ALLOW_PICKLES = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
"""From 2.16.1 on, Transformer Engine refuses its own delayed state unless this is 1. It reads it at each load."""
RECIPE_MODULE = "transformer_engine.common.recipe"
STORAGE_LOADERS = {("torch.storage", "_load_from_bytes"), ("megatron.core.safe_globals", "safe_load_from_bytes")}
"""Importing Megatron puts the second in the place of the first."""
TENSOR_PARTS = {("torch._utils", "_rebuild_tensor_v2"), ("collections", "OrderedDict")}


def load_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """`module.load_state_dict`, with pickles allowed during this call only, and only those of a recipe and tensors.

    Raises `pickle.UnpicklingError` for any other.
    """
    for name, each in module.named_modules(remove_duplicate=False):
        from_te = any(cls.__module__.startswith("transformer_engine.") for cls in type(each).__mro__)
        extra = state.get(f"{name}._extra_state".removeprefix("."))
        if (from_te or isinstance(each, FirstExpert)) and isinstance(extra, Tensor) and extra.numel():
            _ScalesOnly(io.BytesIO(extra.cpu().numpy().tobytes())).load()
    before = os.environ.get(ALLOW_PICKLES)
    os.environ[ALLOW_PICKLES] = "1"
    try:
        module.load_state_dict(state)
    finally:
        if before is None:
            del os.environ[ALLOW_PICKLES]
        else:
            os.environ[ALLOW_PICKLES] = before


class _ScalesOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in STORAGE_LOADERS:
            return lambda content: torch.load(io.BytesIO(content), weights_only=True)
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if (module, name) in TENSOR_PARTS:
            return super().find_class(module, name)
        found = super().find_class(module, name) if module == RECIPE_MODULE else None
        if isinstance(found, type) and found.__module__ == RECIPE_MODULE:
            return found
        raise pickle.UnpicklingError(f"the FP8 state names {module}.{name}, which is no part of delayed scaling")


def _enum_member(enum: object, name: str) -> Any:
    """Some Python releases pickle an enum's member as a call of `getattr`."""
    if not (isinstance(enum, EnumType) and name in enum.__members__):
        raise pickle.UnpicklingError(f"the FP8 state reads the attribute {name}, which is no part of delayed scaling")
    return getattr(enum, name)
