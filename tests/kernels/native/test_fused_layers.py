"""The fused MLP and the fused layer of experts, against plain ones."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

from fp8gate.kernels.expert_mlp import expert_mlp
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.routing import routes_of
from fp8gate.kernels.swiglu import swiglu_mlp

from .conftest import compiled, error, native, step


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", ["blockwise", "delayed"])
def test_the_fused_mlp_is_the_plain_one(name, device, traced):
    torch.manual_seed(0)
    backend = native(name, device)
    masters = [nn.Linear(*sides, bias=False, device=device) for sides in ((128, 512), (256, 128))]
    ours, theirs = (nn.ModuleList(map(backend.linear, masters)) for _ in range(2))

    def plain(x):
        gate, up = theirs[0](x).float().chunk(2, dim=-1)
        return theirs[1]((silu(gate) * up).bfloat16())

    def fused(x):
        return swiglu_mlp(x, ours[0], ours[1])

    function, weights = compiled(fused, device) if traced else fused, list(ours.parameters())
    for size in (1, 0.5):
        x, dy = size * torch.randn(2, 2, 64, 128, device=device, dtype=torch.bfloat16)
        assert max(map(error, step(function, weights, x, dy), step(plain, weights, x, dy))) < 0.002
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0.01, atol=0)
    assert "FusedMlp" in repr(fused(x).grad_fn.next_functions)
    calls = []
    with ours[1].register_forward_hook(lambda *_: calls.append(1)):
        watched = fused(x)
    assert torch.equal(watched, fused(x))
    assert calls == [1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fused_mlp_that_is_called_twice_is_recomputed_with_its_first_scales(reentrant, device):
    torch.manual_seed(0)
    masters = nn.ModuleList(nn.Linear(*sides, bias=False, device=device) for sides in ((128, 512), (256, 128)))
    x = torch.randn(64, 128, device=device, dtype=torch.bfloat16, requires_grad=True)

    def gradients(call):
        gate_up, down = map(native("delayed", device).linear, masters)
        block = partial(swiglu_mlp, gate_up=gate_up, down=down)
        masters.zero_grad()
        (call(block, x) + call(block, 3 * x)).float().square().sum().backward()
        return [each.grad for each in masters.parameters()]

    plain = gradients(lambda block, x: block(x))
    assert all(map(torch.equal, gradients(partial(checkpoint, use_reentrant=reentrant)), plain))


def mixture(name, device, tokens=50):
    torch.manual_seed(0)
    masters = [Experts.of(3, *sides, torch.device(device)) for sides in ((64, 256), (128, 64))]
    routes = routes_of(torch.rand(tokens, 3, device=device).topk(2).indices, 3)
    x, dy = torch.randn(2, tokens, 64, device=device)
    layers = nn.ModuleList(map(native(name, device).experts, masters))
    return masters, layers, routes, torch.rand(tokens, 2, device=device, requires_grad=True), x.bfloat16(), dy


@pytest.mark.parametrize("name", ["blockwise", "delayed"])
def test_the_fused_experts_are_near_plain_ones_and_compile_whole(name, device):
    masters, layers, routes, gates, x, dy = mixture(name, device)
    leaves, twins = [gates, *layers.parameters()], mixture(name, device)[1]

    def fused(layers, x):
        return expert_mlp(x, routes, gates, layers[0], layers[1])

    assert "FusedExperts" in repr(fused(layers, x).grad_fn)
    traced = partial(compiled(fused, device), twins)
    for _ in range(2):
        got = step(partial(fused, layers), leaves, x, dy)
        torch.testing.assert_close(step(traced, [gates, *twins.parameters()], x, dy), got, rtol=0, atol=0)
    assert max(map(error, got, step(partial(fused, masters), leaves, x.float(), dy))) < 0.12


def test_the_fused_experts_with_frozen_parts_no_tokens_and_bad_sizes(device):
    _, layers, routes, gates, x, dy = mixture("blockwise", device)
    y, dx, dgates = step(lambda x: expert_mlp(x, routes, gates, *layers), [gates], x, dy)
    layers[1].requires_grad_(False)
    assert torch.equal(torch.autograd.grad(expert_mlp(x, routes, gates, *layers), gates, dy)[0], dgates)
    layers.requires_grad_(False)
    assert torch.equal(step(lambda x: expert_mlp(x, routes, gates.detach(), *layers), [], x, dy)[1], dx)
    with torch.no_grad():
        assert torch.equal(expert_mlp(x, routes, gates, *layers), y)
    with pytest.raises(ValueError, match="of shapes"):
        expert_mlp(x[1:], routes, gates[1:], *layers)
    with pytest.raises(ValueError, match="int64"):
        expert_mlp(x, replace(routes, order=routes.order.int()), gates, *layers)
    _, layers, routes, gates, x, dy = mixture("blockwise", device, tokens=0)
    y, _, *dweights = step(lambda x: expert_mlp(x, routes, gates, *layers), layers.parameters(), x, dy)
    assert y.shape == (0, 64)
    assert not any(each.any() for each in dweights)


@pytest.mark.gpu
def test_a_graph_of_the_fused_experts_replays_on_new_choices():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        _, layers, _, gates, x, dy = mixture("blockwise", "cuda")
        chosen = torch.randint(3, gates.shape, device="cuda")

        def run():
            return step(lambda x: expert_mlp(x, routes_of(chosen, 3), gates, *layers), layers.parameters(), x, dy)

        run()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            got = run()
        chosen.random_(2)
        graph.replay()
        assert all(map(torch.equal, got, run()))
