"""FP8 state from one update of the weights to the next. A trainer that accumulates gradients takes several calls."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from fp8gate.stages.training.attach_jax.checks.delayed_state import COPIED, SAME_RUN, Casts, Row, StateRule
from fp8gate.stages.training.attach_jax.checks.recipes import JaxRecipe
from fp8gate.stages.training.attach_jax.program.casts import Cast
from fp8gate.stages.training.attach_jax.program.leaves import Path, State
from fp8gate.stages.training.attach_jax.replay.replay import Replay, Sampled

LEAST_DRIFT, UNKNOWN_DRIFT = 0.05, 0.5
"""Relative, between an amax of the replay and that of the real step, which is compiled apart and so rounds apart."""
DRIFT_ALLOWANCE = 3
"""Times the largest such difference that the step shows in any tensor."""
Arrays = Mapping[Path, Any]
Complaint = tuple[Cast, str]
Key = tuple[State, int]
"""One row of a state."""


class StateWindow:
    def __init__(self, replay: Replay, declared: JaxRecipe, before: Arrays, weights: Mapping[Path, int | None]) -> None:
        self.replay, self._declared, self.weights = replay, declared, weights
        self._before = rows_of(self.replay, before)
        self._latest: dict[Key, Casts] = {}
        self._all: dict[Key, Casts] = defaultdict(Casts)
        self._drift = UNKNOWN_DRIFT
        self.calls = 0
        self.judged: set[State] = set()
        self.returned: Mapping[Path, int | None] = {}
        """The fingerprints of the new weights, if the step has made any."""

    @property
    def most_casts(self) -> int:
        """Of one tensor in the latest call."""
        return max((len(casts.amaxes) for casts in self._latest.values()), default=1)

    def is_young(self, state: State, entries: int) -> bool:
        """Whether some history of this state holds fewer amaxes than that, and has room for more."""
        rows = (row.history for (each, _), row in self._before.items() if each == state)
        return any(np.count_nonzero(history) < min(entries, len(history)) for history in rows)

    def fits(self, replay: Replay) -> bool:
        """Whether that program, such as one for a shorter batch, has the same state in the same places."""
        ours = self.replay
        return replay.traced.inputs == ours.traced.inputs and replay.survey.states.keys() == ours.survey.states.keys()

    def add(self, replay: Replay, sampled: Sampled) -> Iterator[Complaint]:
        """One call's casts. Yields those that used another scale than their state calls for."""
        self.replay, self.calls = replay, self.calls + 1
        latest: dict[Key, Casts] = defaultdict(Casts)
        chained = set()
        for cast in self.replay.survey.casts:
            if cast.state is None:
                continue
            chained |= {cast.state} if cast.roots.amaxes else set()
            for _, sample in sampled.of(cast.node):
                columns = (sample[name].ravel().tolist() for name in ("rows", "amax", "used", "widest"))
                for row, amax, used, widest in zip(*columns, strict=True):
                    casts = latest[cast.state, row]
                    casts.amaxes.append(amax)
                    casts.descales.append(used)
                    casts.recomputed += cast.node.recomputed
                    casts.widest = max(casts.widest, widest)
        finite = all(math.isfinite(sum(casts.amaxes)) for casts in latest.values())
        # The trainer may skip a step that overflowed, with all of its state.
        self._latest = latest if finite else {}
        for key, casts in self._latest.items():
            self._all[key].amaxes += casts.amaxes
            self._all[key].widest = max(self._all[key].widest, casts.widest)
            yield from self._told(key, self._rule(key).misscaled(self._before[key], casts, chained=key[0] in chained))

    def is_unchanged(self, arrays: Arrays) -> bool:
        return all(row.equals(self._before[key]) for key, row in rows_of(self.replay, arrays).items())

    def judge_results(self, replayed: Arrays, real: Arrays, *, whole: bool) -> Iterator[Complaint]:
        """The replay's amaxes are those of its own state, so that can be held to them closely."""
        ours, theirs = rows_of(self.replay, replayed), rows_of(self.replay, real)
        if ours.keys() == self._before.keys():
            pairs = [(ours[key].history, theirs[key].history) for key in ours]
            with np.errstate(all="ignore"):
                drifts = [np.nan_to_num(np.abs(np.log(one / other)), posinf=0).max() for one, other in pairs]
            self._drift = min(max(LEAST_DRIFT, DRIFT_ALLOWANCE * math.expm1(max(drifts, default=0))), 1.0)
        yield from self._judge(ours, self._latest, SAME_RUN, whole, "")

    def judge_next(self, given: Arrays, *, whole: bool) -> Iterator[Complaint]:
        """The state that the next call is given."""
        if self._latest:
            yield from self._judge(
                rows_of(self.replay, given), self._all, self._drift, whole, "as the next step is given it, "
            )

    def _judge(
        self, after: Mapping[Key, Row], seen: Mapping[Key, Casts], tolerance: float, whole: bool, prefix: str
    ) -> Iterator[Complaint]:
        for key in filter(after.__contains__, seen):
            self.judged.add(key[0])
            allowed = tolerance + after[key].rounding
            problem = self._rule(key).misadvanced(self._before[key], after[key], seen[key], allowed, whole=whole)
            yield from self._told(key, problem and prefix + problem)

    def _rule(self, key: Key) -> StateRule:
        """For the format that the cast has. Whether that is the recipe's is the audit's question."""
        cast, recipe = self.replay.survey.states[key[0]], self._declared.recipe.base
        recipe = replace(recipe, flavour=cast.format[4:] or "ocp", forward_format=cast.format[:4])
        return StateRule(replace(self._declared, recipe=recipe), "input")

    def _told(self, key: Key, problem: str | None) -> Iterator[Complaint]:
        state, row = key
        if problem:
            stacked = (state, 1) in self._before
            yield self.replay.survey.states[state], f"in entry {row} of its stack, {problem}" if stacked else problem


def rows_of(replay: Replay, arrays: Arrays) -> dict[Key, Row]:
    """Of each state that is among the arrays."""
    paths, rows = replay.traced.inputs, {}
    for state in replay.survey.states:
        if any(paths[index] not in arrays for index in (state.history, state.scale) if index is not None):
            continue
        stored = arrays[paths[state.history]]
        histories = np.moveaxis(stored.astype(np.float64), state.axis, -1).reshape(-1, stored.shape[state.axis])
        scales = None if state.scale is None else arrays[paths[state.scale]].astype(np.float64).ravel().tolist()
        rounding = max(COPIED, float(jnp.finfo(stored.dtype).eps))  # type: ignore[no-untyped-call]
        for row, history in enumerate(histories):
            rows[state, row] = Row(history, scales[row] if scales else None, rounding)
    return rows
