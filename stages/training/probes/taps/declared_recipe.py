"""What a layer's own configuration says that it runs. Bounds follow this, and the order is held against it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends.ao import AMAX_FLOOR, CAST_CONFIGS
from fp8gate.kernels.backends.base import CUBLAS_PROMOTION, Backend, DelayedState, accumulator_of
from fp8gate.kernels.backends.te_backward import OVERRIDES
from fp8gate.kernels.formats import format_of
from fp8gate.kernels.linear import Linear, SharedLinear
from fp8gate.kernels.recipes import BF16, GEMMS, RECIPES, ROLES_OF, WHOLE, Cast, Recipe
from fp8gate.stages.training.probes.tensors import Unprobed, classes_of

ATTENTION = "DotProductAttention"
TE_KINDS = ("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear")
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
    delayed_state: Callable[[nn.Module], Mapping[str, DelayedState]] = lambda layer: {}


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
    backward = {theirs: own for own, theirs in OVERRIDES.items()}[getattr(recipe, "backward_override", None)]
    ours = replace(ours, dgrad=backward, wgrad=backward)
    # Each GEMM's call says how it accumulates.
    return Declared("te", ours, {}, emulated=False)


def _of_torchao(config: Any, device: torch.device) -> Declared:
    casts = {key: _of_torchao_cast(getattr(config, field)) for key, field in CAST_CONFIGS.items()}
    usual = next((cast for cast in casts.values() if cast.format != BF16), None)
    if usual is None:
        raise Unprobed("a torchao configuration that casts nothing")
    gradient = next((casts[key] for key in ("dgrad_gradient", "wgrad_gradient") if casts[key].format != BF16), usual)
    changes: dict[str, Any] = {}
    for gemm, roles in ROLES_OF.items():
        own = {f"{gemm}_{role}": (casts[f"{gemm}_{role}"], gradient if role == "gradient" else usual) for role in roles}
        if all(cast.format == BF16 for cast, _ in own.values()):
            changes[gemm] = BF16
        else:
            changes |= {key: cast for key, (cast, like) in own.items() if cast != replace(usual, format=like.format)}
    recipe = replace(
        RECIPES["rowwise" if usual.block_rows else "tensorwise"],
        flavour="fnuz" if "fnuz" in str(config.cast_config_input.target_dtype) else "ocp",
        forward_format=str(usual.format),
        gradient_format=str(gradient.format),
        scale_rule="pow2" if config.round_scales_to_power_of_2 else "exact",
        amax_floor=AMAX_FLOOR,
        **changes,
    )
    emulated = config.emulate or device.type != "cuda"
    modes = (config.gemm_config_output, config.gemm_config_grad_input, config.gemm_config_grad_weight)
    sums = {
        gemm: Accumulation() if emulated else accumulation(device, fast=mode.use_fast_accum)
        for gemm, mode in zip(GEMMS, modes, strict=True)
    }
    # torchao follows a GPU's autocast only.
    return Declared("torchao", recipe, sums, emulated, rounds_input=device.type == "cuda")


def _of_torchao_cast(cast: Any) -> Cast:
    if cast.scaling_type.name == "DISABLED":
        return Cast(format=BF16)
    if cast.scaling_type.name != "DYNAMIC":
        raise Unprobed(f"a torchao configuration with {cast.scaling_type.name.lower()} scaling")
    name = format_of(torch.empty(0, dtype=cast.target_dtype)).name
    return Cast(format=name[:4], block_rows=1 if cast.scaling_granularity.name == "AXISWISE" else WHOLE)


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
    for gemm, roles in ROLES_OF.items() if not differences else ():
        if getattr(own, gemm) != getattr(ordered, gemm):
            differences.append(f"{gemm}={getattr(own, gemm)}")
        else:
            unlike = (role for role in roles if _cast_of(own, gemm, role) != _cast_of(ordered, gemm, role))
            differences += [f"another cast of the {role} in {gemm}" for role in unlike]
    if not differences:
        return None
    return f"should run {ordered.name} but is configured for {own.name} with {', '.join(differences)}"


def _cast_of(recipe: Recipe, gemm: str, role: str) -> object:
    own = recipe.cast(gemm, role)
    return own and (own.format(role), own.block(role))
