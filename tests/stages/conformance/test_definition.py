"""The plain definition against other people's, and the fast quantiser against the plain definition."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.kernels.formats import FORMATS
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import FLAVOURS, ROLES, SCALE_RULES, Recipe, recipe_named
from fp8gate.stages.conformance import definition
from fp8gate.stages.conformance.sample_tensors import draw, stream

SIDES = st.sampled_from([0, 1, 4, 32])
RECIPES = st.builds(
    Recipe,
    name=st.just("any"),
    flavour=st.sampled_from(FLAVOURS),
    gradient_format=st.sampled_from(["e4m3", "e5m2"]),
    block_rows=SIDES,
    weight_block_rows=SIDES,
    block_k=SIDES,
    scale_rule=st.sampled_from(SCALE_RULES),
    amax_floor=st.sampled_from([0.0, 1e-12, 1e-4]),
)


@pytest.mark.parametrize("name", FORMATS)
def test_codes_and_rounding_equal_ml_dtypes(name):
    dtype = getattr(ml_dtypes, "float8_e4m3fn" if name == "e4m3" else f"float8_{name}")
    np.testing.assert_array_equal(definition.code_values(name), np.arange(256, dtype=np.uint8).view(dtype).astype("f"))
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    x = np.concatenate([upper, upper | 1, upper | 0xFFFF]).view(np.float32)
    x = x[np.isfinite(x)]
    expected = np.clip(x, -FORMATS[name].largest, FORMATS[name].largest).astype(dtype).view(np.uint8)
    np.testing.assert_array_equal(definition.nearest_codes(x, name), expected)
    recipe = Recipe(name="any", forward_format=name[:4], flavour=name[4:] or "ocp")
    cast = definition.cast(torch.from_numpy(x)[None], recipe, "input", scale=1.0)
    np.testing.assert_array_equal(cast.data.view(torch.uint8)[0], expected)


@given(RECIPES, st.sampled_from(ROLES), st.integers(1, 70), st.integers(1, 70), st.integers(-90, 90))
def test_the_quantiser_equals_the_definition(recipe, role, rows, columns, exponent):
    x = draw("heavy", rows, columns, stream(exponent, "x")) * 2.0**exponent
    plain, fast = definition.cast(x, recipe, role), quantise(x, recipe, role)
    assert torch.equal(plain.descale, fast.descale)
    assert torch.equal(plain.data.view(torch.uint8), fast.data.view(torch.uint8))


@pytest.mark.parametrize("role", ["input", "gradient"])
@pytest.mark.parametrize("amax", [3.0, 3.5, 5.25])
def test_near_ties_are_what_the_last_bits_of_a_scale_can_move(role, amax):
    recipe, every = recipe_named("tensorwise"), torch.arange(2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x = every[every <= amax][None]
    scale = definition.delayed_scale(amax, recipe, role)
    low, high = (definition.cast(x, recipe, role, scale * f).data.view(torch.uint8) for f in (1 - 2**-21, 1 + 2**-21))
    assert (low != high).any()
    exact_scale = np.frexp(scale)[0] == 0.5
    assert torch.equal(definition.near_ties(x, recipe, role), (low != high) & (not exact_scale))
