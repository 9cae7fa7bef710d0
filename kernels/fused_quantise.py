"""Quantisers as CUDA kernels, which write both orientations of a matrix and their descales in one pass.

A scale that spans a whole row, column or tensor takes one more read before that, unless it is delayed.
Codes and descales equal those of `quantise.py` bit for bit. Matrices come out row-major and descales column-major,
which is how the GEMMs read them fastest. Whatever the kernels do not cover goes through `quantise.py`.
"""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fp8gate.kernels import quantise as reference
from fp8gate.kernels.delayed import DelayedScales
from fp8gate.kernels.formats import FORMATS
from fp8gate.kernels.hopper import casts, driver
from fp8gate.kernels.hopper.casts import INPUT_DTYPES, SIDE, THREAD_SIDE
from fp8gate.kernels.hopper.launch import INDEX_LIMIT
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import ROLES, WHOLE, Recipe

__all__ = ["is_fused", "quantise", "quantise_both"]

SCALINGS = {(1, SIDE): casts.STRIPS, (SIDE, SIDE): casts.TILES, (WHOLE, WHOLE): casts.TENSOR, (1, WHOLE): casts.LINES}
"""By block."""
_prepared: dict[Hashable, casts.Launch | None] = {}


def is_fused(x: Tensor, recipe: Recipe, role: str) -> bool:
    """Whether a kernel runs: on Hopper, for OCP formats, the blocks of SCALINGS, and sides that divide by 8."""
    if not (x.ndim == 2 and x.dtype in INPUT_DTYPES and recipe.block(role) in SCALINGS):
        return False
    rows, columns = x.shape
    return (
        recipe.flavour == "ocp"
        and recipe.scale_rule in ("exact", "pow2")
        and 0 < rows <= INDEX_LIMIT
        and 0 < columns <= INDEX_LIMIT
        and rows % THREAD_SIDE == 0
        and columns % THREAD_SIDE == 0
        and _on_hopper(x)
    )


def quantise(x: Tensor, recipe: Recipe, role: str, scale: Tensor | None = None) -> Quantised:
    """Cast `x[rows, K]` as the recipe says for its role. Delayed scaling passes its `scale[1, 1]`."""
    outputs = _cast(x, recipe, role, scale, turned=False)
    return Quantised(*outputs) if outputs else reference.quantise(x, recipe, role, scale)


def quantise_both(x: Tensor, recipe: Recipe, role: str, scale: Tensor | None = None) -> tuple[Quantised, Quantised]:
    """`x` and its transpose, each quantised along its own last axis."""
    if outputs := _cast(x, recipe, role, scale, turned=True):
        return Quantised(outputs[0], outputs[1], *outputs[4:]), Quantised(*outputs[2:])
    cast, (rows, k) = reference.quantise(x, recipe, role, scale), recipe.block(role)
    return cast, cast.transposed() if rows == k else reference.quantise(x.T, recipe, role, scale)


def rule_for(recipe: Recipe, role: str, scaling: int, source: int, *, turned: bool) -> casts.Rule:
    pow2 = recipe.scale_rule == "pow2"
    return casts.Rule(recipe.format(role), scaling, source, pow2, turned, _largest(recipe, role), recipe.amax_floor)


def _cast(x: Tensor, recipe: Recipe, role: str, scale: Tensor | None, *, turned: bool) -> list[Tensor]:
    """Empty if no kernel covers it."""
    given = scale is not None
    if scale is not None and not (scale.numel() == 1 and _is_plain(scale, x)):
        return []
    if casts.is_traced(x):
        rule = _rule(x, recipe, role, given, turned)
        if rule is not None and rule.scaling == casts.TENSOR:
            # The compiler folds this into the kernel that makes x, which saves the first read.
            return casts.cast(x, x.detach().abs().amax(dim=1).amax().float(), rule)
        return [] if rule is None else casts.cast(x, None, rule, scale)
    key = (x.shape, x.dtype, x.device, recipe, role, given, turned)
    try:
        launch = _prepared[key]
    except KeyError:
        if len(_prepared) >= casts.MOST_PREPARED:
            _prepared.clear()
        rule = _rule(x, recipe, role, given, turned)
        launch = _prepared[key] = casts.prepared(x.shape, x.dtype, x.get_device(), rule) if rule else None
    return launch(x, None, scale) if launch else []


def _rule(x: Tensor, recipe: Recipe, role: str, given: bool, turned: bool) -> casts.Rule | None:
    if not is_fused(x, recipe, role) or (given and not recipe.per_tensor):
        return None
    return rule_for(recipe, role, casts.GIVEN if given else SCALINGS[recipe.block(role)], casts.ITSELF, turned=turned)


class FusedScales(DelayedScales):
    """The same state, advanced by one kernel."""

    def push(self, amaxes: Tensor) -> None:
        push_each([self], amaxes)


def push_each(states: Sequence[DelayedScales], amaxes: Tensor) -> None:
    """Advance several layers of one recipe together, by `amaxes[layers, roles]`."""
    histories, scales, recipe = [state.history for state in states], [state.scale for state in states], states[0].recipe
    plain = all(_is_plain(tensor, amaxes) for tensor in (*histories, *scales, amaxes))
    if plain and amaxes.numel() == len(states) * len(ROLES) and _on_hopper(amaxes):
        limits = [recipe.amax_floor, _largest(recipe, "input"), _largest(recipe, "gradient")]
        casts.push(histories, scales, amaxes, recipe.scale_rule == "pow2", limits)
    else:
        for state, own in zip(states, amaxes.reshape(len(states), -1), strict=True):
            DelayedScales.push(state, own)


def _largest(recipe: Recipe, role: str) -> float:
    return FORMATS[recipe.format(role)].largest / (1 << recipe.margin)


def _is_plain(values: Tensor, beside: Tensor) -> bool:
    """Whether a kernel can take them by their address."""
    return values.dtype == torch.float32 and values.device == beside.device and values.is_contiguous()


def _on_hopper(x: Tensor) -> bool:
    return driver.is_hopper(x.device) if torch.compiler.is_compiling() else _is_hopper(x.device)


_is_hopper = functools.cache(driver.is_hopper)
