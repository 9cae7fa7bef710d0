"""What is found in a step without running it."""

import jax
import jax.numpy as jnp
import optax
import pytest

from fp8gate.stages.training.attach_jax.program.graph import Unprobed
from fp8gate.stages.training.attach_jax.program.survey import Survey
from fp8gate.stages.training.attach_jax.tracing import StepArguments, trace

E4M3 = jnp.float8_e4m3fn


def surveyed(step, *args):
    traced = trace(step, StepArguments(args, {}))
    return Survey(traced.jaxpr, traced.inputs, traced.outputs)


def survey_of(kit, model):
    return surveyed(jax.jit(kit.step_of(model)), kit.variables_of(model), kit.batch_of(0))


@pytest.mark.parametrize("op", ["OCP", "FNUZ"])
def test_each_gemm_and_cast_gets_its_layer_and_role(kit, op):
    survey = survey_of(kit, kit.Model(getattr(kit, op), getattr(kit, op)))
    found = {(gemm.layer, gemm.kind): sorted(cast.role for cast in gemm.casts) for gemm in survey.gemms}
    roles = {"fprop": ["input", "weight"], "dgrad": ["gradient", "weight"], "wgrad": ["gradient", "input"]}
    due = {(layer, kind): each for layer in ("up", "down") for kind, each in roles.items()}
    del due["up", "dgrad"]
    assert (found, survey.unjudged) == (due, {})
    assert {gemm.flops for gemm in survey.gemms} == {2 * kit.ROWS * kit.WIDTH * 2 * kit.WIDTH}
    assert len(survey.states) == 6


def scaled(x):
    descale = jnp.abs(x).max() / 448
    return (x / descale).astype(E4M3).astype(x.dtype) * descale


def in_while_loop(x):
    rounded = jax.lax.while_loop(lambda y: y.max() > 9, lambda y: scaled(y / 2), jax.lax.stop_gradient(x))
    return x + rounded


@pytest.mark.parametrize(
    ("hidden", "words"),
    [
        (lambda x: x.astype(E4M3).astype(x.dtype), "a cast to FP8 has"),
        (lambda x: (jnp.sin(x) * 16).astype(E4M3).astype(x.dtype) / 16, "no scale"),
        (lambda x: x.astype(jnp.float8_e4m3b11fnuz).astype(x.dtype), "float8_e4m3b11fnuz"),
        (lambda x: x.astype(jnp.float4_e2m1fn).astype(x.dtype), "float4"),
        (lambda x: jax.lax.reduce_precision(x, 4, 3), "less than BF16"),
        (lambda x: jnp.tanh(scaled(x)), "FP8"),
        (lambda x: x + jax.lax.stop_gradient(scaled(x) @ x.T) @ x, "only one operand"),
        (lambda x: jax.lax.cond(x.max() > 9, scaled, jnp.tanh, x), "FP8"),
        (in_while_loop, "while loop"),
    ],
)
def test_fp8_outside_a_known_gemm_is_listed(kit, hidden, words):
    assert words in " ".join(survey_of(kit, kit.Model(between=hidden)).unjudged.values())


def test_fp8_that_is_stored_between_steps_is_listed(kit):
    model = kit.Model()

    def step(variables, moment, x):
        return kit.step_of(model)(variables, x), moment["mu"].astype(jnp.float32).sum()

    survey = surveyed(step, kit.variables_of(model), {"mu": jnp.zeros(4, E4M3)}, kit.batch_of(0))
    assert survey.unjudged["mu"] == "it is stored in float8_e4m3fn"


def test_fp8_that_no_result_depends_on_does_not_count(kit):
    survey = survey_of(kit, kit.Model(None, None, between=lambda x: (scaled(x) @ scaled(x).T, x)[1]))
    assert (survey.casts, survey.unjudged, len(survey.gemms)) == ([], {}, 5)


def test_a_step_that_writes_to_a_reference_is_refused():
    weight = jax.new_ref(jnp.zeros(2))

    def step(x):
        weight[...] += x

    with pytest.raises(Unprobed, match=r"jax\.Ref"):
        surveyed(step, jnp.ones(2))


@pytest.mark.parametrize(("clips_with", "count"), [("everything", 6), ("params", 0)])
def test_histories_in_the_norm_that_clips_the_weights_gradients_are_found(kit, clips_with, count):
    model = kit.Model()

    def step(variables, x):
        gradients = jax.grad(lambda each: kit.loss_of(model, each, x))(variables)
        norms = {"everything": optax.tree.norm(gradients), "params": optax.tree.norm(gradients["params"])}
        clipped = jax.tree.map(lambda each: each / jnp.maximum(norms[clips_with], 1), gradients["params"])
        new = kit.updated(variables, gradients | {"params": clipped})
        return jax.tree.map(lambda *both: jnp.where(jnp.isfinite(norms["everything"]), *both), new, variables), norms

    assert len(surveyed(step, kit.variables_of(model), kit.batch_of(0)).in_gradient_norm()) == count


def test_a_wgrad_is_known_by_its_momentum_under_muon(kit):
    model, optimiser = kit.Model(None, None), optax.contrib.muon(0.1)
    variables = kit.variables_of(model)

    def step(variables, state, x):
        updates, state = optimiser.update(
            jax.grad(lambda each: kit.loss_of(model, each, x))(variables), state, variables
        )
        return optax.apply_updates(variables, updates), state

    survey = surveyed(step, variables, optimiser.init(variables), kit.batch_of(0))
    assert sorted(gemm.layer for gemm in survey.gemms if gemm.kind == "wgrad") == ["down", "up"]


def test_a_scale_that_einsum_applies_is_no_layer(kit):
    def loss(params, x):
        return (jnp.einsum("rc,c->rc", x, params["norms"][0]) @ params["kernel"]).sum()

    params = {"norms": jnp.ones((2, kit.WIDTH)), "kernel": jnp.ones((kit.WIDTH, 4))}
    assert list(surveyed(jax.grad(loss), params, kit.batch_of(0)).weights.values()) == ["kernel"]


@pytest.mark.parametrize(
    ("clamp", "saturates"),
    [
        (lambda x: jnp.clip(x, -448, 448), True),
        (lambda x: jax.lax.clamp(-448.0, x, 448.0), True),
        (lambda x: jnp.clip(x, -57344, 57344), False),
        (lambda x: jnp.minimum(x, 448), False),
    ],
)
def test_a_delayed_cast_saturates_only_if_it_is_clamped_to_its_format(kit, clamp, saturates):
    def step(state, x):
        codes = clamp(x * state["s"]).astype(E4M3)
        past = jnp.append(state["past"][1:], jnp.abs(x).max())
        return {"s": 448 / past.max(), "past": past}, kit.product((codes, 1 / state["s"]), kit.cast(x.T, E4M3))

    # The history is found by the scale that is worked out from it, whatever their names.
    (cast,) = surveyed(step, {"s": jnp.ones(()), "past": jnp.zeros(4)}, kit.batch_of(0)).states.values()
    assert cast.saturates == saturates


def test_the_graph_is_not_printed_with_one_of_its_nodes(kit):
    assert len(repr(survey_of(kit, kit.Model()).gemms[0].node)) < 200
