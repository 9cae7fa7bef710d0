"""Faults that only compiled code has, on torchao's layers: emulated on a CPU, and through Inductor on a GPU."""

import pytest
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, float8_ops
from torchao.float8.float8_training_tensor import Float8TrainingTensor, GemmInputRole

from fp8gate.validation.findings import Status

ON_CPU = pytest.param("cpu", {"backend": "aot_eager"}, id="cpu")
ON_GPU = pytest.param("cuda", {}, marks=pytest.mark.gpu, id="gpu")
WIDTH = 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.up(self.norm(x))))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    with torch.compiler.config.patch(force_disable_caches=True):
        torch.compiler.reset()
        yield


def compiled(device, options, recipe="tensorwise"):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block()).to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    config = Float8LinearConfig(**vars(Float8LinearConfig.from_recipe_name(recipe)) | {"emulate": device == "cpu"})
    return torch.compile(convert_to_float8_training(model, config=config), **options)


def spoil_when_traced(monkeypatch, roles, spoil):
    """In the GEMM of these roles whose result is as wide as a block's output."""
    healthy = float8_ops.FLOAT8_OPS_TABLE[torch.ops.aten.mm.default]

    def multiply(operator, args, kwargs=None):
        a, b = args
        is_traced = type(a._data) is not torch.Tensor
        if is_traced and (a._gemm_input_role, b._gemm_input_role) == roles and WIDTH in a.shape:
            return spoil(lambda a: healthy(operator, (a, b), kwargs), a)
        return healthy(operator, args, kwargs)

    monkeypatch.setitem(float8_ops.FLOAT8_OPS_TABLE, torch.ops.aten.mm.default, multiply)


def loses_some_codes(multiply, a):
    lost = torch.arange(a._data.numel(), device=a.device).view(a.shape) % 11 == 3
    data = torch.where(lost, 0.0, a._data.float()).to(a._data.dtype)
    return multiply(Float8TrainingTensor(data, a._scale, a._orig_dtype, a._linear_mm_config, a._gemm_input_role))


@pytest.mark.parametrize(
    ("device", "options", "recipe"),
    [
        pytest.param("cuda", {}, "tensorwise", marks=pytest.mark.gpu),
        pytest.param("cuda", {}, "rowwise", marks=pytest.mark.gpu),
        pytest.param("cuda", {"mode": "reduce-overhead"}, "tensorwise", marks=pytest.mark.gpu),
        pytest.param("cpu", {}, "rowwise", marks=pytest.mark.slow),
    ],
)
def test_what_inductor_makes_passes_and_keeps_every_bit(loop, device, options, recipe):
    alone = loop.train(compiled(device, options, recipe), 12, shape=(512, WIDTH))
    model = compiled(device, options, recipe)
    attachment = loop.ordered(model, recipe, 12)
    assert torch.equal(loop.train(model, 12, shape=(512, WIDTH)), alone)
    found = loop.found(attachment)
    assert [each.message for each in found.values() if each.status is not Status.PASS and each.check != "update"] == []
    assert found["audit"].value == pytest.approx(1.0)
    assert "compiled" in found


@pytest.mark.parametrize(("device", "options"), [ON_CPU, ON_GPU])
def test_a_spoilt_transposed_copy_is_located(loop, monkeypatch, device, options):
    spoil_when_traced(monkeypatch, (GemmInputRole.GRAD_OUTPUT, GemmInputRole.INPUT), loses_some_codes)
    model = compiled(device, options)
    attachment = loop.ordered(model, "tensorwise", 1)
    loop.train(model, 1, shape=(512, WIDTH))
    found = loop.found(attachment)
    assert found["layers"].status is Status.PASS
    assert found["compiled"].message.startswith("1.down wgrad, first seen at step 1: in compiled code, ")
    assert "of its transposed gradient differ from dgrad's" in found["compiled"].message


@pytest.mark.parametrize(("device", "options"), [ON_CPU, ON_GPU])
def test_a_factor_that_is_applied_after_a_gemm_shows_in_the_gradients(loop, monkeypatch, device, options):
    roles = (GemmInputRole.GRAD_OUTPUT, GemmInputRole.WEIGHT)
    spoil_when_traced(monkeypatch, roles, lambda multiply, a: multiply(a) * 0.8)
    model = compiled(device, options)
    attachment = loop.ordered(model, "tensorwise", 1)
    loop.train(model, 1, shape=(512, WIDTH))
    assert "differs from the eager run's in compiled code" in loop.found(attachment)["compiled"].message
