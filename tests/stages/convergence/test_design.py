import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.convergence import design
from fp8gate.stages.convergence.choose_design import forked_configs, judge_designs
from fp8gate.stages.convergence.judging import judge_convergence, judge_resumed
from fp8gate.stages.convergence.odds import forked_seeds_for_good_odds, judge_odds
from fp8gate.stages.training.engines.command.arguments import command_line, forking_arguments, values_for
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import Arm, Request, fork_at
from fp8gate.validation.curve import Curve
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.pairs import Pair

COMMAND = ["engine=command", "engine.command=[train,'{seed}','{precision}','{steps}']"]
FORKING = ["engine.save=['--at={forks}','{trunk}']", "engine.resume=['{trunk}/{fork}']"]
COMMIT = load_config(["profile=commit"])


def pair(seed, gap, fork=0, precision="delayed"):
    def arm(request, gap):
        losses = np.array([5, 2 * math.exp(gap / 100)])
        curves = {name: Curve(name, np.array([0, 500]), losses) for name in ("held_out/loss", "held_out/loss_in_bf16")}
        return Arm(Path(), request, {"seconds": request.own_steps, "bf16_steps": fork or 10}, curves, [])

    request = Request(precision, seed, 500, fork_at(fork) if fork else "")
    return Pair(arm(request, gap), BASELINES.setdefault(seed, arm(request.baseline, 0)))


BASELINES = {}


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        (["profile=commit"], None),
        (["profile=nightly", "engine=deepspeed"], None),
        (["profile=release", *COMMAND, *FORKING], None),
        (["profile=commit", *COMMAND], "engine.save"),
        (["profile=commit", "engine=deepspeed", "engine.launcher=[srun]"], "engine.launcher"),
        (["profile=commit", "train.bf16_warmup=0.1"], "warm-up of 50 steps"),
        (["profile=commit", "parity.forks=[0.1,0.1001,0.6]"], "too few"),
        (["profile=commit", "parity.looks=[1,3]"], "two seeds"),
    ],
)
def test_forks_are_the_default_unless_the_set_up_cannot_take_them(settings, why):
    config = load_config(settings)
    assert design.uses_forks(config) == (why is None)
    assert why is None or why in design.why_no_forks(config)


@pytest.mark.parametrize(
    "settings",
    [["parity.forks=[0.2,0.6]"], ["parity.forks=[0.2,0.1,0.6]"], ["parity.budget=0"], [*COMMAND, FORKING[0]]],
)
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(CannotJudge, match=r"forks must|budget must|resume must"):
        load_config(settings)


def test_a_trainer_is_told_where_to_save_and_resume_in_its_own_step_numbers():
    engine = load_config([*COMMAND, *FORKING, "engine.checkpoint_step=1000"]).engine

    def added(variant, steps=()):
        job = ArmJob(request=Request("bf16", 0, 500, variant), trunk=Path("/a b"), saved_steps=steps)
        values = values_for(engine, job.request, 0, Path())
        return command_line(engine, values, forking_arguments(engine, job, values))[4:]

    assert (added("", (50, 100)), added(fork_at(50))) == (["--at=1050,1100", "/a b"], ["/a b/1050"])


def test_a_budget_plans_its_looks_beforehand_and_they_share_the_risk():
    plan = load_config(["parity.budget=2", "parity.seeds=[9,1,7,30,40]"]).parity
    assert (plan.planned_looks, plan.all_looks) == ((3, 5, 10, 20, 40, 80), 6)
    assert (plan.planned_seeds[:8], len(set(plan.planned_seeds))) == ((9, 1, 7, 30, 40, 0, 2, 3), 80)


@pytest.mark.parametrize(("gap", "status"), [(0, "pass"), (-0.06, "inconclusive"), (math.nan, "inconclusive")])
def test_a_resume_that_moves_the_loss_keeps_forks_from_passing(gap, status):
    assert judge_resumed(pair(0, gap, 300, "bf16"), COMMIT.parity).status == status


def test_one_fork_that_diverges_fails_the_recipe():
    forks = [pair(seed, math.nan if (seed, at) == (1, 100) else 0, at) for seed in range(3) for at in (50, 100, 300)]
    found = judge_convergence([pair(seed, 0) for seed in range(3)], COMMIT.parity, forks)[0]
    assert (found.status, found.message.startswith("seed 1, forked after step 100 diverged")) == ("fail", True)


