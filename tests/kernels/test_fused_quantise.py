"""The fused quantiser against the reference, bit for bit."""

import math

import pytest
import torch

from fp8gate.kernels import fused_quantise
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import recipe_named

BLOCKWISE = recipe_named("blockwise")
EXACT_E5M2 = recipe_named("blockwise", scale_rule="exact", gradient_format="e5m2", amax_floor=1e-4)


def assert_same(got, expected):
    assert got.data.dtype == expected.data.dtype
    torch.testing.assert_close(got.data.view(torch.uint8), expected.data.view(torch.uint8), rtol=0, atol=0)
    torch.testing.assert_close(got.descale, expected.descale, rtol=0, atol=0)


def assert_matches_reference(x, recipe, role):
    cast, turned = fused_quantise.quantise_both(x, recipe, role)
    assert_same(cast, quantise(x, recipe, role))
    assert_same(turned, quantise(x.T, recipe, role))
    assert_same(fused_quantise.quantise(x, recipe, role), cast)
    return cast, turned


def awkward(dtype):
    """Ragged, with whole tiles of zeros, subnormals, the largest values, every bit pattern, and lone infinities."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(520, 648, generator=generator) * 2.0 ** torch.randint(-9, 9, (520, 1), generator=generator)
    x[:128, :128] = 0
    x[:128, 128:256] = torch.randn(128, 128, generator=generator) * torch.finfo(dtype).smallest_normal / 16
    x[:128, 256:384] = (2 * torch.rand(128, 128, generator=generator) - 1) * torch.finfo(dtype).max
    x[400, 9], x[401, 140], x[519, 647], x[5, 5] = math.inf, -math.inf, math.nan, -0.0
    x = x.to(dtype)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype if dtype.itemsize == 2 else torch.bfloat16)
    x[128:384, :256] = patterns.view(256, 256)
    return x.cuda()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("recipe", "role"), [(BLOCKWISE, "input"), (BLOCKWISE, "weight"), (EXACT_E5M2, "gradient"), (EXACT_E5M2, "weight")]
)
def test_the_kernel_matches_the_reference(dtype, recipe, role):
    x = awkward(dtype)
    assert fused_quantise.is_fused(x, recipe, role)
    for each in assert_matches_reference(x, recipe, role):
        assert each.data.is_contiguous()
        assert each.descale.T.is_contiguous()


@pytest.mark.gpu
def test_any_strides_and_sizes():
    x = awkward(torch.bfloat16)
    for view in (x.T, x[8:, 16:144], x[:, 1:129], x[:8, :8], x[:1].expand(16, -1), x[:77, :131]):
        assert_matches_reference(view, BLOCKWISE, "input")


@pytest.mark.gpu
def test_under_torch_compile():
    x = awkward(torch.bfloat16)
    compiled = torch.compile(lambda x: fused_quantise.quantise_both(x, BLOCKWISE, "input"), fullgraph=True)
    for got, source in zip(compiled(x), (x, x.T), strict=True):
        assert_same(got, quantise(source, BLOCKWISE, "input"))


def test_elsewhere_the_reference_runs():
    x = torch.linspace(-3, 5, 136 * 256).view(136, 256)
    assert not fused_quantise.is_fused(x, BLOCKWISE, "input")
    assert_matches_reference(x, BLOCKWISE, "input")
