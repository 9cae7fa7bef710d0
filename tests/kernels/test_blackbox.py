import pytest
import torch

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.blackbox import Identified, error_against_k, identify
from fp8gate.kernels.bounds import modelled_mm
from fp8gate.kernels.quantise import Quantised

CPU = torch.device("cpu")


def tensor_cores(accumulation):
    def multiply(a, b):
        # The model is slow, so the rows of zeros that fill a probe are skipped.
        m, n = (int(each.view(torch.uint8).any(1).sum()) for each in (a, b))
        one, result = torch.ones(1, 1), torch.zeros(len(a), len(b))
        result[:m, :n] = modelled_mm(Quantised(a[:m], one), Quantised(b[:n], one), accumulation)
        return result.bfloat16()

    return multiply


@pytest.mark.parametrize(
    ("accumulation", "expected"),
    [
        (Accumulation("hopper"), Identified(13, None)),
        (Accumulation("hopper", 128), Identified(13, 128)),
        (Accumulation("ada", 1056), Identified(13, 1056)),
        (Accumulation("blackwell"), Identified(23, None)),
    ],
    ids=str,
)
def test_each_model_is_identified(accumulation, expected):
    assert identify(tensor_cores(accumulation), CPU) == expected


@pytest.mark.parametrize("name", ["e4m3", "e5m2fnuz"])
def test_float64_keeps_all_that_the_probe_can_see(name):
    assert identify(lambda a, b: a.double() @ b.double().T, CPU, name=name) == Identified(26, None)


def test_a_wrong_product_is_not_taken_for_an_accumulator():
    assert identify(lambda a, b: 1.02 * (a.double() @ b.double().T), CPU) == Identified(0, None)


def test_error_grows_with_k_unless_the_sum_is_promoted():
    fast, default = (
        error_against_k(tensor_cores(Accumulation("hopper", every)), CPU, side=16, ks=(128, 32768))
        for every in (None, 128)
    )
    assert fast[32768] > 1.5 * fast[128]
    assert 1 <= default[32768] < 1.1
