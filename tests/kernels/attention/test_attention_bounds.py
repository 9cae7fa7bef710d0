import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from fp8gate.kernels.attention import bounds
from fp8gate.kernels.attention.bounds import RESULTS, Problem, exact_results, measure
from fp8gate.kernels.attention.emulated import EmulatedAttention
from fp8gate.kernels.recipes import FLAVOURS, RECIPES, recipe_named


def problem_of(seed, length, group, causal, size=1.0):
    random = torch.Generator().manual_seed(seed)
    q, do = torch.randn(2, 2, 2 * group, length, 32, generator=random)
    k, v = torch.randn(2, 2, 2, length, 32, generator=random)
    return Problem(q=q * size, k=k, v=v, do=do * 1e-5, causal=causal)


def results_of(function, problem, dtype=torch.float32):
    inputs = [each.to(dtype, copy=True).requires_grad_() for each in (problem.q, problem.k, problem.v)]
    output = function(*inputs, problem.causal)
    gradients = torch.autograd.grad(output, inputs, problem.do.to(dtype))
    return dict(zip(RESULTS, (output.detach(), *gradients), strict=True))


@pytest.mark.parametrize("causal", [False, True])
def test_the_exact_passes_are_torchs(causal, monkeypatch):
    monkeypatch.setattr(bounds, "LOGITS_AT_ONCE", 4000)
    problem = problem_of(0, 50, 3, causal)

    def torchs(q, k, v, causal):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    torch.testing.assert_close(
        exact_results(problem), results_of(torchs, problem, torch.float64), rtol=1e-9, atol=1e-14
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(RECIPES)),
    st.sampled_from(FLAVOURS),
    st.builds(problem_of, st.integers(0, 99), st.integers(8, 90), st.integers(1, 2), st.booleans(), st.floats(0.01, 2)),
)
def test_the_emulation_is_within_bounds_and_zeros_are_not(name, flavour, problem):
    recipe = recipe_named(name, flavour=flavour)
    results = results_of(EmulatedAttention(recipe), problem)
    agreements = measure(results, problem, recipe)
    assert {name: each.describe() for name, each in agreements.items() if not each.ok} == {}
    assert all(each.error > 0.02 for each in agreements.values())
    assert not any(each.ok for each in measure({name: 0 * results[name] for name in RESULTS}, problem, recipe).values())


def test_a_value_that_is_not_finite_is_named():
    problem = problem_of(0, 16, 1, causal=True)
    output = exact_results(problem)["output"]
    output[1, 0, 7, 3] = torch.nan
    agreement = measure({"output": output}, problem, RECIPES["tensorwise"])["output"]
    assert (agreement.ok, agreement.describe()) == (False, "not finite, first at batch entry 1, head 0, token 7")


def test_sharp_rows_are_within_bounds_and_a_lost_one_is_not():
    """The logits have a standard deviation of 8, so that a cast often changes which key leads."""
    recipe = RECIPES["tensorwise"]
    for seed in range(6):
        problem = problem_of(seed, 192, 1, causal=True, size=8.0)
        results = results_of(EmulatedAttention(recipe), problem)
        assert [each.describe() for each in measure(results, problem, recipe).values() if not each.ok] == []
    results["output"][0, 0, 0] = 0
    assert measure(results, problem, recipe)["output"].wrong_rows == 1


def test_the_softmaxs_gradient_may_take_its_mean_from_before_the_cast():
    problem, recipe = problem_of(0, 256, 4, causal=True, size=16.0), RECIPES["tensorwise"]
    (cast,) = EmulatedAttention(recipe).cast("do", problem.do)
    q, k, v = (each.double().repeat_interleave(8 // each.shape[1], 1) for each in (problem.q, problem.k, problem.v))
    p = (q @ k.mT / 32**0.5 - 1e9 * torch.ones(256, 256).triu(1)).softmax(-1)
    ds = p * (cast.double() @ v.mT - (problem.do * (p @ v)).sum(-1, keepdim=True))
    assert measure({"dq": ds @ k / 32**0.5}, problem, recipe)["dq"].ok
