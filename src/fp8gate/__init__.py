"""Per-commit evidence that FP8 training is correct, converges like BF16, stays stable and is faster."""

__version__ = "0.1.0"
