"""`grouped_linear` against one reference-quantised float64 layer for each expert, on the CPU and on Hopper."""

import functools
import itertools
import math
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fp8gate.kernels import bounds, grouped_gemm, sliced
from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.grouped import Experts, offsets_of
from fp8gate.kernels.grouped_gemm import grouped_linear, refusal
from fp8gate.kernels.hopper import grouped as hopper
from fp8gate.kernels.hopper import plan
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import RECIPES, recipe_named

BLOCKWISE = recipe_named("blockwise")
UNEVEN = [0, 1, 129, 0, 0, 3, 128, 300, 64, 0]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def problem(sizes, n=136, k=264, device="cpu", spare=0, dtypes=(torch.bfloat16, torch.float32)):
    """Rows and experts differ in size by orders of magnitude, so that a misplaced descale shows."""

    def draw(*shape, dtype):
        sizes = 2 ** torch.randint(-4, 5, (shape[0],) + (1,) * (len(shape) - 1), device=device).float()
        return (torch.randn(shape, device=device) * sizes).to(dtype)

    tokens = sum(sizes) + spare
    x, weight = draw(tokens, k, dtype=dtypes[0]), draw(len(sizes), n, k, dtype=dtypes[1])
    offsets = torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32, device=device)
    return x.requires_grad_(), weight.requires_grad_(), offsets, draw(tokens, n, dtype=dtypes[0])


def step(x, weight, offsets, dy, recipe=BLOCKWISE, layer=grouped_linear):
    y = layer(x, weight, offsets, recipe)
    return y.detach(), *torch.autograd.grad(y, (x, weight), dy)


def assert_conforms(x, weight, offsets, dy, recipe=BLOCKWISE):
    y, dx, dweight = step(x, weight, offsets, dy, recipe)
    assert (y.dtype, dx.dtype, dweight.dtype) == (x.dtype, x.dtype, weight.dtype)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if start == end:
            assert not dweight[expert].any()
            continue
        rows = slice(start, end)
        for name, got, left, right in (
            ("fprop", y[rows], (x[rows], "input"), (weight[expert], "weight")),
            ("dgrad", dx[rows], (dy[rows], "gradient"), (weight[expert].T, "weight")),
            ("wgrad", dweight[expert], (dy[rows].T, "gradient"), (x[rows].T, "input")),
        ):
            a, b = (quantise(matrix, recipe, role) for matrix, role in (left, right))
            agreement = bounds.measure(got.bfloat16(), a, b, Accumulation("hopper", 128))
            assert agreement.ok, f"{name} of expert {expert}: {agreement.describe()}"
    assert not y[end:].any()
    assert not dx[end:].any()


@on_each_device
@pytest.mark.parametrize("sizes", [UNEVEN, [0, 0], [1], [256, 256]], ids=str)
@pytest.mark.parametrize("name", ["blockwise", "tensorwise", "rowwise"])
def test_each_expert_is_a_layer_of_its_own(name, sizes, device):
    assert_conforms(*problem(sizes, device=device), RECIPES[name])


@on_each_device
def test_other_formats_scales_and_dtypes(device):
    recipe = recipe_named("blockwise", gradient_format="e5m2", scale_rule="exact", amax_floor=0.5)
    assert_conforms(*problem([70, 0, 131], device=device, dtypes=(torch.float32, torch.float16)), recipe)


@on_each_device
@pytest.mark.parametrize("name", ["blockwise", "tensorwise", "rowwise"])
def test_rows_past_the_last_offset_are_ignored(name, device):
    x, weight, offsets, dy = problem([5, 130], device=device, spare=300)
    x.data[135:], dy[135:] = math.nan, math.inf
    assert_conforms(x, weight, offsets, dy, RECIPES[name])


@on_each_device
def test_a_nan_stays_with_its_expert(device):
    x, weight, offsets, dy = problem([3, 2, 0, 130], device=device)
    x.data[3, 0], dy[4, 0], weight.data[2] = math.nan, math.inf, math.nan
    y, dx, dweight = (
        each.flatten(1).isnan().any(1).nonzero().flatten().tolist() for each in step(x, weight, offsets, dy)
    )
    assert (y, dx, dweight) == ([3], [4], [1])


