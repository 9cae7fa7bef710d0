"""The rule for one tensor's state, against flax's own update."""

import numpy as np
import pytest
from flax.linen import fp8_ops
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.kernels.recipes import recipe_named
from fp8gate.stages.training.attach_jax.checks.delayed_state import SAME_RUN, Casts, Row, StateRule
from fp8gate.stages.training.attach_jax.checks.recipes import JaxRecipe

RULE = StateRule(JaxRecipe(recipe=recipe_named("delayed")), "input")
amaxes = st.floats(2.0**-20, 2.0**10, width=32)


def row(descale, history):
    return Row(np.asarray(history, np.float64), float(np.ravel(descale)[0]))


def problem(before, after, *seen):
    return RULE.misadvanced(before, after, Casts(list(seen), widest=max(seen)), SAME_RUN, whole=True)


@given(st.lists(amaxes, min_size=1, max_size=9, unique=True))
def test_flaxs_update_is_right_and_any_other_amax_is_wrong(seen):
    state = np.ones(1, np.float32), np.zeros(4, np.float32)
    for amax in seen:
        new = fp8_ops.update_fp8_meta(np.float32([-amax]), fp8_ops.jnp.float8_e4m3fn, *state)
        before, after = row(*state), row(*new)
        assert problem(before, after, amax) is None
        assert RULE.misscaled(before, Casts([amax], [after.descale]), chained=False) is None
        assert RULE.misscaled(before, Casts([amax], [after.descale * 1.02]), chained=False)
        assert problem(before, Row(after.history, after.descale * 1.001), amax)
        state = new
    assert problem(before, after, 2 * max(seen))


@pytest.mark.parametrize("after", [row(9 / 448, [2, 3, 9]), row(448 / 9, [9, 1, 2])])
def test_a_history_that_appends_or_prepends_may_store_the_next_scale(after):
    assert problem(row(3 / 448, [1, 2, 3]), after, 9.0) is None


def test_a_history_that_is_pushed_twice_for_a_recomputed_cast_is_wrong():
    before, after = row(3 / 448, [1, 2, 3]), row(9 / 448, [3, 9, 9])
    assert RULE.misadvanced(before, after, Casts([9.0, 9.0], recomputed=1), SAME_RUN, whole=True)
    assert RULE.misadvanced(before, after, Casts([9.0, 9.0]), SAME_RUN, whole=True) is None


@given(amaxes)
def test_a_scale_may_be_copied_in_by_adding_its_difference(amax):
    stored = np.float32(1) + (np.float32((amax + 0.01) / 448) - np.float32(1))
    assert problem(row(1, [0, 0, amax + 0.01]), row(stored, [0, amax + 0.01, 1]), 1.0) is None
