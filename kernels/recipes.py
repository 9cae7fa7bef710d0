"""Recipes as data. This module does not import torch, so configs and `--help` can use it."""

import math
from dataclasses import dataclass, replace
from typing import Any

WHOLE = 0
"""A block side that spans its axis."""

FLAVOURS = ("ocp", "fnuz")
ROLES = ("input", "weight", "gradient")
GEMMS = ("fprop", "dgrad", "wgrad")
SCALE_RULES = ("exact", "pow2", "mx_up", "mx_down", "mx_even")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How the operands of a linear layer's three GEMMs are quantised."""

    name: str
    flavour: str = "ocp"
    forward_format: str = "e4m3"
    """Of inputs and weights: `e4m3` or `e5m2`, to which the flavour is applied."""
    gradient_format: str = "e4m3"
    block_rows: int = WHOLE
    """Rows of an input or gradient that share a scale."""
    weight_block_rows: int = WHOLE
    block_k: int = WHOLE
    """Elements along each GEMM's own K that share a scale."""
    scale_rule: str = "exact"
    """`exact` is largest / amax, and `pow2` rounds that down. The `mx_*` rules give an E8M0 descale."""
    amax_floor: float = 0.0
    history: int = 0
    """Delayed scaling takes the largest of this many earlier amaxes; 0 takes the tensor's own."""
    margin: int = 0
    """Delayed scaling divides the scale by 2^margin."""
    fast_fprop: bool = False
    """Whether fprop may leave its whole sum in the tensor cores' narrow accumulator."""

    def __post_init__(self) -> None:
        _one_of("flavour", self.flavour, FLAVOURS)
        _one_of("scale_rule", self.scale_rule, SCALE_RULES)
        for key in ("forward_format", "gradient_format"):
            _one_of(key, getattr(self, key), ("e4m3", "e5m2"))
        for key in ("block_rows", "weight_block_rows", "block_k"):
            side = getattr(self, key)
            if not 0 <= side <= 65536 or side & (side - 1):
                raise ValueError(f"{key} must be a power of two up to 65536, or 0 for the whole axis; got {side}")
        if not (math.isfinite(self.amax_floor) and self.amax_floor >= 0):
            raise ValueError(f"amax_floor must be zero or positive, got {self.amax_floor}")
        if not (0 <= self.history <= 65536 and 0 <= self.margin <= 16):
            raise ValueError(f"history must be 0 to 65536 and margin 0 to 16, got {self.history} and {self.margin}")
        if self.history and not (self.per_tensor and self.scale_rule in ("exact", "pow2")):
            raise ValueError("delayed scaling (history above 0) needs one FP32 scale per tensor")
        if self.margin and not self.history:
            raise ValueError("margin applies to delayed scaling only: set history too")

    @property
    def per_tensor(self) -> bool:
        return self.block_rows == self.weight_block_rows == self.block_k == WHOLE

    def format(self, role: str) -> str:
        """The name of the format that a tensor of this role is cast to."""
        base = self.gradient_format if role == "gradient" else self.forward_format
        return base + ("fnuz" if self.flavour == "fnuz" else "")

    def block(self, role: str) -> tuple[int, int]:
        return (self.weight_block_rows if role == "weight" else self.block_rows, self.block_k)

    def fast_accumulation(self, gemm: str) -> bool:
        return self.fast_fprop and gemm == "fprop"


def _one_of(key: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {key} {value!r}; choose from {', '.join(choices)}")


RECIPES = {
    each.name: each
    for each in (
        Recipe(name="delayed", gradient_format="e5m2", history=1024, fast_fprop=True),
        Recipe(name="tensorwise", gradient_format="e5m2", fast_fprop=True),
        Recipe(name="rowwise", block_rows=1, weight_block_rows=1, scale_rule="pow2", amax_floor=1e-12, fast_fprop=True),
        Recipe(name="blockwise", block_rows=1, weight_block_rows=128, block_k=128, scale_rule="pow2"),
        Recipe(name="mxfp8", block_rows=1, weight_block_rows=1, block_k=32, scale_rule="mx_up"),
    )
}


def recipe_named(name: str, **changes: Any) -> Recipe:
    """A built-in recipe, with any fields changed."""
    _one_of("recipe", name, tuple(RECIPES))
    return replace(RECIPES[name], **changes)
