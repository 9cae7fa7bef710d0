"""The native layer, eager and compiled. Without a GPU, Python stands in for the CUDA kernels behind their launchers."""

import contextlib
import ctypes
import pkgutil
import struct
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

from fp8gate.kernels import fused_quantise, sliced
from fp8gate.kernels.backends import Unsupported, open_backend
from fp8gate.kernels.backends import native as native_module
from fp8gate.kernels.delayed import DelayedScales
from fp8gate.kernels.expert_mlp import expert_mlp
from fp8gate.kernels.grouped import Experts, offsets_of
from fp8gate.kernels.hopper import casts, mlp
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import RECIPES, Recipe, recipe_named
from fp8gate.kernels.routing import routes_of
from fp8gate.kernels.swiglu import swiglu_mlp
from fp8gate.stages.conformance.alone import fused_check

NAMES = ("delayed", "tensorwise", "rowwise", "blockwise")
BLOCKS = {scaling: block for block, scaling in fused_quantise.SCALINGS.items()} | {casts.GIVEN: (0, 0)}


def at(address, shape, dtype=torch.float32, strides=None):
    strides = strides or torch.empty(shape, device="meta").stride()
    count = 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def python_cast(dtype, rule, grid, argument):
    source, extra, given, amaxes, *outputs, pitch, rows, columns, _, floor = casts.CAST.unpack(argument)
    x = at(source, (rows, columns * (1 + (rule.source == casts.SWIGLU))), dtype, (pitch // dtype.itemsize, 1))
    if rule.source != casts.ITSELF:
        gate, up = x.float().chunk(2, dim=1)
        x = silu(gate) * up
        if rule.source == casts.SWIGLU_GRADIENT:
            dy = at(extra, gate.shape, dtype).float()
            x = torch.cat([torch.ops.aten.silu_backward(dy * up, gate), dy * silu(gate)], dim=1)
        x = x.to(dtype)
    block, scale = BLOCKS[rule.scaling], at(given, (1, 1)) if rule.scaling == casts.GIVEN else None
    if scale is not None:
        at(amaxes, ()).copy_(x.abs().max())
    elif rule.scaling == casts.TENSOR and extra:
        assert at(amaxes, ()).to(dtype) == x.abs().max()
    fields = {"scale_rule": "pow2" if rule.pow2 else "exact", "amax_floor": floor}
    recipe = Recipe(name="", forward_format=rule.format, block_rows=block[0], block_k=block[1], **fields)
    for side, matrix in enumerate((x, x.T)[: 1 + rule.turned]):
        cast = quantise(matrix, recipe, "input", scale)
        at(outputs[side], matrix.shape, torch.uint8).copy_(cast.data.view(torch.uint8))
        at(outputs[2 + side], cast.descale.T.shape).copy_(cast.descale.T)


def python_push(dtype, rule, grid, argument):
    amaxes, length, *limits, table = casts.PUSH.unpack(argument)
    assert limits == [0, 448, 57344]
    for (history, scale), own in zip(struct.iter_unpack("<2Q", table), at(amaxes, (grid[1], 3)), strict=False):
        state = SimpleNamespace(history=at(history, (3, length)), scale=at(scale, (3,)), recipe=RECIPES["delayed"])
        DelayedScales.push(state, own)


def python_step(name, source, threads, inputs, output, sizes):
    x, extra, positions = inputs
    if isinstance(output, FakeTensor):
        return output
    if name == "swiglu":
        return output.copy_(sliced.values_of(x, source, extra))
    rows = x[positions].float()
    if name == "dot_routes":
        return output.copy_((rows * extra[:, None]).sum(2))
    return output.copy_((rows if extra is None else rows * extra[..., None]).sum(1))


def pretend(patch, hip=None, architecture=""):
    card = SimpleNamespace(name="the card", major=9, minor=0, gcnArchName=architecture)
    patch.setattr(torch.version, "hip", hip)
    patch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "cpu":
        bodies = {"quantise_tile": python_cast, "push_amaxes": python_push, "measure_tile": lambda *_: None}

        def kernel(name, dtype, rule, _):
            return SimpleNamespace(launch=lambda grid, argument, _: bodies[name](dtype, rule, grid, argument))

        monkeypatch.setattr(casts, "_kernel", kernel)
        monkeypatch.setattr(mlp, "_run", python_step)
        monkeypatch.setattr(native_module, "is_hopper", lambda device: True)
        monkeypatch.setattr(casts, "prepared", casts.Launch)
        monkeypatch.setattr(fused_quantise, "_prepared", {})
        monkeypatch.setattr(casts, "driver", SimpleNamespace(context=contextlib.nullcontext))
        monkeypatch.setattr(fused_quantise, "_on_hopper", lambda x: True)
    return request.param


def native(name, device):
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            pretend(patch)
        backend = open_backend("native", RECIPES[name], "cuda")
    backend.device = torch.device(device)
    return backend


def compiled(function, device):
    """Inductor takes half a minute for each of these on a CPU."""
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")


def step(function, weights, x, dy):
    x = x.clone().requires_grad_()
    y = function(x)
    return y.detach(), *torch.autograd.grad(y, (x, *weights), dy)


def error(got, expected):
    return float((got.float() - expected.float()).norm() / expected.float().norm())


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


@pytest.fixture
def few_cases(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(fused_check, "MLPS", fused_check.MLPS[:1])
        monkeypatch.setattr(fused_check, "MIXTURES", (fused_check.Case(20, 128, 128, 3, 2),))


@pytest.mark.parametrize("name", NAMES)
def test_conformance_passes_each_fused_path(name, device, few_cases):
    found = [
        each for experts in (False, True) for each in fused_check.check_fused(native(name, device), experts=experts)
    ]
    checks = ["fused-mlp"] * (name in ("blockwise", "delayed")) + ["fused-experts"]
    assert [(each.check, each.status) for each in found] == [(check, "pass") for check in checks], found


def one_wrong_code(healthy):
    def cast(*arguments):
        cast, turned = healthy(*arguments)
        turned.data.view(torch.uint8)[3, 5] ^= 0x80
        return cast, turned

    return cast


def with_stale_history(healthy):
    return lambda states, amaxes: healthy(states[:1], amaxes[:3])


def with_unweighted_gradient(healthy):
    return lambda x, source=casts.ITSELF, extra=None, order=None: healthy(
        x, source, torch.ones_like(extra) if source == casts.WEIGHTED else extra, order
    )


def slightly_large(healthy):
    return lambda *arguments: healthy(*arguments) * 1.01


def with_large_results(healthy):
    return lambda *layers: slightly_large(healthy(*layers))


@pytest.mark.parametrize(
    ("name", "where", "fault", "message"),
    [
        ("blockwise", "swiglu.quantise_swiglu", one_wrong_code, "weight differs"),
        ("delayed", "swiglu.push_each", with_stale_history, "delayed.scale differs"),
        ("blockwise", "expert_mlp.Rows", with_unweighted_gradient, "gradient of input differs"),
        ("blockwise", "expert_mlp.SwigluExperts", with_large_results, "output of SwigluExperts differs"),
        ("blockwise", "hopper.mlp.sum_routes", slightly_large, "gradient of the dispatch is beyond"),
        ("blockwise", "hopper.mlp.dot_routes", slightly_large, "gradient of the weighted sum is beyond"),
    ],
)
def test_conformance_fails_a_wrong_fused_path(name, where, fault, message, device, few_cases, monkeypatch):
    monkeypatch.setattr(f"fp8gate.kernels.{where}", fault(pkgutil.resolve_name(f"fp8gate.kernels.{where}")))
    (finding,) = fused_check.check_fused(native(name, device), experts=not where.startswith("swiglu"))
    assert finding.status == "fail"
    assert message in finding.message


@pytest.mark.parametrize(
    ("architecture", "asked", "flavour", "dtype"),
    [
        ("gfx942:sramecc+:xnack-", "ocp", "fnuz", torch.float8_e4m3fnuz),
        ("gfx942:sramecc+:xnack-", "fnuz", "fnuz", torch.float8_e4m3fnuz),
        ("gfx950:sramecc+:xnack-", "ocp", "ocp", torch.float8_e4m3fn),
    ],
)
def test_on_rocm_the_architecture_picks_the_flavour(monkeypatch, architecture, asked, flavour, dtype):
    pretend(monkeypatch, "7.0", architecture)
    backend = open_backend("native", recipe_named("tensorwise", flavour=asked), "cuda")
    assert backend.recipe.flavour == flavour
    assert ("fnuz" in backend.label) == (flavour == "fnuz")
    assert backend.quantise(torch.ones(16, 16), "input").data.dtype == dtype


@pytest.mark.parametrize(
    ("hip", "architecture", "recipe", "reason"),
    [
        ("7.0", "gfx950", recipe_named("tensorwise", flavour="fnuz"), "has no fnuz formats"),
        ("7.0", "gfx90a", RECIPES["tensorwise"], "needs FP8 tensor cores"),
        ("7.0", "gfx942", RECIPES["blockwise"], "Hopper only"),
        (None, "", recipe_named("tensorwise", flavour="fnuz"), "has no fnuz formats"),
    ],
)
def test_what_a_card_lacks_is_refused(monkeypatch, hip, architecture, recipe, reason):
    pretend(monkeypatch, hip, architecture)
    with pytest.raises(Unsupported, match=reason):
        open_backend("native", recipe, "cuda")
