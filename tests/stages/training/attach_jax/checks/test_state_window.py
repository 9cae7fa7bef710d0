"""Trainers that carry flax's FP8 state rightly and wrongly."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import fp8gate


def on_leaves(word, function):
    def state(old, new):
        def changed(path, before, after):
            return function(before, after) if word in jax.tree_util.keystr(path) else after

        return jax.tree.map_with_path(changed, old, new)

    return state


def clipped(_, new):
    return optax.clip_by_global_norm(1.0).update(new, optax.EmptyState())[0]


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        ({"state": lambda old, _: old}, ["up input", "old scales are kept"]),
        ({"state": clipped}, ["up input", "clipped like gradients"]),
        ({"combine": lambda each: each[-1]}, ["only the last micro-batch"]),
        slow({"combine": lambda each: each.sum(0)}, ["summed over 3 micro-batches"]),
        slow({"combine": lambda each: each.mean(0)}, ["averaged"]),
        slow({"state": on_leaves("output_grad_scale", lambda old, _: old)}, ["gradient", "the old scale is kept"]),
        slow({"state": on_leaves("down", lambda _, new: new * 0.9999)}, ["down input", "descale of 0.9999"]),
    ],
)
def test_a_state_that_is_carried_wrongly_fails_with_its_cause(kit, bug, words):
    kit.expect(kit.judged(kit.Model(), **bug), "fail", *words)


def test_the_maximum_over_micro_batches_passes(kit):
    report = kit.judged(kit.Model(), combine=lambda each: each.max(0), steps=12, recipe="delayed")
    kit.expect(report, "pass", "2 of 2 linear layers", "follow their tensors at steps 1, 2, 11")


def test_a_loop_that_drops_the_returned_state_fails(kit):
    model = kit.Model()
    first = variables = kit.variables_of(model)
    with fp8gate.attach_jax(jax.jit(kit.step_of(model))) as step:
        for number in range(2):
            variables = step(variables, kit.batch_of(number))[0] | {kit.STATE: first[kit.STATE]}
        kit.expect(step.report(), "fail", "as the next step is given it", "old scales are kept")


@pytest.mark.slow
def test_a_state_that_the_step_closes_over_fails(kit):
    model = kit.Model()
    variables = kit.variables_of(model)

    def step(params, x):
        new, loss = kit.step_of(model)(variables | params, x)
        return {"params": new["params"]}, loss

    kit.expect(kit.train(jax.jit(step), {"params": variables["params"]}), "fail", "up", "constant of the step")


@pytest.mark.slow
def test_a_state_that_advances_with_each_micro_batch_passes(kit):
    model = kit.Model()

    def step(variables, xs):
        return jax.lax.scan(kit.step_of(model), variables, xs)

    kit.expect(kit.train(jax.jit(step), kit.variables_of(model), leading=(3,), steps=4, interval=1), "pass")


@pytest.mark.slow
@pytest.mark.parametrize(("combine", "verdict"), [(jnp.maximum, "pass"), (lambda _, new: new, "fail")])
def test_accumulation_over_several_calls(kit, combine, verdict):
    model = kit.Model()
    variables = kit.variables_of(model)
    with fp8gate.attach_jax(jax.jit(jax.grad(functools.partial(kit.loss_of, model)))) as gradient:
        for number in range(0, 6, 2):
            one, other = (gradient(variables, kit.batch_of(number + each) / (1 + each)) for each in range(2))
            variables = kit.updated(variables, one | {kit.STATE: jax.tree.map(combine, one, other)[kit.STATE]})
        kit.expect(gradient.report(), verdict)


@pytest.mark.slow
def test_a_step_that_overflows_may_be_skipped(kit):
    model = kit.Model()
    variables = kit.variables_of(model)

    def step(variables, x):
        new, loss = kit.step_of(model)(variables, x)
        return jax.lax.cond(jnp.isfinite(loss), lambda: new, lambda: variables)

    with fp8gate.attach_jax(jax.jit(step), interval=1) as attached:
        for number in range(4):
            variables = attached(variables, kit.batch_of(number) * (jnp.inf if number == 1 else 1))
        kit.expect(attached.report(), "pass")


@pytest.mark.slow
def test_accumulation_over_calls_of_different_shapes(kit):
    model = kit.Model(down=None)
    variables = kit.variables_of(model)
    with fp8gate.attach_jax(jax.jit(jax.grad(functools.partial(kit.loss_of, model)))) as gradient:
        for number in range(3):
            both = [gradient(variables, kit.batch_of(number)[:rows]) for rows in (32, 16)]
            variables = kit.updated(variables, both[0] | {kit.STATE: jax.tree.map(jnp.maximum, *both)[kit.STATE]})
        kit.expect(gradient.report(), "pass")
