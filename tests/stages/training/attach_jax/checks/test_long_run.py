"""Faults that start after the early probes, and loops that do not go straight from one step to the next."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fp8gate
from fp8gate.stages.training.attach_jax import probes
from fp8gate.stages.training.attach_jax.checks.long_run import Change, change_of


def pushed(history, amaxes):
    """As flax does it."""
    for amax in amaxes:
        history = np.concatenate([[amax], history[2:], history[:1]])
    return history


@given(st.integers(4, 200), st.integers(10, 50), st.integers(0, 2**32))
def test_a_history_is_held_to_the_steps_between_two_looks(earlier, gap, seed):
    amaxes = np.random.default_rng(seed).uniform(1, 99, earlier + gap)
    old = pushed(np.zeros(128), amaxes[:earlier])
    change = functools.partial(change_of, old, least=0.9 * gap, usual=gap, most=gap)
    assert change(pushed(old, amaxes[earlier:])) is None
    assert change(old) is Change.STALLED
    assert change(pushed(old, amaxes[earlier:][::2])) is Change.LAGGING
    assert change(pushed(np.zeros(128), amaxes[earlier:])) is Change.LOST


@pytest.fixture(scope="module")
def trainer(kit):
    """One program for all tests. Its `knobs` say how much of the new weights and of the new state it takes."""
    model = kit.Model(functools.partial(kit.OCP, amax_history_length=128), None)

    def step(variables, x, knobs):
        new, _ = kit.step_of(model)(variables, x)
        return {
            part: jax.tree.map(lambda a, b, knob=knob: jnp.where(knob == 0, a, knob * b), variables[part], new[part])
            for part, knob in zip(("params", kit.STATE), knobs, strict=True)
        }

    plain, replays, build = jax.jit(step), {}, probes.Probes.replay_of

    def replay_of(self, traced):
        self._replays = replays
        return build(self, traced)

    def run(steps, knobs=lambda _: (1, 1), loop=lambda number, given, returned: returned, batch=kit.batch_of):
        variables = kit.variables_of(model)
        with fp8gate.attach_jax(plain) as attached:
            for number in range(1, steps + 1):
                variables = loop(number, variables, attached(variables, batch(number), np.float32(knobs(number))))
            return attached.report()

    # The replay is compiled once, too.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probes.Probes, "replay_of", replay_of)
        yield run


@pytest.mark.parametrize(
    ("steps", "knobs", "verdict", "words"),
    [
        (160, lambda n: (1, 1), "pass", "steps 1, 2, 11"),
        (60, lambda n: (n % 16 == 0, 1), "pass", "1 of 2"),
        (60, lambda n: (1, n < 20), "fail", "old scales are kept"),
        (70, lambda n: (1, n < 50), "fail", "up input, first seen at step 70"),
        (60, lambda n: (1, n % 3 > 0), "fail", "old scales are kept"),
        (60, lambda n: (1, 0.5 if n > 20 else 1), "fail", "clipped like gradients"),
        (90, lambda n: (1, n < 60), "inconclusive", "under half of the steps"),
        (60, lambda n: (1, 1e-9 if n == 20 else 1), "inconclusive", "lost its entries"),
        (160, lambda n: (n < 20, 1), "inconclusive", "no weight changed from step 50"),
        (8, lambda n: (0, 1), "inconclusive", "no weight has changed yet"),
        (14, lambda n: (1, np.inf if n == 14 else 1), "pass", "its scale is stuck"),
    ],
)
def test_what_happens_between_probes(kit, trainer, steps, knobs, verdict, words):
    kit.expect(trainer(steps, knobs), verdict, words)


@pytest.mark.parametrize("skips", ["loop", "step"])
def test_a_probed_call_may_be_thrown_away(kit, trainer, skips):
    def batch(number):
        return kit.batch_of(number) * (2 if number == 1 else 1)

    loop = {"loop": lambda number, given, returned: given if number == 1 else returned}
    kit.expect(trainer(14, batch=batch, **loop if skips == "loop" else {"knobs": lambda n: (n > 1, n > 1)}), "pass")


def test_a_loop_may_return_to_a_checkpoint(kit, trainer):
    kept = {}

    def loop(number, _, returned):
        kept[number] = returned
        return kept[6 if number == 11 else number]

    kit.expect(trainer(60, loop=loop), "pass")


@pytest.mark.parametrize(
    ("loop", "verdict", "words"),
    [
        (lambda _, given, returned: given, "inconclusive", "no weight has changed yet"),
        (lambda _, given, returned: returned | {"params": given["params"]}, "inconclusive", "no weight has changed"),
        (lambda _, given, returned: jax.tree.map(lambda each: 0.9 * each, returned), "fail", "multiplied by 0.9"),
    ],
)
def test_a_loop_that_never_goes_on_from_the_results(kit, trainer, loop, verdict, words):
    kit.expect(trainer(8, loop=loop), verdict, words)


def test_a_step_that_returns_gradients_may_not_end_on_nan(kit):
    model = kit.Model(None, None, between=jnp.tanh)
    variables = kit.variables_of(model)
    with fp8gate.attach_jax(jax.jit(jax.grad(functools.partial(kit.loss_of, model)))) as gradient:
        for number in range(5):
            variables = kit.updated(variables, gradient(variables, kit.batch_of(number) * [1, np.nan][number == 3]))
        kit.expect(gradient.report(), "inconclusive", "last gradient of up")
