import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.kernels.formats import FORMATS, decode, decode_e8m0, encode, encode_e8m0

ORACLES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}
CODES = torch.arange(256, dtype=torch.uint8)
EVERY_BF16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


def assert_as_ml_dtypes(x, name):
    values, largest = x.float().numpy(), float(ml_dtypes.finfo(ORACLES[name]).max)
    with np.errstate(invalid="ignore"):
        expected = np.where(np.isfinite(values), values.clip(-largest, largest), values).astype(ORACLES[name])
    got = encode(x, name).numpy()
    is_nan = np.isnan(expected.astype(np.float32))
    assert np.array_equal(got[~is_nan], expected.view(np.uint8)[~is_nan])
    assert np.isnan(got.view(ORACLES[name]).astype(np.float32)[is_nan]).all()


@pytest.mark.parametrize("name", FORMATS)
def test_every_bf16_value_is_encoded_as_ml_dtypes_does(name):
    assert_as_ml_dtypes(EVERY_BF16, name)
    # A tensor whose sum is finite takes a shorter path.
    assert_as_ml_dtypes(EVERY_BF16[EVERY_BF16.abs() < 1e30], name)


@pytest.mark.parametrize("name", FORMATS)
@given(st.lists(st.floats(width=32), min_size=1, max_size=64))
def test_float32_values_are_encoded_as_ml_dtypes_does(name, values):
    assert_as_ml_dtypes(torch.tensor(values), name)


@pytest.mark.parametrize("name", FORMATS)
def test_every_code_is_decoded_as_ml_dtypes_does(name):
    expected, facts = CODES.numpy().view(ORACLES[name]).astype(np.float32), ml_dtypes.finfo(ORACLES[name])
    np.testing.assert_array_equal(decode(CODES, name).numpy(), expected)
    np.testing.assert_array_equal(decode(CODES.view(8, 32).T, name).numpy(), expected.reshape(8, 32).T)
    pairs = torch.cartesian_prod(CODES, CODES)
    for codes in (pairs, pairs[1:, 0], CODES[1:], CODES[1:-1], CODES[7], CODES[:0], CODES[3].expand(3, 5)):
        np.testing.assert_array_equal(decode(codes, name).numpy(), expected[codes.numpy()], strict=True)
    assert (FORMATS[name].largest, FORMATS[name].smallest) == (float(facts.max), float(facts.smallest_subnormal))


def test_float64_is_rounded_once():
    just_over_a_tie, just_under = 1.0625 + 1e-12, 1.1875 - 1e-12
    x = torch.tensor([just_over_a_tie, just_under, 1e300, -1e300, 1e-300], dtype=torch.float64)
    assert decode(encode(x, "e4m3"), "e4m3").tolist() == [1.125, 1.125, 448.0, -448.0, 0.0]


def test_e8m0_is_ml_dtypes_and_refuses_what_it_cannot_hold():
    expected = CODES.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    np.testing.assert_array_equal(decode_e8m0(CODES).numpy(), expected)
    assert torch.equal(encode_e8m0(decode_e8m0(CODES)), CODES)
    assert encode_e8m0(torch.tensor([0.0, -2.0, 3.0, 2.0**-128, torch.inf])).tolist() == [255] * 5


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="unknown FP8 format 'e3m4'"):
        encode(torch.ones(1), "e3m4")
    with pytest.raises(ValueError, match="float tensor"):
        encode(CODES, "e4m3")
    with pytest.raises(ValueError, match="uint8"):
        decode(torch.ones(1), "e4m3")
