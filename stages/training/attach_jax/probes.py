"""The work around a probed call: the replay before it, and the look at its state and weights after it."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax

from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.training.attach_jax.checks.compiled import hardware_outcome
from fp8gate.stages.training.attach_jax.checks.layers import audit, judge_arithmetic
from fp8gate.stages.training.attach_jax.checks.recipes import JaxRecipe
from fp8gate.stages.training.attach_jax.checks.state_window import Complaint, StateWindow
from fp8gate.stages.training.attach_jax.checks.step_ledger import StepLedger
from fp8gate.stages.training.attach_jax.program.casts import Cast
from fp8gate.stages.training.attach_jax.program.gemms import Gemm
from fp8gate.stages.training.attach_jax.program.leaves import Path
from fp8gate.stages.training.attach_jax.replay.replay import Replay, fetch, fingerprints
from fp8gate.stages.training.attach_jax.tracing import Traced
from fp8gate.stages.training.probes.ledger import LAYERS_NAMED, STEPS_TO_LEAVE_GRID
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.findings import Status
from fp8gate.validation.wording import some

MOST_ACCUMULATED = 64
"""Calls in a row that are probed while the weights wait for their update."""
PRIMED = 5
"""Amaxes after which a history follows its tensor. A gradient's first few miss what later layers flushed to zero."""
REPLAYS_KEPT = 8


class Probes:
    def __init__(self, ledger: StepLedger) -> None:
        self._ledger = ledger
        self._replays: dict[Hashable, Replay] = {}
        self.replay: Replay | None = None
        """That of the latest probe."""
        self.devices: list[Any] = jax.local_devices()[:1]
        self.window: StateWindow | None = None
        self._replayed: dict[Path, Any] = {}
        self._accumulates = False
        self._moved = False
        self._first_fp8_step: int | None = None
        self._state_judged: dict[str, bool] = {}
        self._weights: dict[Path, tuple[int, int | None]] = {}
        """Since when each has had which fingerprint."""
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
        if fingerprints({path: inputs[path] for path in window.weights}) != window.weights:
            self._moved = True
        elif window.is_unchanged(given):
            self._accumulates = True
            self.window = window if window.calls < MOST_ACCUMULATED and window.replay.state else None
            return
        self._enter(window, window.judge_next(given, whole=not self._accumulates))

    def before(self, traced: Traced, inputs: Mapping[Path, Any], compiled_text: Callable[[], str]) -> None:
        ledger, replay = self._ledger, self.replay_of(traced)
        self.replay, self._replayed = replay, {}
        held = (each.sharding.device_set for each in inputs.values() if isinstance(each, jax.Array))
        self.devices = sorted(set[Any]().union(*held), key=lambda device: device.id) or self.devices
        sampled, self._replayed = replay.run(inputs, len(ledger.steps))
        gemms = audit(ledger, replay.survey, sampled)
        weights = self._look_at_weights(replay, {path: inputs[path] for path in replay.weights}, gemms)
        if self.window is None or self.window.replay.state != replay.state:
            recipe = ledger.recipe if ledger.recipe and ledger.recipe.history else RECIPES["delayed"]
            state = fetch({path: inputs[path] for path in replay.state})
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
        self._enter(window, window.add(sampled))
        judge_arithmetic(ledger, gemms, sampled, self.devices, is_unprimed)
        if self.devices[0].platform != "gpu":
            ledger.emulated = True
        elif replay not in self._compiled:
            self._compiled.add(replay)
            self._read_compiled(compiled_text(), [gemm for gemm in replay.survey.gemms if gemm.in_fp8])

    def after(self, results: Mapping[Path, Any]) -> None:
        if (window := self.window) is None or self.replay is None:
            return
        state = fetch(self.replay.carried(results, self.replay.state))
        weights = self.look_at_results(results)
        moved = any(window.weights.get(path) != each for path, each in weights.items())
        self._moved |= moved
        if moved or not window.is_unchanged(state):
            self._enter(window, window.judge_results(self._replayed, state, whole=not self._accumulates))

    def look_at_results(self, results: Mapping[Path, Any]) -> dict[Path, int | None]:
        """The fingerprints of the weights that a step returned, which must be finite."""
        if (replay := self.replay) is None or any(path not in results for path in replay.returned.values()):
            return {}
        updated = replay.carried(results, replay.updated_weights)
        found = fingerprints({path: each for path, each in updated.items() if not _is_deleted(each)})
        self._require_finite(replay, found)
        return found

    def doubts(self) -> dict[str, tuple[Status, str]]:
        """By check, what keeps the steps so far from a pass."""
        found = {}
        if waiting := [name for name, judged in self._state_judged.items() if not judged]:
            cause = "no step with finite tensors was seen to update the weights and hand this state on"
            found["scales"] = Status.INCONCLUSIVE, f"not judged: {some(waiting, LAYERS_NAMED)}; {cause}"
        if unseen := self.unseen_branches:
            cause = "in a branch of lax.cond that no probe has seen run; shorten the interval"
            found["branches"] = Status.INCONCLUSIVE, f"not judged: FP8 in {some(unseen, LAYERS_NAMED)}, {cause}"
        if self._accumulates and not self._moved:
            found["masters"] = Status.INCONCLUSIVE, "no weight has changed yet; give each step the last one's results"
        return found

    def _enter(self, window: StateWindow, complaints: Iterable[Complaint]) -> None:
        for cast, text in complaints:
            self._ledger.note("scales", cast.layer, cast.role, text)
        for cast in window.replay.survey.casts:
            if cast.state in window.judged:
                self._state_judged[f"{cast.layer} {cast.role}"] = True
                self._ledger.passed["scales"].add(cast.layer)

    def _look_at_weights(self, replay: Replay, arrays: Mapping[Path, Any], gemms: list[Gemm]) -> dict[Path, int | None]:
        ledger, weights = self._ledger, fingerprints(arrays)
        self._require_finite(replay, weights)
        patience = MOST_ACCUMULATED if self._accumulates else STEPS_TO_LEAVE_GRID
        trained = {
            replay.traced.inputs[at]: g.layer for g in gemms if g.kind == "wgrad" and (at := g.weight) is not None
        }
        for path, now in weights.items():
            since, before = self._weights.setdefault(path, (ledger.step, now))
            if now != before:
                self._weights[path], self._moved = (ledger.step, now), True
            elif path in trained and ledger.step - since >= patience and path in replay.trained_weights:
                doubt = f"{trained[path]} gets a gradient but is as it was at step {since}"
                cure = "if it is frozen on purpose, pass it through jax.lax.stop_gradient"
                ledger.remarks.setdefault("masters", (Status.INCONCLUSIVE, f"{doubt}; {cure}"))
        return weights

    def _require_finite(self, replay: Replay, weights: Mapping[Path, int | None]) -> None:
        for path in (path for path, each in weights.items() if each is None):
            name = replay.survey.weights[replay.traced.inputs.index(path)]
            self._ledger.note("finite", name, "weight", "holds NaN or infinity")

    def _read_compiled(self, hlo: str, gemms: list[Gemm]) -> None:
        status, message = hardware_outcome(hlo, gemms, os.environ.get("XLA_FLAGS", ""))
        self._ledger.emulated |= status is not Status.PASS
        earlier = self._ledger.remarks.get("hardware", (status, message))
        self._ledger.remarks["hardware"] = max(earlier, (status, message), key=lambda each: list(Status).index(each[0]))


def _is_deleted(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.is_deleted()
