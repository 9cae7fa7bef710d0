"""Backward GEMMs that are right products of the wrong tensors or axes. Nothing is compiled."""

import jax
import jax.numpy as jnp
import optax
import pytest

from fp8gate.stages.training.attach_jax.program.survey import Survey
from fp8gate.stages.training.attach_jax.tracing import StepArguments, trace

E4M3 = jnp.float8_e4m3fn


def surveyed(step, *args):
    traced = trace(step, StepArguments(args, {}))
    return Survey(traced.jaxpr, traced.inputs, traced.outputs)


def found_in(step, *args):
    return [f"{each.layer} {each.kind} {each.text}" for each in surveyed(step, *args).miswired()]


def planted(kit, bug):
    product, turned = kit.product, kit.turned
    return {
        "none": {},
        "cast again": {"wgrad": lambda t: product(kit.cast(t.x.T, E4M3), kit.cast(t.g, E4M3))},
        "turned twice": {"wgrad": lambda t: product(turned(t.c), t.a).T},
        "weight": {"dgrad": lambda t: product(t.c, t.b)},
        "result": {"wgrad": lambda t: product(turned(t.c), t.a)},
        "output": {"wgrad": lambda t: product(turned(kit.cast(t.y, E4M3)), t.c)},
        "no dgrad": {"dgrad": lambda t: t.g},
        "no wgrad": {"wgrad": lambda t: jnp.zeros(t.b[0].shape)},
    }[bug]


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        ("none", None),
        ("cast again", None),
        ("turned twice", None),
        ("weight", "down dgrad sums over the same axis of the weight"),
        ("result", "down wgrad reaches its weight transposed"),
        ("output", "down wgrad multiplies another tensor"),
        ("no dgrad", "down dgrad is missing"),
        ("no wgrad", "down wgrad is missing"),
    ],
)
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_miswired_gemm_is_named(kit, bug, words, wrap):
    loss = wrap(kit.loss_by_hand(kit.linear(**planted(kit, bug))))
    found = found_in(kit.descent(loss), kit.square_weights(), kit.batch_of(0))
    assert [each[: len(words or "")] for each in found] == ([words] if words else [])


@pytest.mark.parametrize(("bug", "count"), [("turned twice", 0), ("weight", 1), ("result", 1), ("no dgrad", 1)])
@pytest.mark.parametrize("scanned", [True, False])
def test_stacked_layers(kit, bug, count, scanned):
    layer = kit.linear(**planted(kit, bug))

    def block(h, weight):
        return h + jnp.tanh(layer(h, weight)), None

    def loss(params, x):
        stack = params["blocks"]["kernel"]
        h, _ = jax.lax.scan(block, x, stack) if scanned else block(block(x, stack[0])[0], stack[1])
        return jnp.square(h).mean()

    params = {"blocks": {"kernel": jnp.ones((2, kit.WIDTH, kit.WIDTH))}}
    assert len(found_in(kit.descent(loss), params, kit.batch_of(0))) == count


@pytest.mark.parametrize(
    "use",
    [
        lambda layer, h, weight: layer(jax.lax.stop_gradient(h), weight) + h,
        lambda layer, h, weight: layer(h, jax.lax.stop_gradient(weight)),
        lambda layer, h, weight: layer(h, weight.T),
        lambda layer, h, weight: layer(h, jnp.tanh(weight.T)),
        lambda layer, h, weight: layer(weight, h.T).T,
        lambda layer, h, weight: layer(layer(h, weight), weight.T),
    ],
)
def test_what_a_model_may_do_with_a_layer(kit, use):
    loss = kit.loss_by_hand(lambda h, weight: use(kit.linear(), h, weight))
    assert found_in(kit.descent(loss), kit.square_weights(), kit.batch_of(0)) == []


@pytest.mark.parametrize("scanned", [True, False])
def test_no_dgrad_is_due_for_what_an_earlier_step_computed(kit, scanned):
    def one(carry, x, name="up"):
        def loss(params):
            output = kit.linear()(carry[1] + x, params[name]["kernel"])
            return jnp.square(output).mean(), output

        gradients, output = jax.grad(loss, has_aux=True)(carry[0])
        return (jax.tree.map(jnp.subtract, carry[0], gradients), output), None

    def step(carry, xs):
        if scanned:
            return jax.lax.scan(one, carry, xs)
        (first, output), _ = one(carry, xs[0])
        (second, _), _ = one((carry[0], output), xs[1], "down")
        return {"up": first["up"], "down": second["down"]}

    assert found_in(step, (kit.square_weights(), kit.batch_of(0)), kit.batch_of(0, 2)) == []


def test_a_wgrad_is_known_by_its_input_under_a_flat_optimiser(kit):
    params, optimiser = kit.square_weights(), optax.flatten(optax.sgd(0.1))

    def step(params, x):
        gradients = jax.grad(kit.loss_by_hand(kit.linear(wgrad=lambda t: t.x.T @ t.g)))(params, x)
        return optax.apply_updates(params, optimiser.update(gradients, optimiser.init(params))[0])

    wgrads = {gemm.layer: gemm.in_fp8 for gemm in surveyed(step, params, kit.batch_of(0)).gemms if gemm.kind == "wgrad"}
    assert wgrads == {"up": True, "down": False}
