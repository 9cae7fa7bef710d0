import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.kernels.accumulators import MODELS, Accumulation, dot
from fp8gate.kernels.bounds import measure, modelled_mm
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import RECIPES

FP32, FAST, DEFAULT = Accumulation(), Accumulation("hopper"), Accumulation("hopper", 128)
DATA = {
    "normal": lambda x: x,
    "positive": torch.abs,
    "heavy": lambda x: x.sign() * (3 * x.abs()).exp(),
    "skewed": torch.nn.functional.silu,
    "constant": lambda x: torch.full_like(x, 0.3),
}


def operands(m, n, k, data="normal", recipe="tensorwise", seed=0, role="input"):
    random = torch.Generator().manual_seed(seed)
    a, b = (DATA[data](torch.randn(rows, k, generator=random)) for rows in (m, n))
    return quantise(a, RECIPES[recipe], role), quantise(b, RECIPES[recipe], "weight")


def exact(a, b):
    return a.dequantise(torch.float64) @ b.dequantise(torch.float64).T


def on_tensor_cores(a, b, accumulation, order=slice(None)):
    """For one scale per tensor, with K visited in `order`."""
    (m, _), n = a.data.shape, len(b.data)
    left = a.data.view(torch.uint8)[:, order].repeat_interleave(n, 0).view(a.data.dtype)
    right = b.data.view(torch.uint8)[:, order].repeat(m, 1).view(b.data.dtype)
    sums = dot(left, right, torch.zeros(m * n), accumulation.model, accumulation.promote_every)
    return (sums.view(m, n) * (a.descale * b.descale)).bfloat16()


@given(
    st.builds(Accumulation, st.sampled_from(MODELS), st.sampled_from([None, 32, 128, 1024])),
    st.sampled_from(list(DATA)),
    st.sampled_from(["input", "gradient"]),
    st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 3000)),
    st.integers(0, 2**31),
)
def test_a_correct_sum_in_any_order_passes(accumulation, data, role, shape, seed):
    a, b = operands(*shape, data, seed=seed, role=role)
    order = torch.randperm(shape[2], generator=torch.Generator().manual_seed(seed))
    agreement = measure(on_tensor_cores(a, b, accumulation, order), a, b, accumulation)
    assert agreement.ok, agreement.describe()


@given(st.sampled_from(list(RECIPES)), st.sampled_from(list(DATA)), st.integers(1, 2000), st.integers(0, 2**31))
def test_an_fp32_product_of_dequantised_values_passes(recipe, data, k, seed):
    a, b = operands(20, 130, k, data, recipe, seed)
    agreement = measure((a.dequantise() @ b.dequantise().T).bfloat16(), a, b, FP32)
    assert agreement.ok, agreement.describe()


@pytest.mark.parametrize("accumulation", [FP32, DEFAULT, FAST], ids=str)
def test_one_percent_is_caught_at_long_k(accumulation):
    a, b = operands(16, 16, 16384)
    output = exact(a, b) if accumulation is FP32 else on_tensor_cores(a, b, accumulation).float()
    assert measure(output.bfloat16(), a, b, accumulation).ok
    for factor, side in ((1.01, "too large"), (0.99, "too small")):
        agreement = measure((output * factor).bfloat16(), a, b, accumulation)
        assert not agreement.ok
        assert agreement.gain == pytest.approx(factor, abs=0.002)
        assert side in agreement.describe()


@pytest.mark.parametrize("accumulation", [FP32, DEFAULT, FAST], ids=str)
def test_one_wrong_element_is_located(accumulation):
    a, b = operands(40, 50, 1024)
    output = exact(a, b).bfloat16()
    output[17, 31] += 0.1 * output.float().std()
    agreement = measure(output, a, b, accumulation)
    assert (agreement.ok, agreement.wrong, agreement.first.at) == (False, 1, (17, 31))
    assert "[17, 31]" in agreement.describe()


def test_a_narrow_sum_passes_only_as_declared():
    a, b = operands(8, 8, 4096, "positive")
    fast = on_tensor_cores(a, b, FAST)
    assert [measure(fast, a, b, each).ok for each in (FAST, DEFAULT, FP32)] == [True, False, False]
    assert not measure(on_tensor_cores(a, b, Accumulation("hopper", 1024)), a, b, DEFAULT).ok
    assert not measure(fast * 0.9, a, b, FAST).ok


def test_the_model_applies_each_blocks_own_scale():
    a, b = operands(3, 5, 512, "heavy", "blockwise")
    blocks = [
        [Quantised(x.data[:, 128 * i : 128 * (i + 1)], x.descale[:, i : i + 1]) for x in (a, b)] for i in range(4)
    ]
    expected = sum(modelled_mm(left, right, FAST) for left, right in blocks)
    torch.testing.assert_close(modelled_mm(a, b, DEFAULT), expected, rtol=1e-12, atol=0)
    assert not torch.equal(expected, exact(a, b))


@pytest.mark.parametrize("accumulation", [FP32, FAST], ids=str)
def test_non_finite_values_must_be_where_they_belong(accumulation):
    a, b = operands(4, 4, 64)
    a.data.view(torch.uint8)[2, 5] = 0x7F
    output = exact(a, b).bfloat16()
    assert measure(output, a, b, accumulation).ok
    assert measure(output.nan_to_num(), a, b, accumulation).first.at == (2, 0)
    for spurious in (math.nan, math.inf):
        output[0, 1] = spurious
        assert measure(output, a, b, accumulation).excess == math.inf


def test_bf16_may_overflow_with_the_right_sign_only():
    a, b = (Quantised(x.data, torch.full((1, 1), 1e18)) for x in operands(4, 4, 64))
    output = exact(a, b).bfloat16()
    assert output.isinf().all()
    assert measure(output, a, b, FP32).ok
    assert not measure(-output, a, b, FP32).ok


def test_a_product_of_zeros_or_of_nothing_must_be_zero():
    zeros = Quantised(torch.zeros(3, 32).to(torch.float8_e4m3fn), torch.ones(1, 1))
    for x in (zeros, Quantised(zeros.data[:, :0], zeros.descale)):
        assert measure(torch.zeros(3, 3), x, x, FAST).ok
        assert not measure(torch.full((3, 3), 1e-20), x, x, FAST).ok


def test_shapes_must_fit():
    with pytest.raises(ValueError, match="measure takes"):
        measure(torch.zeros(1, 3), *operands(2, 3, 8), FP32)
