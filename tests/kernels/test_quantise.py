import gfloat
import pytest
import torch
from gfloat.formats import format_info_mxfp8_e4m3, format_info_mxfp8_e5m2
from hypothesis import given
from hypothesis import strategies as st
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

from fp8gate.kernels.blocks import block_amax, block_of, times_grid
from fp8gate.kernels.formats import FORMATS, encode_e8m0
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import FLAVOURS, RECIPES, ROLES, recipe_named

SIDES = st.sampled_from([0, 1, 2, 8, 32])


def spread(rows, columns, seed=0):
    """BF16 values whose rows span 40 orders of magnitude."""
    random = torch.Generator().manual_seed(seed)
    sizes = 10 ** (40 * torch.rand(rows, 1, generator=random) - 20)
    return (sizes * torch.randn(rows, columns, generator=random)).bfloat16()


@pytest.mark.parametrize(("name", "oracle"), [("e4m3", format_info_mxfp8_e4m3), ("e5m2", format_info_mxfp8_e5m2)])
def test_the_ocp_rule_is_gfloats(name, oracle):
    x = spread(200, 32)
    cast = quantise(x, recipe_named("mxfp8", scale_rule="mx_down", forward_format=name), "input")
    for row, descale, values in zip(x.double().numpy(), cast.descale, cast.dequantise(torch.float64), strict=True):
        assert descale.item() == gfloat.compute_scale_amax(oracle.etype.emax, row)
        assert values.tolist() == gfloat.quantize_block(oracle, row, gfloat.compute_scale_amax).tolist()


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
@pytest.mark.parametrize(("rule", "mode"), [("mx_up", "RCEIL"), ("mx_down", "FLOOR"), ("mx_even", "EVEN")])
def test_mx_scales_and_codes_are_torchaos(name, rule, mode):
    x = spread(2000, 64)
    scales, codes = to_mx(x, FORMATS[name].dtype, 32, ScaleCalculationMode[mode])
    cast = quantise(x, recipe_named("mxfp8", scale_rule=rule, forward_format=name), "input")
    assert torch.equal(encode_e8m0(cast.descale), scales.view(torch.uint8).view(2000, 2))
    assert torch.equal(cast.data.view(torch.uint8), codes.view(torch.uint8))


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("name", RECIPES)
@given(st.integers(1, 140), st.integers(1, 300), st.sampled_from(ROLES), st.integers(0, 999))
def test_a_cast_loses_half_a_last_place_at_most(name, flavour, rows, columns, role, seed):
    recipe, x = recipe_named(name, flavour=flavour), spread(rows, columns, seed).double()
    cast, target = quantise(x, recipe, role), FORMATS[recipe.format(role)]
    subnormal = times_grid(torch.full_like(x, target.smallest / 2), cast.descale.double())
    allowed = torch.maximum(x.abs() * 2.0 ** -(target.mantissa_bits + 1), subnormal) * (1 + 1e-5)
    assert ((cast.dequantise(torch.float64) - x).abs() <= allowed).all()


@pytest.mark.parametrize("name", RECIPES)
def test_zeros_stay_zeros_and_nan_stays_visible(name):
    x = torch.zeros(4, 64)
    assert torch.equal(quantise(x, RECIPES[name], "input").dequantise(), x)
    x[1, 3], x[2, 40] = torch.nan, torch.inf
    assert torch.equal(quantise(x, RECIPES[name], "input").dequantise().isfinite(), x.isfinite())


def test_a_stale_scale_saturates_even_past_float32():
    cast = quantise(torch.tensor([[1e30, -1e30]]), RECIPES["delayed"], "input", torch.full((1, 1), 1e30))
    assert cast.data.float().tolist() == [[448.0, -448.0]]


@given(st.integers(1, 70), st.integers(1, 70), SIDES, SIDES, st.booleans())
def test_grids_agree_with_a_plain_loop(rows, columns, block_rows, block_k, transposed):
    x = spread(columns, rows).float().T if transposed else spread(rows, columns).float()
    grid = block_amax(x, (block_rows, block_k))
    scaled, (height, width) = times_grid(torch.ones_like(x), grid), (block_rows or rows, block_k or columns)
    for i in range(0, rows, height):
        for j in range(0, columns, width):
            assert (scaled[i : i + height, j : j + width] == x[i : i + height, j : j + width].abs().max()).all()


def test_a_grid_that_fits_no_block_is_refused():
    with pytest.raises(ValueError, match="3 scales cannot cover an axis of 256"):
        block_of(torch.ones(4, 256), torch.ones(4, 3))


@pytest.mark.parametrize(
    "change", [{"block_k": 48}, {"amax_floor": -1.0}, {"history": 4}, {"margin": 1}, {"scale_rule": "up"}]
)
def test_a_recipe_that_makes_no_sense_is_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        recipe_named("blockwise", **change)