@pytest.mark.parametrize(
    ("quiet_from", "settings"),
    [
        (50, ["parity.design=forks", "parity.forks=[0.1,0.2,0.6]"]),
        (150, ["parity.design=forks", "parity.forks=[0.3,0.45,0.6]"]),
        (None, ["parity.design=whole"]),
    ],
)
def test_calibration_finds_where_the_noise_ends_and_the_design_that_decides_soonest(quiet_from, settings):
    rng, seeds = np.random.default_rng(0), range(12)
    steps = sorted({step for each in forked_configs(COMMIT) for step in design.fork_steps(each)})

    def gap(step):
        return rng.normal(0.1, 0.04 if step >= (quiet_from or 500) else 0.5)

    forks = [pair(seed, gap(step), step) for seed in seeds for step in steps]
    noise_end, best = judge_designs([pair(seed, gap(0)) for seed in seeds], forks, COMMIT)
    assert noise_end.value == quiet_from
    assert best.details["settings"] == settings


def test_calibration_promises_nothing_from_a_line_that_is_too_noisy_to_pass():
    # The parabola has 0.6 of the whole runs' SD, so it would seem to need far fewer seeds.
    signs, steps = [1, -1] * 6, {step for each in forked_configs(COMMIT) for step in design.fork_steps(each)}
    pairs = [pair(seed, sign) for seed, sign in enumerate(signs)]
    forks = [pair(seed, 0.6 * sign, step) for seed, sign in enumerate(signs) for step in steps]
    usual = [each for each in forks if each.candidate.request.fork in design.fork_steps(COMMIT)]
    assert judge_designs(pairs, forks, COMMIT)[1].details["settings"] == ["parity.design=whole"]
    assert judge_odds(pairs, COMMIT.parity, usual)[0].value == pytest.approx(np.std(signs, ddof=1))


def test_calibration_counts_the_whole_runs_that_quiet_forks_still_need():
    signs, steps = [1, -1] * 6, {step for each in forked_configs(COMMIT) for step in design.fork_steps(each)}
    pairs = [pair(seed, 2 * sign) for seed, sign in enumerate(signs)]
    forks = [pair(seed, 0.01 * sign, step) for seed, sign in enumerate(signs) for step in steps]
    usual = [each for each in forks if each.candidate.request.fork in design.fork_steps(COMMIT)]
    _, odds, cost = judge_odds(pairs, COMMIT.parity, usual)
    assert odds.details["largest_sd"] < odds.value < 0.5

    def passes(seeds):
        runs = np.random.default_rng(0).normal(0, 2 * np.std(signs, ddof=1), (4000, seeds))
        upper = runs.mean(axis=1) + stats.t.ppf(1 - 0.03 / 4, seeds - 1) * stats.sem(runs, axis=1)
        return np.mean(upper < 0.5 + 0.5 * 16 / seeds)

    assert passes(cost.value) == pytest.approx(0.9, abs=0.02)
    assert judge_designs(pairs, forks, COMMIT)[1].details["seeds"] >= cost.value


def test_calibration_promises_nothing_if_the_whole_runs_are_over_the_margin():
    signs = [1, -1] * 6
    pairs = [pair(seed, 0.76 + 0.7 * sign) for seed, sign in enumerate(signs)]
    forks = [pair(seed, 0.01 * sign, at) for seed, sign in enumerate(signs) for at in design.fork_steps(COMMIT)]
    noise, odds, cost = judge_odds(pairs, COMMIT.parity, forks)
    assert (noise.details["gap"], odds.value < 0.01, cost.value) == (pytest.approx(0.76), True, None)


def test_the_seeds_for_good_odds_suit_the_forks_and_a_ceiling_that_has_fallen_by_then():
    rng, seeds = np.random.default_rng(0), forked_seeds_for_good_odds(0.2, 0.5, margin=0.5, gap=0.4, risk=0.01)
    forks, whole = (rng.normal(0.4, sd, (4000, seeds)) for sd in (0.2, 0.5))
    upper = [runs.mean(axis=1) + stats.t.ppf(0.99, seeds - 1) * stats.sem(runs, axis=1) for runs in (forks, whole)]
    assert np.mean((upper[0] < 0.5) & (upper[1] < 0.5 + 8 / seeds)) == pytest.approx(0.9, abs=0.02)


def test_calibration_keeps_the_forks_gap_if_noise_explains_a_mean_over_the_margin():
    signs = [1, -1] * 2
    pairs = [pair(seed, 0.55 + sign) for seed, sign in enumerate(signs)]
    forks = [pair(seed, 0.01 * sign, at) for seed, sign in enumerate(signs) for at in design.fork_steps(COMMIT)]
    assert judge_odds(pairs, COMMIT.parity, forks)[0].details["gap"] == pytest.approx(0, abs=1e-9)
