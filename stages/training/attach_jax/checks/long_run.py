"""The weights and the FP8 state over the whole run, between the probes too. It needs no replay."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.training.attach_jax.checks.delayed_state import OVERWRITE, Row
from fp8gate.stages.training.attach_jax.checks.recipes import Floats, JaxRecipe
from fp8gate.stages.training.attach_jax.checks.state_window import Arrays, Key, rows_of
from fp8gate.stages.training.attach_jax.checks.step_ledger import StepLedger
from fp8gate.stages.training.attach_jax.program.graph import nodes_of
from fp8gate.stages.training.attach_jax.program.leaves import Path
from fp8gate.stages.training.attach_jax.replay.replay import Replay
from fp8gate.stages.training.probes.ledger import STEPS_TO_LEAVE_GRID
from fp8gate.stages.training.probes.optimiser.weight_watch import STEPS_PER_LOOK
from fp8gate.validation.findings import Status

Fingerprints = Mapping[Path, int | None]
LONGEST_REST = 2 * STEPS_PER_LOOK
"""Calls in which no weight changes. It is more than gradients are accumulated for."""
RECOPIED = 1e-3
"""Of a history's largest entry: what copying it in by an addition can change over many steps."""
LAGGING = 0.9
"""Entries for each step, under which a history is suspect. Steps that overflow are rightly left out."""
MARK = 4
"""Entries in a row by which a history that was wound back is known again."""
ORDERS = JaxRecipe(recipe=RECIPES["delayed"]).history_orders


class Change(Enum):
    """What may be wrong with a history."""

    STALLED = "stalled"
    LAGGING = "lagging"
    LOST = "lost"


@dataclass(frozen=True, eq=False)
class _Look:
    steps: int
    replay: Replay
    weights: Fingerprints
    rows: Mapping[Key, Row]