@on_each_device
def test_frozen_tensors_no_grad_and_any_strides(device):
    x, weight, offsets, dy = problem([3, 130], device=device)
    y, dx, dweight = step(x, weight, offsets, dy)
    assert torch.equal(torch.autograd.grad(grouped_linear(x, weight.detach(), offsets, BLOCKWISE), x, dy)[0], dx)
    only = torch.autograd.grad(grouped_linear(x.detach(), weight, offsets, BLOCKWISE), weight, dy.T.contiguous().T)
    assert torch.equal(only[0], dweight)
    with torch.no_grad():
        strided = x.T.contiguous().T, weight.mT.contiguous().mT, offsets.repeat_interleave(2)[::2]
        assert torch.equal(grouped_linear(*strided, BLOCKWISE), y)


@on_each_device
def test_it_compiles_whole_and_follows_new_offsets_and_sizes(device):
    compiled = torch.compile(grouped_linear, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for sizes in ([3, 130], [133, 0], [200, 100]):
        tensors = problem(sizes, device=device)
        assert all(map(torch.equal, step(*tensors, layer=compiled), step(*tensors)))


def test_a_group_never_reaches_the_next_ones_slices():
    draw = random.Random(0)
    for _ in range(2000):
        start, size = draw.randrange(1000), draw.choice([0, 1, 127, 128, 129, draw.randrange(1000)])
        assert sliced.first_slice(start, 5) + max(1, math.ceil(size / 128)) <= sliced.first_slice(start + size, 6)


def test_only_recipes_without_state_or_short_blocks_are_run():
    assert [name for name, recipe in RECIPES.items() if refusal(recipe) is None] == [
        "tensorwise",
        "rowwise",
        "blockwise",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": RECIPES["delayed"]}, "cannot run delayed"),
        ({"recipe": recipe_named("blockwise", flavour="fnuz")}, "OCP"),
        ({"offsets": [1, 4]}, "offsets must be a 1-D tensor"),
        ({"offsets": torch.tensor([1, 4])}, "offsets must be torch.int32"),
        ({"offsets": torch.tensor([4]).int()}, r"got shapes \(4, 16\), \(2, 8, 16\), \(1,\)"),
        ({"offsets": torch.tensor([3, 2]).int()}, "offsets must rise"),
        ({"offsets": torch.tensor([-1, 2]).int()}, "offsets must rise"),
        ({"offsets": torch.tensor([1, 5]).int()}, "at most the 4 rows"),
        ({"x": torch.ones(4, 16).double()}, "x must be"),
        ({"weight": torch.ones(2, 12, 16)}, "multiples of 8"),
        ({"weight": torch.ones(2, 8, 16, device="meta")}, "weight is on meta"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    good = {"x": torch.ones(4, 16), "weight": torch.ones(2, 8, 16), "offsets": torch.tensor([1, 4]).int()}
    with pytest.raises(ValueError, match=message):
        grouped_linear(**(good | {"recipe": BLOCKWISE} | changes))


def cast_onto(value, arguments, monkeypatch):
    """The reference's outputs as floats, with `value` wherever it writes nothing."""
    filled = [torch.full_like(each, value) for each in sliced.operands_like(*arguments)]
    with monkeypatch.context() as patch:
        patch.setattr(sliced, "operands_like", lambda *_: filled)
        return [each.float() for each in sliced.cast(*arguments)]


@pytest.mark.gpu
class TestOnHopper:
    MANY = tuple(random.Random(1).choices([0, 0, 1, 7, 63, 64, 65, 128, 200, 257, 1100], k=70))

    @pytest.mark.parametrize("blocks", ["blockwise", "rowwise", "tensorwise", "delayed"])
    def test_the_casts_give_the_references_bits(self, blocks, monkeypatch):
        x, weight, offsets, _ = problem(self.MANY, device="cuda", spare=140)
        x.data[5, 3], x.data[900, 263], weight.data[3, 135, 0] = math.inf, math.nan, -math.inf
        scales = 100 * torch.rand(len(offsets), device="cuda") if blocks == "delayed" else None
        rule = ("e4m3", "pow2", 0.0, True, blocks.replace("delayed", "tensorwise"), scales)
        for tensor, groups in ((x.detach(), offsets), (weight.detach(), None), (list(weight.detach()), None)):
            got = hopper.cast(tensor, groups, *rule)
            # What the reference leaves unwritten differs between its two runs.
            first, second = (cast_onto(value, (tensor, groups, *rule), monkeypatch) for value in (1, 2))
            for ours, one, other in zip(got, first, second, strict=True):
                written = (one == other) | one.isnan()
                assert written.float().mean() > 0.4
                torch.testing.assert_close(ours.float()[written], one[written], rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize(("n", "k"), [(8, 8), (1224, 648)])
    def test_more_tiles_than_the_gpu_holds_sum_exactly(self, n, k):
        """Small whole numbers make every sum exact."""
        x, weight, offsets, dy = problem(self.MANY, n, k, "cuda", spare=140)
        x, weight, dy = (
            grouped_gemm.cast(torch.randint_like(each, -3, 4), groups, BLOCKWISE, "input", turned=True)
            for each, groups in ((x, offsets), (weight, None), (dy, offsets))
        )
        for descale in (*x[1::2], *weight[1::2], *dy[1::2]):
            descale.random_(1, 4)
        expected = sliced.by_rows(*x[:2], *weight[:2], offsets)
        for tile in (plan.WIDE, hopper.WIDE_BESIDE):
            # The output is likely to be given this memory, so an element that is not written shows.
            torch.full_like(expected, math.nan)
            assert torch.equal(hopper.by_rows(*x[:2], *weight[:2], offsets, tile), expected)
        arguments = (*dy[2:], *x[2:], offsets, len(expected))
        expected = sliced.by_k(*arguments)
        torch.full_like(expected, math.nan)
        assert torch.equal(hopper.by_k(*arguments), expected)
        one_for_128_rows = (*dy[2:], x[2], x[3][:, ::128], *arguments[4:])
        assert torch.equal(hopper.by_k(*one_for_128_rows), sliced.by_k(*one_for_128_rows))

    def test_a_graph_replays_on_new_offsets_so_the_host_never_read_them(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            x, weight, offsets, dy = problem([300, 0, 100], device="cuda")
            step(x, weight, offsets, dy)
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                got = step(x, weight, offsets, dy)
            for ends in ([0, 1, 400], [129, 390, 390]):
                offsets.copy_(torch.tensor(ends))
                graph.replay()
                assert all(map(torch.equal, got, step(x, weight, offsets, dy)))


@on_each_device
@pytest.mark.parametrize(("reentrant", "frozen"), [(False, False), (True, False), (False, True)])
def test_delayed_experts_are_recomputed_with_the_scales_of_their_first_pass(device, reentrant, frozen):
    """Two calls precede the backward pass, so the second one's advances the scales before the first is recomputed."""
    recipe, masters = recipe_named("delayed"), Experts.of(2, 32, 32, torch.device(device)).requires_grad_(not frozen)
    offsets, x = offsets_of([16, 16], torch.device(device)), torch.randn(32, 32, device=device).bfloat16()

    def gradients(call):
        layers = [open_backend("emulated", recipe, device).linear(master) for master in masters]
        gain = torch.ones_like(x, requires_grad=True)

        def block(gain, x):
            return gain * grouped_gemm.through_layers(recipe, layers, x, offsets)

        y = call(block, gain, x)
        y = y + call(block, gain, 3 * x)
        with torch.inference_mode():
            block(gain, x)
        masters.zero_grad()
        y.float().square().sum().backward()
        return [gain.grad, *(each.weight.grad for each in layers if not frozen)], layers[0].delayed.history

    plain, history = gradients(lambda block, *inputs: block(*inputs))
    again, history_again = gradients(functools.partial(checkpoint, use_reentrant=reentrant))
    assert torch.equal(history_again, history)
    # Frozen layers advance in each forward pass, and only the last one's scales are kept.
    assert frozen or all(map(torch.equal, again, plain))
