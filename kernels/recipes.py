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
FORMAT_NAMES = ("e4m3", "e5m2")
BF16 = "bf16"
PRECISIONS = ("fp8", BF16, "dequantised")
"""Of a GEMM. The last multiplies, in BF16, the output's gradient by the values that fprop's casts left."""
ROLES_OF = {"fprop": ("input", "weight"), "dgrad": ("gradient", "weight"), "wgrad": ("gradient", "input")}
USES = {"input": ("fprop", "wgrad"), "weight": ("fprop", "dgrad"), "gradient": ("dgrad", "wgrad")}
"""The GEMM whose K runs along a tensor's rows, and the one that takes its transpose."""
OPERAND_FIELDS = tuple(f"{gemm}_{role}" for gemm in GEMMS for role in ROLES_OF[gemm])


@dataclass(frozen=True, kw_only=True)
class Cast:
    """How one operand of one GEMM departs from the rest of its recipe. What is None does not."""

    format: str | None = None
    """One of `FORMAT_NAMES`, or `bf16` for an operand that is not cast."""
    block_rows: int | None = None
    block_k: int | None = None
    scale_rule: str | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How the operands of a linear layer's three GEMMs are quantised.

    The fields up to `fast_fprop` hold for every GEMM. Those after it make exceptions, which `cast` applies.
    """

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
    fprop: str = "fp8"
    dgrad: str = "fp8"
    wgrad: str = "fp8"
    """Each is one of `PRECISIONS`."""
    fprop_input: Cast | None = None
    fprop_weight: Cast | None = None
    dgrad_gradient: Cast | None = None
    dgrad_weight: Cast | None = None
    wgrad_gradient: Cast | None = None
    wgrad_input: Cast | None = None
    attention: str = BF16
    """`fp8` puts attention's own GEMMs in FP8 too, in the recipe's formats with one scale for each tensor."""

    def __post_init__(self) -> None:
        _one_of("flavour", self.flavour, FLAVOURS)
        _one_of("attention", self.attention, PRECISIONS[:2])
        _one_of("scale_rule", self.scale_rule, SCALE_RULES)
        for key in ("forward_format", "gradient_format"):
            _one_of(key, getattr(self, key), FORMAT_NAMES)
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
        for key in OPERAND_FIELDS:
            if isinstance(stored := getattr(self, key), dict):
                object.__setattr__(self, key, Cast(**stored))
        if not self.uniform:
            self._check_exceptions()

    def _check_exceptions(self) -> None:
        for gemm in GEMMS:
            _one_of(gemm, getattr(self, gemm), PRECISIONS[:2] if gemm == "fprop" else PRECISIONS)
            for role in ROLES_OF[gemm]:
                if (own := getattr(self, key := f"{gemm}_{role}")) is None:
                    continue
                if getattr(self, gemm) != "fp8":
                    raise ValueError(f"{key} has no effect with {gemm}={getattr(self, gemm)}; leave one of them out")
                _one_of(f"{key}.format", own.format or BF16, (*FORMAT_NAMES, BF16))
                if own.format == BF16 and own != Cast(format=BF16):
                    raise ValueError(f"{key} stays in BF16, so it takes no block and no scale rule")
                if self.history and own.format != BF16:
                    raise ValueError(f"delayed scaling keeps one scale for the {role}, so {key} can only be bf16")
                self.cast(gemm, role)
        if not any(self.in_fp8(gemm) for gemm in GEMMS):
            raise ValueError("no GEMM is left with two FP8 operands; the BF16 baseline needs no recipe")

    @property
    def uniform(self) -> bool:
        """Whether all three GEMMs run in FP8, with no exception for any operand."""
        operands = (self.fprop_input, self.fprop_weight, self.dgrad_gradient, self.dgrad_weight, self.wgrad_gradient)
        return self.fprop == self.dgrad == self.wgrad == "fp8" and not (any(operands) or self.wgrad_input)

    @property
    def base(self) -> "Recipe":
        """The recipe without its exceptions."""
        cleared: dict[str, Any] = dict.fromkeys(GEMMS, "fp8") | dict.fromkeys(OPERAND_FIELDS)
        return self if self.uniform else replace(self, **cleared)

    def cast(self, gemm: str, role: str) -> "Recipe | None":
        """A uniform recipe that casts this operand as this GEMM does, or None if the GEMM makes no cast of it."""
        own: Cast | None = getattr(self, f"{gemm}_{role}")
        if getattr(self, gemm) != "fp8" or (own and own.format == BF16):
            return None
        if own is None:
            return self.base
        changes: dict[str, Any] = {
            "gradient_format" if role == "gradient" else "forward_format": own.format,
            "weight_block_rows" if role == "weight" else "block_rows": own.block_rows,
            "block_k": own.block_k,
            "scale_rule": own.scale_rule,
        }
        return replace(self.base, **{key: value for key, value in changes.items() if value is not None})

    def in_fp8(self, gemm: str) -> bool:
        """Whether both operands are FP8. Any other GEMM is one of BF16 values, to which a cast operand is widened."""
        return self.uniform or all(self.cast(gemm, role) for role in ROLES_OF[gemm])

    def reuses_fprop(self, gemm: str, role: str) -> bool:
        """Whether the operand holds the values that fprop multiplied."""
        return role != "gradient" and getattr(self, gemm) == "dequantised"

    @property
    def per_tensor(self) -> bool:
        return self.block_rows == self.weight_block_rows == self.block_k == WHOLE

    def format(self, role: str) -> str:
        """The name of the format that a tensor of this role is cast to, exceptions aside."""
        base = self.gradient_format if role == "gradient" else self.forward_format
        return base + ("fnuz" if self.flavour == "fnuz" else "")

    def block(self, role: str) -> tuple[int, int]:
        return (self.weight_block_rows if role == "weight" else self.block_rows, self.block_k)

    def fast_accumulation(self, gemm: str) -> bool:
        return self.fast_fprop and gemm == "fprop" and self.in_fp8(gemm)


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
"""One for each way of scaling. Benchmarks and self-tests go through these."""
VARIANTS = {
    each.name: each
    for each in (
        replace(RECIPES["rowwise"], name="rowwise_with_gw_hp", dgrad_weight=Cast(block_rows=WHOLE), wgrad=BF16),
    )
}
NAMED = RECIPES | VARIANTS


def recipe_named(name: str, **changes: Any) -> Recipe:
    """A built-in recipe, with any fields changed."""
    _one_of("recipe", name, tuple(NAMED))
    return replace(NAMED[name], **changes)
