"""Measuring one choice with the flow's own stages: first on one pair, then on the search's seeds, then on new ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from fp8gate.conf.schema import MOST_PAIRS, Config
from fp8gate.stages.convergence import design
from fp8gate.stages.convergence.judging import judge_baseline
from fp8gate.stages.paired_training import first_seeds, pair_requests, train_pairs
from fp8gate.stages.protocol import Work, open_stage
from fp8gate.stages.throughput.equal_quality import longer_baselines
from fp8gate.stages.tools.tuning.choice import Choice
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, LONG, Arm, Request
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status, Verdict
from fp8gate.validation.pairs import EVALUATIONS, Pair, breakdown
from fp8gate.validation.report.layers import read_layers
from fp8gate.validation.rules.net_speed import NET_SPEED
from fp8gate.validation.rules.parity import GROSS_GAP_PERCENT
from fp8gate.validation.stage_names import CONFORMANCE, CONVERGENCE, STABILITY, STAGES, THROUGHPUT

USUAL_BUDGET = 100
"""Whole runs."""
FIRST_SEED = 2_000_000
"""Far from a flow's seeds and from a calibration's. Each confirmation starts `MOST_PAIRS` further on."""
COARSE_ERROR = 0.25
"""Relative RMS against BF16, from which the probes warn of a layer. Healthy recipes give 0.02 to 0.1."""
OF_THE_NUMBERS = ("signal", "saturation", "underflow")
"""Checks that fail because FP8 cannot hold a layer's values. Keeping it in BF16 mends those, and hides no fault."""
OF_THE_CHOICE = ("audit", "finite")
"""Checks whose failure says nothing about the recipe's other choices: this one was not followed, or it diverged."""


class TrialWork(Work, Protocol):
    """`Work` under one choice's settings. All share the workers and the kept arms."""

    @property
    def setup(self) -> Setup: ...

    @property
    def report(self) -> Report:
        """With the errors so far."""

    @property
    def stopped(self) -> bool:
        """Whether the first baselines showed a mistake in the set-up."""


class OverBudget(Exception):
    """The next measurement would not fit."""


class Standing(StrEnum):
    UNAVAILABLE = "unavailable"
    """The backend or the model does not allow it."""
    UNTESTED = "not tested"
    """One pair showed nothing gross."""
    OPEN = "undecided"
    REJECTED = "fails"
    PASSED = "passes"
    CONFIRMED = "confirmed"


@dataclass(kw_only=True)
class Trial:
    """All that is known of one choice."""

    choice: Choice
    standing: Standing = Standing.UNTESTED
    reason: str = ""
    gross: bool = False
    """Whether one pair was enough to reject it."""
    broken: bool = False
    """Whether it crashed or computed something wrongly, which no choice of layers should hide."""
    emulated: bool = False
    fp8_share: float | None = None
    lone_gap: float | None = None
    """Of the first pair."""
    errors: dict[str, float] = field(default_factory=dict)
    """By FP8 layer, its largest error against BF16."""
    blamed: set[str] = field(default_factory=set)
    """The layers that are too coarse, or that a check of their numbers failed."""
    findings: list[Finding] = field(default_factory=list)
    speed: Finding | None = None

    @property
    def gap(self) -> Finding | None:
        """The evaluation that comes nearer to the margin."""
        gaps = (each for each in self.findings if each.check in EVALUATIONS and "upper" in each.details)
        return max(gaps, key=lambda each: each.details["upper"], default=None)

    @property
    def net_speed(self) -> Finding | None:
        return next((each for each in self.findings if each.check == NET_SPEED and each.value is not None), None)

    def see(self, arms: Sequence[Arm], findings: Iterable[Finding]) -> None:
        if readings := read_layers(arms):
            errors = zip(readings.layers, readings.grids["error"].max(axis=1).tolist(), strict=True)
            self.errors |= {layer: max(error, self.errors.get(layer, 0)) for layer, error in errors if error >= 0}
        failures = [each for each in findings if each.status is Status.FAIL and each.check in OF_THE_NUMBERS]
        self.blamed |= {layer for layer, error in self.errors.items() if error > COARSE_ERROR}
        self.blamed |= {each.details["layer"] for each in failures if each.details.get("layer") in self.errors}


