"""The names under which findings speak of modules and parameters."""

import re
from collections.abc import Iterator, Mapping

from torch import nn

ROOT = "model"
LOSS = "loss"
"""The places of the model's own code, and of what runs between its output and the backward pass."""
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|module)(\.|$)")


def plain_name(name: str) -> str:
    """As it would be without wrappers."""
    return _WRAPPERS.sub("", name).removesuffix(".") or ROOT


def named_modules(models: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    for prefix, model in models.items():
        for name, module in model.named_modules(prefix=prefix):
            yield plain_name(name), module


def parameter_name(module: str, key: str) -> str:
    return key if module == ROOT else f"{module}.{key}"
