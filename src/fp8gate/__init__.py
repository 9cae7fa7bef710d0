"""Per-commit evidence that FP8 training is correct, converges like BF16, stays stable and is faster."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fp8gate.stages.training.attach.attachment import attach

__all__ = ["__version__", "attach"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """`attach` needs torch, which the command line must not load."""
    if name != "attach":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fp8gate.stages.training.attach.attachment import attach

    return attach
