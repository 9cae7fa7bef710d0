"""The work around a probed call: the replay before it, and the look at its state and weights after it."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax

from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.training.attach_jax.checks.compiled import hardware_outcome
from fp8gate.stages.training.attach_jax.checks.layers import audit, judge_arithmetic
from fp8gate.stages.training.attach_jax.checks.long_run import LongRun
from fp8gate.stages.training.attach_jax.checks.recipes import JaxRecipe
from fp8gate.stages.training.attach_jax.checks.state_window import Complaint, StateWindow
from fp8gate.stages.training.attach_jax.checks.step_ledger import StepLedger
from fp8gate.stages.training.attach_jax.program.casts import Cast
from fp8gate.stages.training.attach_jax.program.gemms import Gemm
from fp8gate.stages.training.attach_jax.program.leaves import Path
from fp8gate.stages.training.attach_jax.replay.replay import Replay, fetch, fingerprints
from fp8gate.stages.training.attach_jax.tracing import Traced
from fp8gate.stages.training.probes.ledger import LAYERS_NAMED
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.findings import Status
from fp8gate.validation.wording import some

MOST_ACCUMULATED = 64
"""Calls in a row that are probed while the weights wait for their update."""
PRIMED = 5
"""Amaxes after which a history follows its tensor. A gradient's first few miss what later layers flushed to zero."""
REPLAYS_KEPT = 8
FOLLOW_UP = 4
"""Calls in a row that are probed when a look finds that a history has not kept pace."""