class LongRun:
    def __init__(self, ledger: StepLedger) -> None:
        self._ledger = ledger
        self._last: _Look | None = None
        self._since: dict[Path, tuple[int, int | None]] = {}
        """After which step each weight has had which fingerprint."""
        self._advanced: dict[Hashable, set[Path]] = {}
        """By program, the histories that each of its calls advances: those outside any branch."""
        self.called: set[Hashable] = set()
        """The programs that have run since the last look."""
        self._followed_up: set[Change] = set()
        self.moved = False
        """Whether two calls were given different weights."""
        self.accumulates = False
        self.most_casts = 1
        """Of one tensor in one call."""

    def see_program(self, program: Hashable, replay: Replay) -> None:
        survey = replay.survey
        branches = (body for node in nodes_of(survey.graph) if node.kind == "cond" for body in node.bodies)
        optional = {node for body in branches for node in nodes_of(body)}
        states = (state for state, cast in survey.states.items() if cast.node not in optional)
        self._advanced[program] = {replay.traced.inputs[state.history] for state in states}

    def look(self, steps: int, replay: Replay, weights: Fingerprints, state: Arrays) -> bool:
        """At what a call is given after so many steps. Returns whether probes should seek the cause of a change."""
        now = _Look(steps, replay, weights, rows_of(replay, state))
        changes = {change for _, change in self._judge(now)} - self._followed_up
        self._followed_up |= changes
        self._last, self.called = now, set()
        for path, each in weights.items():
            if self._since.setdefault(path, (steps, each))[1] != each:
                self._since[path], self.moved = (steps, each), True
        return bool(changes)

    def look_at_the_end(self, steps: int, replay: Replay, weights: Fingerprints, state: Arrays) -> None:
        """At what the latest call returned. No probe can follow."""
        if (last := self._last) is None:
            return
        for key, change in self._judge(_Look(steps, replay, weights, rows_of(replay, state)), last_word=True):
            if change is Change.LAGGING:
                self._doubt(replay, key, f"advanced in under half of the steps after step {last.steps}")

    def has_changed(self, weights: Fingerprints) -> bool:
        return any(self._since.get(path, (0, each))[1] != each for path, each in weights.items())

    def require_movement(self, trained: Mapping[Path, str]) -> None:
        """Of these weights, by their layers, unless all others rest too, as while gradients are accumulated."""
        latest = max((since for since, _ in self._since.values()), default=0)
        for path, layer in trained.items():
            if latest - (since := self._since[path][0]) >= STEPS_TO_LEAVE_GRID:
                doubt = f"{layer} gets a gradient but is as it was at step {since + 1}"
                cure = "if it is frozen on purpose, pass it through jax.lax.stop_gradient"
                self._ledger.remarks.setdefault("masters", (Status.INCONCLUSIVE, f"{doubt}; {cure}"))

    def _judge(self, now: _Look, *, last_word: bool = False) -> Iterator[tuple[Key, Change]]:
        ledger, last, replay = self._ledger, self._last, now.replay
        for (state, _), row in now.rows.items():
            if not np.isfinite(row.history).all():
                cast = replay.survey.states[state]
                harm = f"the amax history of {cast.layer} {cast.role} holds NaN or infinity after step {now.steps}"
                cure = "its scale is stuck until that leaves, so keep the old FP8 state when a step is skipped"
                ledger.remarks.setdefault("overflow", (Status.WARN, f"{harm}: {cure}"))
        if last is None or now.steps <= last.steps:
            return
        if not self.has_changed(now.weights):
            if now.steps - (since := max((at for at, _ in self._since.values()), default=0)) >= LONGEST_REST:
                doubt = f"no weight changed from step {since + 1} to step {now.steps}, so nothing was trained"
                ledger.remarks.setdefault("masters", (Status.INCONCLUSIVE, doubt))
            return
        # A few steps in a row may overflow, and rightly leave the state alone.
        if (gap := now.steps - last.steps) < STEPS_TO_LEAVE_GRID or last.replay.state != replay.state:
            return
        for key in filter(last.rows.__contains__, now.rows):
            old, new = last.rows[key].history, now.rows[key].history
            if any(replay.traced.inputs[key[0].history] not in self._advanced.get(each, ()) for each in self.called):
                continue
            least = 1 if self.accumulates else gap * (0.5 if last_word else LAGGING)
            change = change_of(old, new, least, gap, gap * self.most_casts)
            # A full history that is as it was may also come from data that repeat.
            if change is Change.STALLED and not old.all():
                cast, text = replay.survey.states[key[0]], f"has the amax history that it had after step {last.steps}"
                ledger.note("scales", cast.layer, cast.role, f"{text}: the old scales are kept; {OVERWRITE}", now.steps)
            elif change is Change.LOST:
                self._doubt(replay, key, f"lost its entries between steps {last.steps + 1} and {now.steps}")
            if change:
                yield key, change

    def _doubt(self, replay: Replay, key: Key, text: str) -> None:
        cast, cure = replay.survey.states[key[0]], "carry the FP8 state through every step and restore"
        doubt = f"the amax history of {cast.layer} {cast.role} {text}; {cure}"
        self._ledger.remarks.setdefault("scales", (Status.INCONCLUSIVE, doubt))


def change_of(old: Floats, new: Floats, least: float, usual: int, most: int) -> Change | None:
    """Of a history that should have taken from `least` to `most` new entries."""
    if np.ptp(old) == 0 or not np.isfinite(old).all():
        return None
    if np.array_equal(old, new):
        return Change.STALLED
    if most >= len(old):
        return None
    play, pairs = RECOPIED * np.abs(old).max(), [(order(old), order(new)) for order in ORDERS]
    for count in (usual, *range(most, 0, -1)):
        if any((np.abs(after[:-count] - before[count:]) <= play).all() for before, after in pairs):
            return Change.LAGGING if count < least else None
    for before, after in pairs:
        mark = np.trim_zeros(before[most:], "f")[:MARK]
        if np.count_nonzero(mark) == MARK and (np.abs(sliding_window_view(after, MARK) - mark) <= play).all(1).any():
            return None
    return Change.LOST
