"""Layers in the wrong precision, and broken casts and GEMMs."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax.linen import fp8_ops

from fp8gate.kernels.recipes import recipe_named

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
QUANTIZE, DEQUANTIZE, WGRAD = fp8_ops.quantize, fp8_ops.dequantize, fp8_ops.dot_general_transpose_rhs


@pytest.mark.parametrize(
    ("recipe", "verdict", "words"),
    [
        ("delayed", "pass", "100% of the GEMM FLOPs"),
        slow(recipe_named("delayed"), "fail", "cast to e4m3fnuz, where delayed has e4m3"),
        slow("tensorwise", "fail", "takes its scale from an amax history"),
    ],
)
def test_fnuz_passes_unless_another_flavour_or_recipe_is_asked_for(kit, recipe, verdict, words):
    kit.expect(kit.judged(kit.Model(kit.FNUZ, kit.FNUZ), recipe=recipe), verdict, words)


def test_a_layer_left_out_of_fp8_fails_unless_it_is_excluded(kit):
    model = kit.Model(down=None)
    kit.expect(kit.judged(model, recipe="delayed", steps=1), "fail", "down fprop", "should run in FP8 but ran in BF16")
    # The first layer has no dgrad.
    kit.expect(kit.judged(model, recipe="delayed", exclude=["down"]), "pass", "40% of the GEMM FLOPs")


def test_an_ignored_flag_fails(kit):
    kit.expect(kit.judged(kit.Model(None, None), recipe="delayed"), "fail", "ignores the FP8 flag", "up fprop")


@pytest.mark.parametrize(
    ("fields", "verdict", "words"),
    [
        ({"up": None, "down": None}, "pass", "2 layers ran in BF16"),
        ({"up": None, "down": None, "dtype": jnp.float16}, "fail", "ran in FP16"),
        ({"up": None, "down": None, "dtype": None}, "fail", "ran in FP32"),
        slow({"up": None}, "fail", "down fprop, first seen at step 1: should run in BF16 but ran in FP8"),
    ],
)
def test_a_baseline_must_be_bf16(kit, fields, verdict, words):
    kit.expect(kit.judged(kit.Model(**fields), recipe="bf16", steps=1), verdict, words)


def truncating(x, q_dtype, scale, compute_dtype):
    scaled = jnp.clip(x / scale, -448, 448).astype(jnp.float32)
    bits = jax.lax.bitcast_convert_type(scaled, jnp.int32) & -(1 << (23 - jnp.finfo(q_dtype).nmant))
    return jax.lax.bitcast_convert_type(bits, jnp.float32).astype(q_dtype)


@pytest.mark.parametrize(
    ("name", "broken", "verdict", "words"),
    [
        ("quantize", truncating, "fail", "not the nearest"),
        ("dequantize", lambda *args: DEQUANTIZE(*args) * 1.02, "fail", "too large"),
        slow("quantize", lambda x, dtype, scale, _: (x / scale).astype(dtype), "fail", "not clamped"),
        slow("quantize", lambda x, _, *rest: QUANTIZE(x, jnp.float8_e5m2, *rest), "fail", "cast to e5m2"),
        slow("dequantize", lambda x, dtype, _: x.astype(dtype), "fail", "too large"),
        slow("compute_scale", lambda amax, scale, *_: scale, "fail", "history calls for"),
        slow("compute_amax_history", lambda x, old: old.at[0].set(jnp.abs(x).max()), "fail", "more than this step"),
        slow("dot_general_transpose_rhs", lambda *a, **k: WGRAD(*a, **k).at[3].set(0), "inconclusive", "edits"),
        slow("dot_general_transpose_rhs", lambda g, x, y, **k: WGRAD(g[:16], x[:16], y, **k), "inconclusive", "50.0%"),
    ],
)
def test_a_broken_operator_never_passes(kit, monkeypatch, name, broken, verdict, words):
    monkeypatch.setattr(fp8_ops, name, broken)
    kit.expect(kit.judged(kit.Model()), verdict, words)


def test_a_constant_of_the_model_is_not_taken_for_a_descale(kit):
    kit.expect(kit.judged(kit.Model(between=lambda x: x * 0.125)), "pass")


def test_weights_that_stop_being_finite_between_probes_fail(kit):
    def step(variables, x):
        return kit.step_of(model)(variables, x * jnp.where(x[0, 0] == kit.batch_of(4)[0, 0], jnp.nan, 1))

    model = kit.Model(None, None, between=nn.tanh)
    kit.expect(kit.train(jax.jit(step), kit.variables_of(model), steps=5), "fail", "up weight", "NaN")


@pytest.mark.slow
@pytest.mark.parametrize(("accept", "verdict"), [((), "inconclusive"), (["Model"], "pass")])
def test_fp8_that_is_not_judged_passes_only_if_it_is_accepted(kit, accept, verdict):
    model = kit.Model(between=lambda x: jnp.sin(jnp.sin(x).astype(jnp.float8_e4m3fn).astype(x.dtype)))
    kit.expect(kit.judged(model, accept=accept, steps=1), verdict, "Model")


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        (lambda kit: {"largest": 240}, ["down input", "worked out for e4m3fnuz"]),
        (lambda kit: {"dgrad": lambda t: kit.product(t.c, t.b)}, ["down dgrad", "not transposed"]),
        slow(lambda kit: {"dgrad": lambda t: kit.product(t.c, kit.turned(t.b)) * t.a[1]}, ["down dgrad", "too small"]),
        slow(lambda kit: {"dgrad": lambda t: t.g @ (t.b[0].astype(float) * t.b[1]).T}, ["only one operand"]),
    ],
)
def test_fp8_by_hand_fails_with_its_cause(kit, bug, words):
    step = jax.jit(kit.descent(kit.loss_by_hand(kit.linear(**bug(kit)))))
    kit.expect(kit.train(step, kit.square_weights(), steps=1, recipe="tensorwise"), "fail", *words)