class Probes:
    def __init__(self, ledger: StepLedger) -> None:
        self._ledger = ledger
        self._replays: dict[Hashable, Replay] = {}
        self.replay: Replay | None = None
        """That of the latest probe."""
        self.devices: list[Any] = jax.local_devices()[:1]
        self.window: StateWindow | None = None
        self._replayed: dict[Path, Any] = {}
        self._run = LongRun(ledger)
        self.wanted_until = 0
        """The last of the steps that are to be probed out of turn."""
        self._makes_new_weights = False
        self._discarded = 0
        """Probed calls in a row whose results the loop did not go on from."""
        self._held: list[Complaint] | None = None
        """About an update that took several calls, until the next shows whether they were accumulated or skipped."""
        self._waits_each_time = False
        self._spoilt_gradient: str | None = None
        self._first_fp8_step: int | None = None
        self._state_judged: dict[str, bool] = {}
        self._compiled: set[Replay] = set()
        self._branches: dict[tuple[str, int], bool] = {}
        """By FP8 GEMM, whether a probe saw it run. One in a `lax.cond` need not."""

    @property
    def unseen_branches(self) -> list[str]:
        return list(dict.fromkeys(layer for (layer, _), seen in self._branches.items() if not seen))

    def replay_of(self, traced: Traced) -> Replay:
        if (key := traced.identity()) not in self._replays:
            if len(self._replays) == REPLAYS_KEPT:
                self._compiled.discard(self._replays.pop(next(iter(self._replays))))
            self._replays[key] = Replay(traced, degraded=self._ledger.order.degrade)
        return self._replays[key]

    def settle(self, inputs: Mapping[Path, Any]) -> None:
        """Judges the state that follows a probed call. The window stays open if nothing has been updated yet."""
        window, self.window = self.window, None
        if window is None or any(path not in inputs for path in (*window.replay.state, *window.weights)):
            return
        given = fetch({path: inputs[path] for path in window.replay.state})
        weights = fingerprints({path: inputs[path] for path in window.weights})
        moved = weights != window.weights
        self._run.moved |= moved
        if any(weights.get(path, each) != each for path, each in window.returned.items()):
            # After a call to warm up, or a return to a checkpoint. A loop that always does this is judged.
            self._discarded += 1
            if self._discarded == 1:
                self.wanted_until = max(self.wanted_until, self._ledger.step)
            if self._discarded == 1 or (not moved and window.is_unchanged(given)):
                return
        elif not moved and window.is_unchanged(given):
            self._run.accumulates = True
            self.window = window if window.calls < MOST_ACCUMULATED and window.replay.state else None
            return
        else:
            self._discarded = 0
        complaints = list(window.judge_next(given, whole=not self._run.accumulates))
        if self._held is not None:
            self._run.accumulates = self._waits_each_time = window.calls > 1
            complaints, self._held = (self._held if self._waits_each_time else []) + complaints, None
        elif window.calls > 1 and not self._waits_each_time:
            complaints, self._held = [], complaints
            self.wanted_until = max(self.wanted_until, self._ledger.step)
        self._enter(window, complaints)

    def look(self, inputs: Mapping[Path, Any]) -> None:
        """At the weights and the state that a call is given between probes."""
        if (replay := self.replay) and all(path in inputs for path in (*replay.state, *replay.weights)):
            self._look(replay, inputs)

    def count_call(self, program: Hashable) -> None:
        self._run.called.add(program)

    def before(self, program: Hashable, traced: Traced, inputs: Mapping[Path, Any], hlo: Callable[[], str]) -> None:
        ledger, replay = self._ledger, self.replay_of(traced)
        self.replay, self._replayed = replay, {}
        held = (each.sharding.device_set for each in inputs.values() if isinstance(each, jax.Array))
        self.devices = sorted(set[Any]().union(*held), key=lambda device: device.id) or self.devices
        sampled, self._replayed = replay.run(inputs, len(ledger.steps))
        gemms = audit(ledger, replay.survey, sampled)
        for each in replay.miswired:
            if each.certain:
                ledger.note_unless_accepted("gradients", each.layer, each.kind, each.text)
            else:
                ledger.not_judged(each.layer, f"its {each.kind} {each.text}")
        self._run.see_program(program, replay)
        weights, state = self._look(replay, inputs)
        wgrads = {replay.traced.inputs[g.weight]: g.layer for g in gemms if g.kind == "wgrad" and g.weight is not None}
        self._run.require_movement({path: layer for path, layer in wgrads.items() if path in replay.trained_weights})
        if self.window is None or not self.window.fits(replay):
            recipe = ledger.recipe if ledger.recipe and ledger.recipe.history else RECIPES["delayed"]
            self.window = StateWindow(replay, JaxRecipe(recipe=recipe), state, weights)
        window = self.window
        if ledger.order.precision != BASELINE:
            for place, gemm in enumerate(each for each in replay.survey.gemms if each.in_fp8):
                self._branches[gemm.layer, place] = self._branches.get((gemm.layer, place), False) or gemm in gemms
        if not gemms:
            return
        for cast in replay.in_gradient_norm:
            leak = "its amax history is summed into a norm that the update uses; clip the weights' gradients alone"
            ledger.note("scales", cast.layer, cast.role, leak)
        first = self._first_fp8_step = self._first_fp8_step or ledger.step

        def is_unprimed(cast: Cast) -> bool:
            return bool(cast.state and (ledger.step < first + PRIMED or window.is_young(cast.state, PRIMED)))

        for cast in (cast for gemm in gemms for cast in gemm.casts if cast.state):
            self._state_judged.setdefault(f"{cast.layer} {cast.role}", False)
        self._enter(window, window.add(replay, sampled))
        self._run.most_casts = max(self._run.most_casts, window.most_casts)
        judge_arithmetic(ledger, gemms, sampled, self.devices, is_unprimed)
        if self.devices[0].platform != "gpu":
            ledger.emulated = True
        elif replay not in self._compiled:
            self._compiled.add(replay)
            self._read_compiled(hlo(), [gemm for gemm in replay.survey.gemms if gemm.in_fp8])

    def after(self, results: Mapping[Path, Any]) -> None:
        if (window := self.window) is None or self.replay is None:
            return
        state = fetch(self.replay.carried(results, self.replay.state))
        weights = self._new_weights(self.replay, results)
        if moved := any(window.weights.get(path) != each for path, each in weights.items()):
            self._makes_new_weights, window.returned = True, weights
        if moved or not window.is_unchanged(state):
            self._enter(window, window.judge_results(self._replayed, state, whole=not self._run.accumulates))

    def look_at_results(self, results: Mapping[Path, Any], steps: int) -> None:
        """Of the latest call, for a report."""
        if (replay := self.replay) is None or any(path not in results for path in replay.returned.values()):
            return
        weights, state = self._new_weights(replay, results), _alive(replay.carried(results, replay.state))
        if weights:
            self._makes_new_weights |= self._run.has_changed(weights)
            self._run.look_at_the_end(steps, replay, weights, fetch(state))
        elif not replay.updated_weights:
            gradients = fingerprints(_alive(replay.carried(results, replay.weights)))
            self._spoilt_gradient = next(iter(_not_finite(replay, gradients)), None)

    def doubts(self) -> dict[str, tuple[Status, str]]:
        """By check, what keeps the steps so far from a pass."""
        found = {}
        if waiting := [name for name, judged in self._state_judged.items() if not judged]:
            cause = "no step with finite tensors was seen to update the weights and hand this state on"
            found["scales"] = Status.INCONCLUSIVE, f"not judged: {some(waiting, LAYERS_NAMED)}; {cause}"
        for cast, text in (self._held or [])[:1]:
            found["scales"] = Status.INCONCLUSIVE, f"unless a step was skipped, {cast.layer} {cast.role}, {text}"
        if unseen := self.unseen_branches:
            cause = "in a branch of lax.cond that no probe has seen run; shorten the interval"
            found["branches"] = Status.INCONCLUSIVE, f"not judged: FP8 in {some(unseen, LAYERS_NAMED)}, {cause}"
        if self._ledger.steps and not self._run.moved and (self._discarded > 1 or not self._makes_new_weights):
            cure = "give each step the last one's results, and a learning rate above zero"
            found["masters"] = Status.INCONCLUSIVE, f"no weight has changed yet; {cure}"
        if self._spoilt_gradient:
            found["finite"] = Status.INCONCLUSIVE, f"the last gradient of {self._spoilt_gradient} is NaN or infinite"
        return found

    def _enter(self, window: StateWindow, complaints: Iterable[Complaint]) -> None:
        for cast, text in complaints:
            self._ledger.note("scales", cast.layer, cast.role, text)
        for cast in window.replay.survey.casts:
            if cast.state in window.judged:
                self._state_judged[f"{cast.layer} {cast.role}"] = True
                self._ledger.passed["scales"].add(cast.layer)

    def _look(self, replay: Replay, inputs: Mapping[Path, Any]) -> tuple[dict[Path, int | None], dict[Path, Any]]:
        weights = self._finite_fingerprints(replay, {path: inputs[path] for path in replay.weights})
        state, step = fetch({path: inputs[path] for path in replay.state}), self._ledger.step
        if self._run.look(step - 1, replay, weights, state):
            self.wanted_until = step + FOLLOW_UP - 1
        return weights, state

    def _new_weights(self, replay: Replay, results: Mapping[Path, Any]) -> dict[Path, int | None]:
        return self._finite_fingerprints(replay, _alive(replay.carried(results, replay.updated_weights)))

    def _finite_fingerprints(self, replay: Replay, weights: Mapping[Path, Any]) -> dict[Path, int | None]:
        found = fingerprints(weights)
        for name in _not_finite(replay, found):
            self._ledger.note("finite", name, "weight", "holds NaN or infinity")
        return found

    def _read_compiled(self, hlo: str, gemms: list[Gemm]) -> None:
        status, message = hardware_outcome(hlo, gemms, os.environ.get("XLA_FLAGS", ""))
        self._ledger.emulated |= status is not Status.PASS
        earlier = self._ledger.remarks.get("hardware", (status, message))
        self._ledger.remarks["hardware"] = max(earlier, (status, message), key=lambda each: list(Status).index(each[0]))


def _not_finite(replay: Replay, found: Mapping[Path, int | None]) -> list[str]:
    return [replay.survey.weights[replay.traced.inputs.index(path)] for path, each in found.items() if each is None]


def _alive(arrays: Mapping[Path, Any]) -> dict[Path, Any]:
    """Without those that the loop has donated to another function."""
    return {path: each for path, each in arrays.items() if not (isinstance(each, jax.Array) and each.is_deleted())}