class Trials:
    """Each measurement is made once. `budget` is in whole runs; kept arms count, so that a rerun chooses the same."""

    def __init__(self, config: Config, open_work: Callable[[Config], TrialWork], budget: float) -> None:
        self.config, self.budget, self._open_work = config, budget, open_work
        self.known: dict[Choice, Trial] = {}
        self.confirmations = 0
        self.confirming_seeds: list[int] = []
        self._works: dict[Choice, TrialWork] = {}
        self._confirming: list[TrialWork] = []
        self._faults: dict[str, str] = {}
        """By recipe, what it computed wrongly."""
        stability = replace(config.stability, long_steps=0, compare_warmup=False)
        self._searching = replace(
            _on_seeds(config, FIRST_SEED),
            stages=(CONVERGENCE, *[STABILITY] * (STABILITY in config.stages), THROUGHPUT),
            stability=replace(stability, ladder=replace(stability.ladder, rungs=0)),
        )

    @property
    def spent(self) -> float:
        return self._runs(arm.request for arm in _distinct(self._works.values()))

    @property
    def device_hours(self) -> float:
        """Of the search and the confirmations."""
        return sum(arm.device_hours for arm in _distinct([*self._works.values(), *self._confirming]))

    @property
    def searched_seeds(self) -> list[int]:
        return sorted({arm.request.seed for arm in _distinct(self._works.values())})

    def scout(self, choice: Choice) -> Trial:
        """One pair, for the probes' errors and the FP8 share. Only a gross gap rejects the choice."""
        if choice in self.known:
            return self.known[choice]
        if fault := self._faults.get(choice.recipe):
            return Trial(choice=choice, standing=Standing.REJECTED, reason=fault, gross=True, broken=True)
        seeds, steps = first_seeds(self._searching)[:1], self.config.train.steps
        self._require_room(choice, pair_requests([choice.recipe], seeds, steps))
        try:
            work = self._works[choice] = self._open_work(choice.applied_to(self._searching))
        except (CannotJudge, ValueError) as error:
            self.known[choice] = Trial(choice=choice, standing=Standing.UNAVAILABLE, reason=str(error), gross=True)
            return self.known[choice]
        work.say(f"Trying {choice}")
        pairs = train_pairs(work, [choice.recipe], seeds, steps).get(choice.recipe)
        _require_set_up(work)
        trial = self.known[choice] = Trial(choice=choice, emulated=choice.recipe in work.setup.emulated)
        if pairs:
            self._read_pair(trial, pairs[0])
        else:
            trial.broken, trial.reason = True, work.report.errors[0]
        if trial.reason:
            trial.standing, trial.gross = Standing.REJECTED, True
        self._note_fault(choice, pairs[0].candidate.findings if pairs else ())
        return trial

    def time(self, choice: Choice) -> None:
        trial, work = self.scout(choice), self._works[choice]
        if trial.speed is None and not trial.emulated:
            config = work.config
            if not config.engine.built_in_loop:
                self._require_room(choice, pair_requests(config.recipes, first_seeds(config), config.train.steps))
            trial.speed = _speed_in(open_stage(THROUGHPUT).judge(work, []), choice)
            _require_set_up(work)
            if trial.speed is None:
                trial.standing, trial.broken = Standing.REJECTED, True
                trial.reason = next(iter(work.report.errors), "it could not be timed")

    def test(self, choice: Choice) -> Trial:
        """The stages that judge curves, on the search's seeds and under the design that the settings name."""
        if (trial := self.scout(choice)).standing is not Standing.UNTESTED:
            return trial
        config = choice.applied_to(self._searching)
        longer = [] if trial.emulated else longer_baselines(config)

        def needs(look: int) -> list[Request]:
            return [*design.requests_for(config, {choice.recipe: look}, config.parity.planned_seeds[:look]), *longer]

        self._require_room(choice, needs(config.parity.planned_looks[0]))
        looks = tuple(look for look in config.parity.planned_looks if self._has_room(choice, needs(look)))
        work = self._works[choice] = self._open_work(replace(config, parity=replace(config.parity, looks=looks)))
        work.say(f"Testing {choice}")
        self._judge(trial, work, [name for name in config.stages if name != THROUGHPUT or not trial.emulated])
        return trial

    def confirm(self, choice: Choice) -> Trial:
        """Every stage that `run` would, on seeds that nothing has been chosen by."""
        self.confirmations += 1
        config = choice.applied_to(_on_seeds(self.config, FIRST_SEED + MOST_PAIRS * self.confirmations))
        stages = tuple(name for name in STAGES if name in (*config.stages, CONVERGENCE, THROUGHPUT))
        self._confirming.append(work := self._open_work(replace(config, stages=stages)))
        work.say(f"Confirming {choice} on new seeds")
        self._judge(trial := self.known[choice], work, stages)
        self.confirming_seeds = sorted({request.seed for request in work.arms})
        if trial.standing is Standing.PASSED:
            trial.standing = Standing.CONFIRMED
        else:
            trial.reason = f"on new seeds, {trial.reason}"
        return trial

    def _read_pair(self, trial: Trial, pair: Pair) -> None:
        learned = judge_baseline([pair.baseline], self.config.parity)[0]
        if learned.status is not Status.PASS:
            raise CannotJudge(learned.message)
        arm = pair.candidate
        trial.fp8_share = arm.manifest.get("fp8_share")
        trial.emulated |= bool(arm.manifest.get("emulated"))
        trial.see([arm], arm.findings)
        if failures := [each for each in arm.findings if each.status is Status.FAIL]:
            shown = next((each for each in failures if each.check not in OF_THE_NUMBERS), failures[0])
            trial.reason, trial.broken = shown.message, shown.check not in OF_THE_NUMBERS
        if (step := breakdown(arm)) is not None:
            trial.reason = trial.reason or f"it diverged at step {step}"
            return
        trial.lone_gap = pair.gap(HELD_OUT_LOSS)
        if not trial.lone_gap <= max(GROSS_GAP_PERCENT, 2 * self.config.parity.margin):
            trial.reason = trial.reason or f"its first pair has a gap of {trial.lone_gap:+.1f}%"

    def _judge(self, trial: Trial, work: TrialWork, stages: Sequence[str]) -> None:
        findings: list[Finding] = []
        for name in stages:
            findings += open_stage(name).judge(work, list(findings))
            _require_set_up(work)
            if (report := Report(findings, work.report.errors)).verdict is not Verdict.PASS:
                break
        trial.findings, trial.speed = findings, _speed_in(findings, trial.choice) or trial.speed
        trial.see([arm for request, arm in work.arms.items() if request.variant == "" or request.fork], findings)
        standings = {Verdict.PASS: Standing.PASSED, Verdict.INCONCLUSIVE: Standing.OPEN}
        trial.standing = standings.get(report.verdict, Standing.REJECTED)
        trial.reason = report.reason.removeprefix(f"{trial.choice.recipe}: ")
        failures = [each for each in findings if each.status is Status.FAIL and each.check not in OF_THE_NUMBERS]
        trial.broken = report.verdict is Verdict.ERROR or any(each.stage == CONFORMANCE for each in failures)
        usual = (arm for request, arm in work.arms.items() if request.variant in ("", LONG) or request.fork)
        probed = (each for arm in usual for each in arm.findings)
        self._note_fault(trial.choice, [*(each for each in findings if each.stage == CONFORMANCE), *probed])

    def _note_fault(self, choice: Choice, checks: Iterable[Finding]) -> None:
        """A wrong computation, on any seed, rules out the recipe: the search would else move that layer to BF16.

        With a GEMM in BF16 other code runs, so a fault there rules out only that choice.
        """
        failures = (each for each in checks if each.status is Status.FAIL)
        if not (fault := next((each for each in failures if each.check not in OF_THE_NUMBERS + OF_THE_CHOICE), None)):
            return
        ruled_out = [self.known[choice]]
        if not choice.gemms:
            self._faults[choice.recipe] = fault.message
            ruled_out = [each for each in self.known.values() if each.choice.recipe == choice.recipe]
        for each in ruled_out:
            each.broken, each.reason = True, fault.message
            if each.standing is not Standing.UNAVAILABLE:
                each.standing = Standing.REJECTED

    def _runs(self, requests: Iterable[Request]) -> float:
        return sum(each.own_steps for each in requests) / self.config.train.steps

    def _has_room(self, choice: Choice, requests: Iterable[Request]) -> bool:
        had = {arm.request for arm in _distinct(self._works.values()) if arm.request.precision == BASELINE}
        had |= set(self._works[choice].arms) if choice in self._works else set()
        return self.spent + self._runs(set(requests) - had) <= self.budget

    def _require_room(self, choice: Choice, requests: Iterable[Request]) -> None:
        if not self._has_room(choice, requests):
            raise OverBudget


def _on_seeds(config: Config, first: int) -> Config:
    """With the net speed-up, and without the comparison with an earlier commit, which needs evidence."""
    parity = replace(config.parity, seeds=tuple(range(first, first + config.parity.looks[-1])), budget=None)
    throughput = replace(config.throughput, equal_quality=True, most_slowdown=None, since=None)
    return replace(config, parity=parity, throughput=throughput)


def _require_set_up(work: TrialWork) -> None:
    if work.stopped:
        raise CannotJudge(work.report.errors[0])


def _speed_in(findings: Iterable[Finding], choice: Choice) -> Finding | None:
    speeds = (each for each in findings if (each.check, each.subject) == ("speed", choice.recipe))
    return next((each for each in speeds if each.value is not None and math.isfinite(each.value)), None)


def _distinct(works: Iterable[TrialWork]) -> list[Arm]:
    by_folder: dict[Path, Arm] = {arm.folder: arm for work in works for arm in work.arms.values()}
    return list(by_folder.values())
