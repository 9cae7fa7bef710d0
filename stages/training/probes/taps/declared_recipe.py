"""What a layer's own configuration says that it runs. Bounds follow this, and the order is held against it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends.base import CUBLAS_PROMOTION, Backend, DelayedState, accumulator_of
from fp8gate.kernels.backends.te_backward import OVERRIDES
from fp8gate.kernels.linear import Linear, SharedLinear
from fp8gate.kernels.recipes import GEMMS, RECIPES, ROLES_OF, Recipe
from fp8gate.stages.training.probes.taps.te.tensors import flavour_of
from fp8gate.stages.training.probes.taps.torchao_recipe import of_float8, of_mxfp8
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
    if "MXFP8Linear" in classes_of(layer, "torchao"):
        return _of_mxfp8(layer, device)
    weight: Any = getattr(layer.weight, "_local_tensor", layer.weight)
    if "MXFP8TrainingWeightWrapperTensor" in classes_of(weight, "torchao"):
        return _of_mxfp8(weight.config, device)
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
    if getattr(recipe, "enable_2d_quantization", False):
        ours = replace(ours, weight_block_rows=ours.block_k)
    backward = {name: own for own, name in OVERRIDES.items()}[getattr(recipe, "backward_override", None)]
    ours = replace(ours, flavour=flavour_of(device), dgrad=backward, wgrad=backward)
    # Each GEMM's call says how it accumulates.
    return Declared("te", ours, {}, emulated=False)


def _of_torchao(config: Any, device: torch.device) -> Declared:
    emulated = config.emulate or device.type != "cuda"
    modes = (config.gemm_config_output, config.gemm_config_grad_input, config.gemm_config_grad_weight)
    sums = {
        gemm: Accumulation() if emulated else accumulation(device, fast=mode.use_fast_accum)
        for gemm, mode in zip(GEMMS, modes, strict=True)
    }
    # torchao follows a GPU's autocast only.
    return Declared("torchao", of_float8(config), sums, emulated, rounds_input=device.type == "cuda")


def _of_mxfp8(settings: Any, device: torch.device) -> Declared:
    emulated = settings.kernel_preference.name == "EMULATED"
    sums = dict.fromkeys(GEMMS, Accumulation() if emulated else accumulation(device, fast=False))
    return Declared("torchao", of_mxfp8(settings), sums, emulated, rounds_input=False)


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
    same_base = not differences
    for gemm in GEMMS:
        if getattr(own, gemm) != getattr(ordered, gemm):
            differences.append(f"{gemm}={getattr(own, gemm)}")
        elif same_base:
            other = (role for role in ROLES_OF[gemm] if _cast_of(own, gemm, role) != _cast_of(ordered, gemm, role))
            differences += [f"another cast of the {role} in {gemm}" for role in other]
    if not differences:
        return None
    return f"should run {ordered.name} but is configured for {own.name} with {', '.join(differences)}"


def _cast_of(recipe: Recipe, gemm: str, role: str) -> tuple[str, tuple[int, int]] | None:
    return (own.format(role), own.block(role)) if (own := recipe.cast(gemm, role)) else None
