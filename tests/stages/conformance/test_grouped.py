import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.kernels.grouped import Experts, offsets_of, on_padded_runs, one_by_one, sizes_of
from fp8gate.kernels.recipes import recipe_named
from fp8gate.kernels.routing import routes_of
from fp8gate.stages.conformance.alone.grouped_check import check_grouped
from fp8gate.stages.tools.faults.experts import LeavesIdleGradientStale

CPU = torch.device("cpu")
SIZES = st.lists(st.integers(0, 40), min_size=1, max_size=5)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Pads(Emulated):
    """As a GPU backend does."""

    multiple = 128


class SharesOneScale(Emulated):
    def experts(self, masters):
        def multiply(layers, x, offsets):
            cast = self.quantise(x, "input").dequantise()
            return one_by_one(1, layers, x + (cast - x).detach(), offsets)

        return Experts.joined(map(self.linear, masters), multiply)


class ReadsIntoTheNextGroup(Emulated):
    """Its tail is masked by a product with zero, which only a NaN shows."""

    def experts(self, masters):
        def multiply(layers, x, offsets):
            starts, sizes = [0, *offsets.tolist()], sizes_of(offsets)
            parts = [torch.cat([x[a : a + n], 0 * x[a + n : a + n + 1]]) for a, n in zip(starts, sizes, strict=False)]
            return torch.cat([layer.forward(part)[:n] for layer, part, n in zip(layers, parts, sizes, strict=True)])

        return Experts.joined(map(self.linear, masters), multiply)


class SkipsEmptyGroups(Emulated):
    """So the experts after an empty one get their neighbour's rows."""

    def experts(self, masters):
        def multiply(layers, x, offsets):
            return one_by_one(1, layers, x, offsets_of(sorted(sizes_of(offsets), key=lambda size: not size), CPU))

        return Experts.joined(map(self.linear, masters), multiply)


@pytest.mark.parametrize(
    ("backend", "recipe"),
    [(Pads, "blockwise"), slow(Pads, "delayed"), slow(Emulated, "mxfp8"), slow(Emulated, "tensorwise")],
)
def test_a_healthy_grouped_gemm_conforms(backend, recipe):
    assert [each.status for each in check_grouped(backend(recipe_named(recipe), CPU))] == ["pass"]


@pytest.mark.slow
def test_torchaos_layers_conform_as_experts():
    assert [each.status for each in check_grouped(open_backend("torchao", recipe_named("rowwise"), CPU))] == ["pass"]


@pytest.mark.parametrize(
    ("backend", "recipe", "case", "text"),
    [
        (LeavesIdleGradientStale, "blockwise", "empty groups", "not zero, though there was nothing to sum"),
        slow(SharesOneScale, "tensorwise", "uneven groups", "out of bounds"),
        slow(ReadsIntoTheNextGroup, "blockwise", "a NaN in one expert", "wgrad"),
        slow(SkipsEmptyGroups, "blockwise", "empty groups", "expert 0"),
    ],
)
def test_a_fault_is_caught_by_the_case_made_for_it(backend, recipe, case, text):
    (finding,) = check_grouped(backend(recipe_named(recipe), CPU))
    assert (finding.status, finding.details["cases"][0]) == ("fail", case)
    assert text in finding.message


@given(SIZES, st.sampled_from([1, 16]))
def test_padding_comes_and_goes_without_a_trace(sizes, multiple):
    x = torch.randn(sum(sizes), 3, requires_grad=True)

    def multiply(padded, counts):
        assert sum(counts) == len(padded) > 0
        assert not any(count % multiple for count in counts)
        assert padded.count_nonzero() == x.numel()
        return torch.cat([part * (index + 1) for index, part in enumerate(padded.split(counts))])

    y = on_padded_runs(multiply, multiple, x, offsets_of(sizes, CPU))
    factors = torch.arange(1.0, len(sizes) + 1).repeat_interleave(torch.tensor(sizes))[:, None]
    assert torch.equal(y, x * factors)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], factors.expand_as(x))


@given(SIZES)
def test_each_experts_hooks_see_its_own_rows_and_can_change_them(sizes):
    experts, seen = Pads(recipe_named("tensorwise"), CPU).experts(Experts.of(len(sizes), 4, 2)), []
    x, offsets = torch.randn(sum(sizes), 4), offsets_of(sizes, CPU)
    unobserved = experts(x, offsets)
    for layer in experts:
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
        layer.register_forward_pre_hook(lambda _, args, kwargs: ((2 * args[0],), kwargs), with_kwargs=True)
        layer.register_forward_hook(lambda _, inputs, y: -y)
    assert torch.equal(experts(x, offsets), -2 * unobserved)
    assert seen == sizes


def test_an_expert_without_tokens_is_primed_like_the_busiest():
    backend = open_backend("emulated", recipe_named("delayed"), CPU)
    experts = backend.experts(Experts.of(3, 8, 8))
    backend.prime(dict(zip(experts, [(2.0, 0.25), (0.0, 0.0), (1.0, 0.5)], strict=True)))
    states = [backend.delayed_state(layer) for layer in experts]
    assert [(float(each["input"].scale), float(each["gradient"].scale)) for each in states] == [(224, 114688)] * 3


def test_experts_with_a_bias_are_refused():
    with pytest.raises(ValueError, match="without a bias"):
        open_backend("emulated", recipe_named("rowwise"), CPU).experts(Experts([torch.nn.Linear(4, 4)]))


@given(st.integers(0, 30), st.integers(1, 6), st.integers(1, 6))
def test_dispatch_and_combine_equal_a_dense_sum(tokens, experts, top_k):
    gates, chosen = torch.rand(tokens, experts).topk(min(top_k, experts))
    layers, x = Experts.of(experts, 5, 3), torch.randn(tokens, 5)
    routes = routes_of(chosen, experts)
    weights = torch.zeros(tokens, experts).scatter(1, chosen, gates)
    dense = torch.einsum("te,tk,enk->tn", weights, x, torch.stack([layer.weight for layer in layers]))
    torch.testing.assert_close(routes.combine(layers(routes.dispatch(x), routes.offsets), gates), dense)
