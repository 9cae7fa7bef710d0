"""The built-in model's kernels between its GEMMs, against float64."""

import pytest
import torch
from torch import nn

from fp8gate.kernels.hopper import mlp, rotary
from fp8gate.kernels.swiglu import swiglu_mlp
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.training.arm import train_arm
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.models.llama import _rotation
from fp8gate.validation.findings import Status

pytestmark = pytest.mark.gpu


def assert_rounded_once(got, exact):
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.double(), exact, rtol=2**-8, atol=1e-5)


def turned(qkv):
    length, width = qkv.shape[1], qkv.shape[-1]
    angles = torch.outer(torch.arange(length), 10_000 ** (-torch.arange(0, width, 2).double() / width)).cuda()
    pairs = torch.view_as_complex(qkv[:, :, :2].unflatten(-1, (-1, 2)))
    both = torch.view_as_real(pairs * torch.exp(1j * angles)[:, None, None]).flatten(-2)
    return (*both.unbind(2), qkv[:, :, 2])


@pytest.mark.parametrize("shape", [(1, 1, 1, 16), (3, 7, 5, 48), (2, 33, 12, 64), (2, 16, 12, 128)])
@pytest.mark.parametrize("layout", ["dense", "heads first", "one part unused"])
def test_the_rotation_and_its_gradient_are_rounded_once(shape, layout):
    (batch, length, heads, width), random = shape, torch.Generator("cuda").manual_seed(0)
    qkv = torch.randn(batch, length, 3, heads, width, generator=random, device="cuda").bfloat16().requires_grad_()
    dys = list(torch.randn(3, *shape, generator=random, device="cuda").bfloat16())
    if layout == "heads first":
        dys = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in dys]
    used = 2 if layout == "one part unused" else 3
    assert mlp.takes(qkv)
    wide = qkv.detach().double().requires_grad_()
    got, exact = rotary.rotated(qkv, _rotation(length, width, qkv.device)), turned(wide)
    for ours, right in zip(got, exact, strict=True):
        assert_rounded_once(ours, right)
    assert_rounded_once(
        torch.autograd.grad(got[:used], qkv, dys[:used])[0],
        torch.autograd.grad(exact[:used], wide, [each.double() for each in dys[:used]])[0],
    )


def test_a_rotation_of_another_length_is_refused():
    qkv = torch.ones(1, 8, 3, 2, 16, device="cuda", dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="does not fit"):
        rotary.rotated(qkv, _rotation(7, 16, qkv.device))


@pytest.mark.parametrize("shape", [(5, 16), (3, 37, 400), (2, 0, 32)])
def test_swiglu_between_any_layers_is_rounded_once(shape):
    random = torch.Generator("cuda").manual_seed(0)
    both = (3 * torch.randn(shape, generator=random, device="cuda")).bfloat16().requires_grad_()
    wide = both.detach().double().requires_grad_()
    got, exact = (swiglu_mlp(each, nn.Identity(), nn.Identity()) for each in (both, wide))
    dy = torch.randn(got.shape, generator=random, device="cuda").bfloat16()
    assert_rounded_once(got, exact)
    assert_rounded_once(torch.autograd.grad(got, both, dy)[0], torch.autograd.grad(exact, wide, dy.double())[0])


class Detached(nn.Module):
    def forward(self, x):
        return x.detach()


def test_the_probes_follow_a_weight_through_these_kernels():
    config = load_config(["train.steps=6", "backend=native", "recipes=[tensorwise]"])
    with LocalEngine(config).trainer(config, seed=0, backend=None) as trainer:
        block = trainer.model.blocks[-1]
        for name in ("attention_norm", "mlp_norm"):
            block.set_submodule(name, nn.Sequential(block.get_submodule(name), Detached()))
        _, findings = train_arm(trainer, lambda step, metrics: None)
    (cut,) = (each for each in findings if each.check == "cut_off")
    assert cut.status is Status.FAIL
    assert set(cut.details["parameters"]) == {"blocks.1.attention_norm.0.weight", "blocks.1.mlp_norm.0.weight"}
