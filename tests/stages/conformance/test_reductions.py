import pytest
import torch
from torch.nn.functional import rms_norm

from fp8gate.stages.conformance.alone.reduction_check import check_reductions


def softmax_with(total):
    def softmax(x):
        exponentials = (x.float() - x.float().amax(-1, keepdim=True)).exp()
        return (exponentials / total(exponentials)).to(x.dtype)

    return softmax


def norm_with(total):
    """Llama's: rounded to the input's dtype before the weights and again after."""

    def norm(x):
        weights = torch.linspace(-2, 2, x.shape[-1]).to(x.dtype)
        return weights * (x.float() * (total(x.float().square()) / x.shape[-1] + 1e-5).rsqrt()).to(x.dtype)

    return norm


def one_by_one(dtype):
    return lambda x: sum(x.to(dtype).unbind(-1)).float()[:, None]


def statuses(softmax, norm, **options):
    return {each.check: each.status for each in check_reductions(softmax, norm, "cpu", **options)}


SHAPES = pytest.mark.parametrize("width", [64, 128, 4096])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@SHAPES
@DTYPES
@pytest.mark.parametrize("seed", range(2))
def test_fp32_sums_pass(width, dtype, seed):
    options, passed = {"width": width, "dtype": dtype, "seed": seed}, {"softmax": "pass", "norm": "pass"}
    assert statuses(lambda x: x.softmax(-1), lambda x: rms_norm(x, (width,)), **options) == passed
    assert statuses(softmax_with(one_by_one(torch.float32)), norm_with(one_by_one(torch.float32)), **options) == passed


@SHAPES
@DTYPES
@pytest.mark.parametrize(
    "total",
    [one_by_one(torch.bfloat16), lambda x: x.bfloat16().sum(-1, keepdim=True).float()],
    ids=["summed in BF16", "rounded to BF16 once"],
)
def test_bf16_sums_fail(width, dtype, total):
    failed = {"softmax": "fail", "norm": "fail"}
    assert statuses(softmax_with(total), norm_with(total), width=width, dtype=dtype) == failed


@pytest.mark.parametrize("broken", [torch.zeros_like, lambda x: x * torch.nan, lambda x: x])
def test_what_is_no_softmax_or_norm_fails(broken):
    assert statuses(broken, broken) == {"softmax": "fail", "norm": "fail"}
