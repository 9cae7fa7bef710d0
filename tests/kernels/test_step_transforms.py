"""Derivatives that the kernels between the GEMMs cannot give. Torch stands in for them, on what a kernel can read."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from fp8gate.kernels import sliced
from fp8gate.kernels.hopper import compiler, driver, mlp, rotary
from fp8gate.kernels.swiglu import swiglu_mlp
from fp8gate.stages.training.models import llama


def by_address(x):
    assert x.data_ptr()
    return x.detach()


def swiglu_kernel(name, source, threads, inputs, output, sizes):
    return output.copy_(
        sliced.values_of(by_address(inputs[0]), source, inputs[1] if inputs[1] is None else by_address(inputs[1]))
    )


def rotary_kernel(q, k, v, rotation, direction):
    turned = [llama._rotate(by_address(each), rotation * torch.tensor([1, direction])) for each in (q, k)]
    return torch.stack([*turned, by_address(v)], 2)


def as_on_hopper(monkeypatch, run, rotate):
    monkeypatch.setattr(driver, "is_hopper", lambda device: True)
    monkeypatch.setattr(compiler, "is_installed", lambda: True)
    monkeypatch.setattr(mlp, "_run", run)
    monkeypatch.setattr(rotary, "rotate", rotate)


def swiglu(x):
    return swiglu_mlp(x, nn.Identity(), nn.Identity())


def rotation(x):
    return torch.stack(llama._rotated(x, llama._rotation(x.shape[1], x.shape[-1], x.device)))


def gradient(step, x):
    return torch.autograd.grad(step(x).square().sum(), x)[0]


def second_derivative(step, x):
    (first,) = torch.autograd.grad(step(x).square().sum() + x.square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def functional_gradient(step, x):
    return torch.func.grad(lambda x: step(x).square().sum())(x)


def mapped(step, x):
    return torch.vmap(step)(torch.stack([x, 2 * x]))


def tangent(step, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(step(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def batched_gradients(step, x):
    y = step(x)
    return torch.autograd.grad(y, x, torch.stack([y, -y]).detach(), is_grads_batched=True)[0]


@pytest.mark.parametrize("step", [swiglu, rotation])
@pytest.mark.parametrize("use", [gradient, second_derivative, functional_gradient, mapped, tangent, batched_gradients])
def test_hopper_gives_what_any_other_device_does(step, use, monkeypatch):
    x = torch.randn(2, 5, 3, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    exact = use(step, x.float())
    as_on_hopper(monkeypatch, swiglu_kernel, rotary_kernel)
    assert mlp.takes(x)
    assert (use(step, x) - exact).norm() < 2**-6 * exact.norm()


def test_an_ordinary_pass_runs_the_kernels_both_ways(monkeypatch):
    kernels = mock.Mock(wraps=swiglu_kernel), mock.Mock(wraps=rotary_kernel)
    as_on_hopper(monkeypatch, *kernels)
    for step in (swiglu, rotation):
        gradient(step, torch.ones(2, 5, 3, 2, 16, dtype=torch.bfloat16, requires_grad=True))
    assert [kernel.call_count for kernel in kernels] == [2, 2]
