"""Parity by forks in the real flow, with made-up arms."""

# ruff: noqa: F811

import functools
import shutil
from pathlib import Path

import pytest

from fp8gate.pipelines.runtime.progress import Meter
from fp8gate.stages.convergence import stage as convergence

from .test_flow_wiring import MadeUpWorkers, found, project, run  # noqa: F401

FORKS = ("parity.design=forks", "stages=[convergence,stability]")


def on_a_line(at_start, whole_noise, early_harm=0.0):
    """By seed, the gap as a function of the fork's step. Only whole runs are noisy."""

    def gap(sign, fork):
        line = at_start * (40 - (fork or 1)) / 39 + sign * 0.001
        return line if fork else line + early_harm + sign * whole_noise

    return [functools.partial(gap, sign) for sign in (1, -1, 0, 1, -1, 0, 1, -1)]


def test_forks_decide_where_whole_runs_cannot_and_share_a_cached_trunk(run, project):
    workers = MadeUpWorkers({"delayed": on_a_line(0.6, 0.3), "rowwise": on_a_line(1.05, 0.3)})
    first = run(workers, *FORKS, "recipes=[delayed]")
    parity = found(first.report, "parity")["delayed"]
    assert (first.state.name, parity.value, parity.details["runs"]) == ("Passed", pytest.approx(0.6), 3)
    assert (workers.trained("bf16"), workers.trained("delayed")) == (3 + 1, 3 * 4)
    assert "gap against the fork" in Path(first.report.extra["reports"], "report.html").read_text()

    # Each of rowwise's forks is under the margin, but the line through them ends over it.
    assert found(run(workers, *FORKS).report, "parity")["rowwise"].status == "fail"
    assert (workers.trained("bf16"), workers.trained("delayed")) == (4, 12)

    shutil.rmtree(project.home / "trunks")
    calls = workers.calls.total()
    run(workers, *FORKS)
    assert workers.calls.total() == calls
    assert run(workers, *FORKS, "recipes=[delayed,blockwise]").state.name == "Passed"
    assert (workers.trained("bf16"), workers.trained("delayed")) == (4 + 3, 12)


def test_quiet_forks_wait_until_erratic_whole_runs_exclude_twice_the_margin(run):
    outcome = run(MadeUpWorkers({"delayed": on_a_line(0.6, 0.9)}), *FORKS, "recipes=[delayed]")
    assert (outcome.state.name, len(found(outcome.report, "parity")["delayed"].details["whole_gaps"])) == ("Passed", 8)


def test_the_time_left_counts_a_whole_look_before_its_first_batch_of_seeds(run, monkeypatch):
    totals, begin = [], Meter.begin

    def noting(meter, doing):
        begin(meter, doing)
        totals.extend([meter._total] * doing.startswith("training 8 x"))

    monkeypatch.setattr(Meter, "begin", noting)
    monkeypatch.setattr(convergence, "SEEDS_AT_ONCE", 1)
    run(MadeUpWorkers({"delayed": on_a_line(0.2, 0.9, early_harm=1)}), *FORKS, "recipes=[delayed]")
    assert len(totals) >= 3
    assert len(set(totals)) == 1


def test_the_time_left_counts_baselines_that_are_trained_again_for_their_states(run, project, monkeypatch):
    meters, begin = [], Meter.begin
    monkeypatch.setattr(Meter, "begin", lambda meter, doing: (meters.append(meter), begin(meter, doing)))
    workers = MadeUpWorkers({"delayed": on_a_line(0.6, 0.9), "blockwise": on_a_line(0.6, 0.9)})
    run(workers, *FORKS, "recipes=[delayed]")
    shutil.rmtree(project.home / "trunks")
    before = workers.trained("bf16")
    run(workers, *FORKS, "recipes=[blockwise]")
    again = workers.trained("bf16") - before
    assert again >= 3
    assert meters[-1]._total == meters[0]._total + 40 * (again - before)


def test_harm_before_the_first_fork_brings_more_whole_runs_and_no_pass(run):
    outcome = run(MadeUpWorkers({"delayed": on_a_line(0.2, 0.9, early_harm=1)}), *FORKS, "recipes=[delayed]")
    parity = found(outcome.report, "parity")["delayed"]
    assert (outcome.state.name, len(parity.details["whole_gaps"])) == ("Inconclusive", 8)
    assert "parity.design=whole" in parity.message


@pytest.mark.parametrize(("whole_gap", "state"), [(0.5, "Passed"), (0.95, "Inconclusive")])
def test_a_bend_that_shows_at_the_last_look_is_settled_by_whole_runs_of_its_seeds(run, whole_gap, state):
    def gap(sign, fork):
        return {0: whole_gap + 0.3 * sign, 4: 0.45 + 0.1 * sign}.get(fork, 0.2 + 0.001 * sign)

    # Three seeds are too few to show that the first fork lies above the line.
    workers = MadeUpWorkers({"delayed": [functools.partial(gap, sign) for sign in (1, -1, 0, 1, -1, 0, 1, -1)]})
    outcome = run(workers, *FORKS, "recipes=[delayed]", "parity.looks=[3,8]")
    assert (outcome.state.name, len(found(outcome.report, "parity")["delayed"].details["whole_gaps"])) == (state, 8)
    assert workers.trained("delayed") == 8 * 4


def losing_state(whole_gap):
    """Resuming costs every fork 2%, in BF16 too."""
    noisy = [lambda fork, sign=sign: 2 + 0.001 * sign if fork else whole_gap + 0.3 * sign for sign in (1, -1, 0, 0) * 2]
    return MadeUpWorkers({"bf16": [lambda fork: 2 * bool(fork)] * 8, "delayed": noisy})


@pytest.mark.parametrize(("whole_gap", "state"), [(0.1, "Inconclusive"), (5, "Failed")])
def test_forks_from_an_incomplete_state_leave_the_verdict_to_whole_runs(run, whole_gap, state):
    outcome = run(losing_state(whole_gap), *FORKS, "recipes=[delayed]")
    assert (outcome.state.name, found(outcome.report, "forking")["bf16"].status) == (state, "inconclusive")
    assert found(outcome.report, "parity")["delayed"].value == pytest.approx(whole_gap)


def test_calibration_takes_no_odds_from_forks_of_an_incomplete_state(run):
    report = run(losing_state(0.1), *FORKS, "recipes=[delayed]", calibrating=True).report
    assert found(report, "noise")["delayed"].details["gap"] < 0.5
    assert not found(report, "design")
