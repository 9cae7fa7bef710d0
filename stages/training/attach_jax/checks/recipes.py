"""What JAX's FP8 libraries may do differently from the oracle, and whether a cast is the recipe's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fp8gate.kernels.formats import format_named
from fp8gate.kernels.recipes import RECIPES, ROLES_OF, WHOLE, Recipe
from fp8gate.stages.training.attach_jax.program.casts import Cast
from fp8gate.stages.training.attach_jax.program.dataflow import FORMATS
from fp8gate.stages.training.attach_jax.program.gemms import Gemm

Floats = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class JaxRecipe:
    """A recipe, with the liberties that flax and qwix take. Each count is of roundings to the compute dtype, BF16."""

    recipe: Recipe
    scale_roundings: int = 2
    """Between an amax and the scale that a cast uses: both libraries divide in the compute dtype."""
    descale_roundings: int = 3
    """That move a whole GEMM one way: each of the two descales, and their product."""
    operand_roundings: int = 4
    """Of the products' 2-norm, about six standard deviations of what operands lose if they are dequantised first."""
    history_orders: tuple[Callable[[Floats], Floats], ...] = (
        lambda history: np.roll(history, -1),
        lambda history: history,
        lambda history: history[::-1],
    )
    """Each puts a history's oldest amax first. flax keeps the newest before the oldest; others append or prepend."""


def recipe_of(gemms: list[Gemm]) -> Recipe:
    """The built-in recipe nearest to what these FP8 GEMMs are set up for, for a trainer that was asked for none."""
    first = gemms[0]
    cast = first.casts[0]
    gradient = next((each.format for gemm in gemms for each in gemm.casts if each.role == "gradient"), "e5m2")
    fields = {"flavour": "fnuz" if cast.format.endswith("fnuz") else "ocp", "gradient_format": gradient[:4]}
    fitting = (each for each in RECIPES.values() if bool(each.history) == bool(cast.state) and _fits(cast, first, each))
    return replace(next(fitting, RECIPES["delayed" if cast.state else "blockwise"]), **fields)  # type: ignore[arg-type]


def departure(cast: Cast, gemm: Gemm, recipe: Recipe, *, ordered: bool) -> str | None:
    """Unless the recipe was `ordered`, each layer may choose how it scales, and the format of its gradients."""
    own = recipe.cast(gemm.kind, cast.role) if cast.role in ROLES_OF[gemm.kind] else recipe.base
    if own is None:
        return f"is cast to FP8 for {gemm.kind}, where {recipe.name} keeps it in BF16"
    recipe = own
    free = not ordered and cast.role == "gradient" and cast.format[4:] == recipe.format(cast.role)[4:]
    if cast.format != recipe.format(cast.role) and not free:
        return f"is cast to {cast.format}, where {recipe.name} has {recipe.format(cast.role)}"
    if ordered and bool(cast.state) != bool(recipe.history):
        return f"takes its scale from {'an amax history' if cast.state else 'its own amax'}, unlike {recipe.name}"
    if ordered and not _fits(cast, gemm, recipe):
        return f"has one scale for every {cast.block} elements, unlike {recipe.name}"
    return None


def mistaken_format(top: float, own: str, play: float) -> str:
    """A cause to append, if an amax is scaled to the largest value of another format, within that factor."""
    others = (each for each in map(format_named, FORMATS.values()) if each.largest != format_named(own).largest)
    other = next((each for each in others if each.largest / play <= top <= each.largest * play), None)
    return f": the scale is worked out for {other.name}, but the cast is to {own}" if other else ""


def _fits(cast: Cast, gemm: Gemm, recipe: Recipe) -> bool:
    side = gemm.casts.index(cast)
    shape = gemm.node.inputs[side].shape
    batches = int(np.prod([shape[axis] for axis in gemm.node.params["dimension_numbers"][1][side]]))
    matrix = gemm.node.inputs[side].size // batches
    rows, along = recipe.block(cast.role)
    if recipe.per_tensor:
        return cast.block >= min(matrix, cast.source.size)
    if along == WHOLE:
        # qwix multiplies by the forward pass's casts in the backward pass, where their rows have become columns.
        return cast.block in (gemm.depth, matrix // gemm.depth)
    return cast.block == rows * along
