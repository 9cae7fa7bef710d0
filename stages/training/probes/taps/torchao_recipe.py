"""The recipe that one of torchao's layers is configured for, GEMM by GEMM."""

from dataclasses import replace
from typing import Any

import torch

from fp8gate.kernels.backends.ao import AMAX_FLOOR, CAST_CONFIGS
from fp8gate.kernels.formats import format_of
from fp8gate.kernels.recipes import BF16, GEMMS, NAMED, RECIPES, ROLES_OF, WHOLE, Cast, Recipe
from fp8gate.stages.training.probes.tensors import Unprobed

MX_RULES = {"RCEIL": "mx_up", "FLOOR": "mx_down", "EVEN": "mx_even"}


def of_float8(config: Any) -> Recipe:
    """From a `Float8LinearConfig`."""
    casts = {key: getattr(config, field) for key, field in CAST_CONFIGS.items()}
    if unknown := {cast.scaling_type.name for cast in casts.values()} - {"DYNAMIC", "DISABLED"}:
        raise Unprobed(f"torchao's {unknown.pop().lower()} scaling")
    formats = {key: format_of(torch.empty(0, dtype=cast.target_dtype)).name for key, cast in casts.items()}
    rows = {key: 1 if cast.scaling_granularity.name == "AXISWISE" else WHOLE for key, cast in casts.items()}
    base = replace(
        RECIPES["rowwise" if any(rows.values()) else "tensorwise"],
        flavour="fnuz" if formats["fprop_input"].endswith("fnuz") else "ocp",
        forward_format=formats["fprop_input"][:4],
        gradient_format=formats["dgrad_gradient"][:4],
        block_rows=rows["fprop_input"],
        weight_block_rows=rows["fprop_weight"],
        scale_rule="pow2" if config.round_scales_to_power_of_2 else "exact",
        amax_floor=AMAX_FLOOR,
    )
    exceptions: dict[str, Any] = {}
    for gemm in GEMMS:
        for role in ROLES_OF[gemm]:
            key = f"{gemm}_{role}"
            own = Cast(
                format=None if formats[key] == base.format(role) else formats[key][:4],
                block_rows=None if rows[key] == base.block(role)[0] else rows[key],
            )
            if casts[key].scaling_type.name == "DISABLED":
                exceptions[gemm] = BF16
            elif own != Cast():
                exceptions[key] = own
    if all(gemm in exceptions for gemm in GEMMS):
        raise Unprobed("a torchao configuration that keeps every GEMM in high precision")
    recipe = replace(base, **exceptions)
    return next((named for named in NAMED.values() if replace(recipe, name=named.name) == named), recipe)


def of_mxfp8(settings: Any) -> Recipe:
    """From an `MXFP8Linear`, or from the `MXFP8TrainingOpConfig` that a wrapped weight carries."""
    if (mode := settings.scale_calculation_mode.name) not in MX_RULES:
        raise Unprobed(f"torchao's MX scales by {mode}")
    return replace(RECIPES["mxfp8"], scale_rule=MX_RULES[mode], wgrad=BF16 if settings.wgrad_with_hp else "fp8")
