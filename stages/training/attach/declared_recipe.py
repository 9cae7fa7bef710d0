"""What a layer's own configuration says that it runs. Bounds follow this, and the order is held against it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends.ao import AMAX_FLOOR
from fp8gate.kernels.backends.base import CUBLAS_PROMOTION, accumulator_of
from fp8gate.kernels.formats import format_of
from fp8gate.kernels.linear import Linear, SharedLinear
from fp8gate.kernels.recipes import GEMMS, RECIPES, Recipe

ATTENTION = "DotProductAttention"
TE_KINDS = ("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear", ATTENTION)
DEFINING = ("flavour", "forward_format", "gradient_format", "block_rows", "weight_block_rows", "block_k", "margin")
"""The fields in which a layer's recipe must equal the order's. The rest are each library's own choice."""


class Unprobed(Exception):
    """A layer that the probes cannot judge. The message says what it is."""


@dataclass(frozen=True)
class Declared:
    backend: str
    recipe: Recipe
    accumulations: dict[str, Accumulation]
    """By GEMM."""
    emulated: bool
    rounds_input: bool = True
    """Whether autocast rounds the input before it is quantised."""


def classes_of(module: object, package: str) -> set[str]:
    """The names of the package's classes that this one derives from; asking imports nothing."""
    return {cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith(f"{package}.")}


def te_kind(module: nn.Module) -> str | None:
    return next(iter(classes_of(module, "transformer_engine") & set(TE_KINDS)), None)


def is_plain_layer(module: nn.Module) -> bool:
    """Whether its GEMMs' operands and results all pass its boundary."""
    return isinstance(module, nn.Linear | SharedLinear)


def of_layer(layer: nn.Module, device: torch.device) -> Declared | None:
    """None for a layer that does not say."""
    if isinstance(layer, Linear):
        kernels: Any = layer.kernels
        sums = {gemm: kernels.accumulation(gemm) for gemm in GEMMS}
        return Declared(kernels.name, kernels.recipe, sums, kernels.emulated)
    return _of_torchao(layer.config, device) if "Float8Linear" in classes_of(layer, "torchao") else None


def assumed(recipe: Recipe, device: torch.device) -> Declared:
    """For a layer that does not say. Nothing shows that it uses FP8 hardware, so it counts as emulated."""
    sums = {gemm: accumulation(device, fast=recipe.fast_accumulation(gemm)) for gemm in GEMMS}
    return Declared("own", replace(recipe, history=0, margin=0), sums, emulated=True)


def of_transformer_engine(recipe: Any, device: torch.device) -> Declared:
    if recipe.delayed():
        ours = replace(RECIPES["delayed"], history=recipe.amax_history_len, margin=recipe.margin)
    elif recipe.float8_current_scaling():
        ours = RECIPES["tensorwise"]
    elif recipe.float8_block_scaling():
        sides = {1: 1, 2: 128}
        rows, weight_rows = sides[recipe.x_block_scaling_dim], sides[recipe.w_block_scaling_dim]
        ours = replace(RECIPES["blockwise"], block_rows=rows, weight_block_rows=weight_rows)
    elif recipe.mxfp8():
        ours = RECIPES["mxfp8"]
    else:
        raise Unprobed(f"Transformer Engine's {type(recipe).__name__}")
    ours = replace(ours, gradient_format="e5m2" if recipe.fp8_format.name == "HYBRID" else "e4m3")
    # Each GEMM's call says how it accumulates.
    return Declared("te", ours, {}, emulated=False)


def _of_torchao(config: Any, device: torch.device) -> Declared:
    casts = {
        role: [getattr(config, f"cast_config_{name}"), getattr(config, f"cast_config_{name}_for_{other}")]
        for role, name, other in (
            ("input", "input", "grad_weight"),
            ("weight", "weight", "grad_input"),
            ("gradient", "grad_output", "grad_weight"),
        )
    }
    kinds = {(each.scaling_type.name, each.scaling_granularity.name) for pair in casts.values() for each in pair}
    name = {("DYNAMIC", "TENSORWISE"): "tensorwise", ("DYNAMIC", "AXISWISE"): "rowwise"}.get(min(kinds))
    if name is None or len(kinds) > 1:
        raise Unprobed("a torchao configuration that scales its operands in different ways")
    forward, gradient = (format_of(torch.empty(0, dtype=casts[role][0].target_dtype)) for role in ("input", "gradient"))
    recipe = replace(
        RECIPES[name],
        flavour="fnuz" if forward.name.endswith("fnuz") else "ocp",
        forward_format=forward.name[:4],
        gradient_format=gradient.name[:4],
        scale_rule="pow2" if config.round_scales_to_power_of_2 else "exact",
        amax_floor=AMAX_FLOOR,
    )
    emulated = config.emulate or device.type != "cuda"
    modes = (config.gemm_config_output, config.gemm_config_grad_input, config.gemm_config_grad_weight)
    sums = {
        gemm: Accumulation() if emulated else accumulation(device, fast=mode.use_fast_accum)
        for gemm, mode in zip(GEMMS, modes, strict=True)
    }
    # torchao follows a GPU's autocast only.
    return Declared("torchao", recipe, sums, emulated, rounds_input=device.type == "cuda")


def accumulation(device: torch.device, *, fast: bool) -> Accumulation:
    if device.type != "cuda":
        return Accumulation()
    return Accumulation(accumulator_of(device), None if fast else CUBLAS_PROMOTION)


def departure(declared: Recipe, ordered: Recipe) -> str | None:
    """How a layer's recipe is not the one that was asked for."""
    differences = [key for key in DEFINING if getattr(declared, key) != getattr(ordered, key)]
    if bool(declared.history) != bool(ordered.history):
        differences.append("history")
    if not differences:
        return None
    listing = ", ".join(f"{key}={getattr(declared, key)}" for key in differences)
    return f"should run {ordered.name} but is configured for {declared.name} with {listing}"


def delayed_scales(layer: nn.Module) -> dict[str, Tensor]:
    return layer.delayed.current() if isinstance(layer, Linear) and layer.delayed else {}
