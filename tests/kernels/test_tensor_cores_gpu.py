"""The Hopper model, the bounds and the black-box probe against cuBLAS."""

import pytest
import torch

from fp8gate.kernels.accumulators import Accumulation, dot
from fp8gate.kernels.blackbox import UNSPLIT_SIDE, Identified, error_against_k, identify
from fp8gate.kernels.bounds import measure
from fp8gate.kernels.quantise import Quantised

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
MODES = pytest.mark.parametrize(("fast", "promote_every"), [(True, None), (False, 128)], ids=["fast", "default"])


def cublas(a, b, *, fast, dtype=torch.bfloat16):
    one = torch.ones((), device=GPU)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=dtype, use_fast_accum=fast)


def operands(k, a_dtype=torch.float8_e4m3fn):
    random = torch.Generator(GPU).manual_seed(k)
    a, b = (16 * torch.randn(UNSPLIT_SIDE, k, generator=random, device=GPU) for _ in range(2))
    return a.to(a_dtype), b.to(torch.float8_e4m3fn)


def rows_of(matrix, rows):
    return matrix.view(torch.uint8)[rows].view(matrix.dtype)


@MODES
@pytest.mark.parametrize(
    ("k", "a_dtype"), [(4096, torch.float8_e4m3fn), (4096, torch.float8_e5m2), (32768, torch.float8_e4m3fn)]
)
def test_the_hopper_model_equals_cublas_bit_for_bit(k, a_dtype, fast, promote_every):
    a, b = operands(k, a_dtype)
    rows, columns = torch.randint(UNSPLIT_SIDE, (2, 2048), generator=torch.Generator().manual_seed(0)).to(GPU)
    got = cublas(a, b, fast=fast, dtype=torch.float32)[rows, columns]
    modelled = dot(rows_of(a, rows), rows_of(b, columns), torch.zeros_like(got), "hopper", promote_every)
    assert int((got != modelled).sum()) == 0


@MODES
def test_the_probe_tells_fast_accumulation_from_default(fast, promote_every):
    found = identify(lambda a, b: cublas(a, b, fast=fast), GPU, side=UNSPLIT_SIDE)
    assert found == Identified(13, promote_every)


def test_error_grows_with_k_in_fast_mode_only():
    fast = error_against_k(lambda a, b: cublas(a, b, fast=True), GPU, side=UNSPLIT_SIDE)
    default = error_against_k(lambda a, b: cublas(a, b, fast=False), GPU, side=UNSPLIT_SIDE)
    print(f"error against K: fast {fast}, default {default}")
    assert fast[32768] > 1.5 * fast[128]
    assert max(default.values()) < 1.1


@MODES
def test_cublas_is_within_its_bound_and_one_percent_off_is_not(fast, promote_every):
    a, b = operands(16384)
    output, one = cublas(a, b, fast=fast)[:256, :256], torch.ones(1, 1, device=GPU)
    left, right, declared = Quantised(a[:256], one), Quantised(b[:256], one), Accumulation("hopper", promote_every)
    agreement = measure(output, left, right, declared)
    assert agreement.ok, agreement.describe()
    assert not measure(output.float() * 1.01, left, right, declared).ok
    assert not measure(output.float() * 0.99, left, right, declared).ok


def test_fast_mode_passes_on_positive_data_only_when_declared():
    a, b = ((each.view(torch.uint8) & 0x7F).view(each.dtype) for each in operands(4096))
    output, one = cublas(a, b, fast=True)[:32, :32], torch.ones(1, 1, device=GPU)
    left, right = Quantised(a[:32], one), Quantised(b[:32], one)
    agreement = measure(output, left, right, Accumulation("hopper"))
    assert agreement.ok, agreement.describe()
    assert not measure(output, left, right, Accumulation("hopper", 128)).ok
