"""Per-commit evidence that FP8 training is correct, converges like BF16, stays stable and is faster."""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fp8gate.pipelines.per_commit.flow_process import run
    from fp8gate.stages.training.attach.attachment import attach
    from fp8gate.stages.training.attach_jax.attachment import attach_jax as attach_jax

__all__ = ["__version__", "attach", "run"]
__version__ = "0.1.0"
_MODULES = {
    "attach": "stages.training.attach.attachment",
    "attach_jax": "stages.training.attach_jax.attachment",
    "run": "pipelines.per_commit.flow_process",
}


def __getattr__(name: str) -> object:
    """Each is loaded when it is asked for: `attach` needs torch, which the command line must not load."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "attach_jax" and importlib.util.find_spec("jax") is None:
        raise ModuleNotFoundError("attach_jax needs JAX: pip install 'fp8gate[jax]'", name="jax")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
