"""What a layer's own configuration says that it runs. Bounds follow this, and the order is held against it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends.ao import AMAX_FLOOR
from fp8gate.kernels.backends.base import CUBLAS_PROMOTION, Backend, DelayedState, accumulator_of
from fp8gate.kernels.formats import format_of
from fp8gate.kernels.linear import Linear, SharedLinear
from fp8gate.kernels.recipes import GEMMS, RECIPES, WHOLE, Recipe
from fp8gate.stages.training.probes.tensors import Unprobed, classes_of

ATTENTION = "DotProductAttention"
TE_KINDS = ("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear")
ROLES_OF = {"fprop": ("input", "weight"), "dgrad": ("gradient", "weight"), "wgrad": ("gradient", "input")}
DEFINING = ("flavour", "forward_format", "gradient_format", "block_rows", "weight_block_rows", "block_k", "margin")
"""The fields in which a layer's recipe must equal the order's. The rest are each library's own choice."""


@dataclass(frozen=True)
class Declared:
    backend: str
    recipe: Recipe
    accumulations: dict[str, Accumulation]
    """By GEMM."""
    emulated: bool
    rounds_input: bool = True
    """Whether autocast rounds the input before it is quantised."""
    exceptions: Mapping[str, Recipe | None] = field(default_factory=dict)
    """By GEMM, a recipe in the place of `recipe`, or None for a GEMM that stays in high precision."""
    delayed_state: Callable[[nn.Module], Mapping[str, DelayedState]] = lambda layer: {}

    def recipe_of(self, gemm: str) -> Recipe | None:
        return self.exceptions.get(gemm, self.recipe)


def te_kind(module: nn.Module) -> str | None:
    """By package and not by name alone, since Transformer Engine's fusible operations have the same names."""
    if ATTENTION in classes_of(module, "transformer_engine"):
        return ATTENTION
    return next(iter(classes_of(module, "transformer_engine.pytorch.module") & set(TE_KINDS)), None)


def is_plain_layer(module: nn.Module) -> bool:
    """Whether its GEMMs' operands and results all pass its boundary."""
    return isinstance(module, nn.Linear | SharedLinear)


def of_backend(backend: Backend) -> Declared:
    sums = {gemm: backend.accumulation(gemm) for gemm in GEMMS}
    return Declared(
        backend.name, backend.recipe, sums, backend.emulated, backend.rounds_input, delayed_state=backend.delayed_state
    )


def of_layer(layer: nn.Module, device: torch.device) -> Declared | None:
    """None for a layer that does not say."""
    if isinstance(layer, Linear):
        kernels: Any = layer.kernels
        return of_backend(kernels)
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
    exceptions = dict.fromkeys(("dgrad", "wgrad") if getattr(recipe, "backward_override", None) else ())
    # Each GEMM's call says how it accumulates.
    return Declared("te", ours, {}, emulated=False, exceptions=exceptions)


def _of_torchao(config: Any, device: torch.device) -> Declared:
    casts = {
        "fprop": (config.cast_config_input, config.cast_config_weight),
        "dgrad": (config.cast_config_grad_output, config.cast_config_weight_for_grad_input),
        "wgrad": (config.cast_config_grad_output_for_grad_weight, config.cast_config_input_for_grad_weight),
    }
    recipes = {gemm: _of_torchao_gemm(config, gemm, *pair) for gemm, pair in casts.items()}
    if (recipe := recipes["fprop"]) is None:
        raise Unprobed("a torchao configuration that keeps fprop in high precision")
    if backward := recipes["dgrad"] or recipes["wgrad"]:
        recipe = replace(recipe, gradient_format=backward.gradient_format)
    exceptions = {gemm: own for gemm, own in recipes.items() if gemm != "fprop" and own != recipe}
    emulated = config.emulate or device.type != "cuda"
    modes = (config.gemm_config_output, config.gemm_config_grad_input, config.gemm_config_grad_weight)
    sums = {
        gemm: Accumulation() if emulated else accumulation(device, fast=mode.use_fast_accum)
        for gemm, mode in zip(GEMMS, modes, strict=True)
    }
    # torchao follows a GPU's autocast only.
    return Declared("torchao", recipe, sums, emulated, rounds_input=device.type == "cuda", exceptions=exceptions)


def _of_torchao_gemm(config: Any, gemm: str, first: Any, second: Any) -> Recipe | None:
    kinds = {cast.scaling_type.name for cast in (first, second)}
    if kinds == {"DISABLED"}:
        return None
    by_rows = [cast.scaling_granularity.name == "AXISWISE" for cast in (first, second)]
    formats = [format_of(torch.empty(0, dtype=cast.target_dtype)).name for cast in (first, second)]
    if (
        kinds != {"DYNAMIC"}
        or (gemm == "wgrad" and len(set(by_rows)) > 1)
        or (gemm == "fprop" and len(set(formats)) > 1)
    ):
        raise Unprobed(f"a torchao configuration that treats the two operands of {gemm} differently")
    return replace(
        RECIPES["rowwise" if any(by_rows) else "tensorwise"],
        flavour="fnuz" if formats[0].endswith("fnuz") else "ocp",
        forward_format=formats[1][:4],
        gradient_format=formats[0][:4],
        block_rows=1 if by_rows[0] else WHOLE,
        weight_block_rows=1 if by_rows[1] else WHOLE,
        scale_rule="pow2" if config.round_scales_to_power_of_2 else "exact",
        amax_floor=AMAX_FLOOR,
    )


def accumulation(device: torch.device, *, fast: bool) -> Accumulation:
    if device.type != "cuda":
        return Accumulation()
    return Accumulation(accumulator_of(device), None if fast else CUBLAS_PROMOTION)


def departure(declared: Declared, ordered: Recipe) -> str | None:
    """How a layer's recipe is not the one that was asked for."""
    own = declared.recipe
    differences = [f"{key}={getattr(own, key)}" for key in DEFINING if getattr(own, key) != getattr(ordered, key)]
    if bool(own.history) != bool(ordered.history):
        differences.append(f"history={own.history}")
    for gemm, other in declared.exceptions.items():
        differences.append(f"another recipe in {gemm}" if other else f"{gemm} in high precision")
    if not differences:
        return None
    return f"should run {ordered.name} but is configured for {own.name} with {', '.join(differences)}"
