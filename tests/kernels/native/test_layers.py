"""The native layer and its one-launch experts, eager and compiled, against emulation."""

from functools import partial

import pytest
import torch
from torch import nn

from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.grouped import Experts, offsets_of
from fp8gate.kernels.recipes import RECIPES

from .conftest import NAMES, compiled, error, native, step


@pytest.mark.parametrize("name", NAMES)
def test_eager_and_compiled_layers_agree_with_each_other_and_with_emulation(name, device):
    if (name, device) == ("rowwise", "cpu") and torch.__version__ < "2.13":
        pytest.skip("this torch has no rowwise product on a CPU")
    torch.manual_seed(0)
    master, backend = nn.Linear(256, 384, bias=False, device=device), native(name, device)
    layers = [
        backend.linear(master),
        backend.linear(master),
        open_backend("emulated", RECIPES[name], device).linear(master),
    ]
    functions = [layers[0], compiled(layers[1], device), layers[2]]
    for size in (1.0, 0.25, 3.0):
        x, dy = (size * torch.randn(2, 64, width, device=device, dtype=torch.bfloat16) for width in (256, 384))
        eager, traced, emulated = (step(each, [master.weight], x, dy) for each in functions)
        torch.testing.assert_close(traced, eager, rtol=0, atol=0)
        # Only the order and the width of the sums differ. Any other cast gives ten times this.
        assert max(map(error, eager, emulated)) < 0.003
        for layer in layers[:2]:
            torch.testing.assert_close(layer.state_dict(), layers[2].state_dict(), rtol=0, atol=0)


def test_compiled_delayed_scales_advance_once_per_backward_pass_when_passes_overlap(device):
    torch.manual_seed(0)
    master, backend = nn.Linear(128, 128, bias=False, device=device), native("delayed", device)
    inputs = [size * torch.randn(128, 128, device=device, dtype=torch.bfloat16) for size in (1, 7)]
    results = []
    for wrap in (lambda layer: layer, lambda layer: compiled(layer, device)):
        layer = backend.linear(master)
        function = wrap(layer)
        outputs = [function(x) for x in inputs]
        gradients = [torch.autograd.grad(y, master.weight, x) for x, y in zip(inputs, outputs, strict=True)]
        results.append((gradients, layer.state_dict()))
        assert layer.delayed.history.count_nonzero() == 6
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_experts_in_one_launch_agree_with_an_emulated_layer_for_each(name, device):
    torch.manual_seed(0)
    masters = Experts.of(4, 144, 272, torch.device(device))
    ours, emulated = (
        native(name, device).experts(masters),
        open_backend("emulated", RECIPES[name], device).experts(masters),
    )
    for size, sizes in ((1.0, [130, 0, 3, 60]), (0.25, [0, 7, 256, 1]), (3.0, [9, 9, 0, 140])):
        x, dy = (size * torch.randn(sum(sizes), width, device=device, dtype=torch.bfloat16) for width in (144, 272))
        offsets = offsets_of(sizes, torch.device(device))
        got, expected = (step(partial(each, offsets=offsets), masters.parameters(), x, dy) for each in (ours, emulated))
        assert error(*(torch.cat([part.flatten() for part in each[2:]]) for each in (got, expected))) < 0.003
        assert max(map(error, got[:2], expected[:2])) < 0.003
        torch.testing.assert_close(ours.state_dict(), emulated.state_dict(), rtol=0, atol=0)
    # Frozen layers advance their scales in the forward pass.
    masters.requires_grad_(False)
    assert error(ours(x, offsets), emulated(x, offsets)) < 0.003
    torch.testing.assert_close(ours.state_dict(), emulated.state_dict(), rtol=0, atol=0)


def test_more_experts_than_one_argument_holds(device):
    torch.manual_seed(0)
    count = 300 if device == "cuda" else 70
    masters, offsets = Experts.of(count, 16, 16, torch.device(device)), offsets_of([2] * count, torch.device(device))
    ours = native("delayed", device).experts(masters)
    x, dy = torch.randn(2, 2 * count, 16, device=device, dtype=torch.bfloat16)
    y = step(partial(ours, offsets=offsets), masters.parameters(), x, dy)[0]
    assert error(y, masters(x.float(), offsets).detach()) < 0.06
    for layer, rows, gradients in zip(ours, x.split(2), dy.split(2), strict=True):
        assert layer.delayed.history[:, -1].tolist() == [
            each.abs().max().item() for each in (rows, layer.weight, gradients)
        ]
