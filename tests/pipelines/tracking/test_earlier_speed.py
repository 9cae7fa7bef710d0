"""The slow-down gate, against a real repository and MLflow store."""

import subprocess
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy import stats

from fp8gate.conf.schema import ThroughputConfig
from fp8gate.pipelines.tracking import earlier_speed
from fp8gate.pipelines.tracking.tracker import Tracker
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.rules.speed import Timing, judge_slowdown

GATED = ThroughputConfig(rounds=3, steps=1, least_speedup=None, most_slowdown=5.0)
UNGATED = replace(GATED, most_slowdown=None)
JITTER = np.array([0.999, 1.0, 1.001, 1.0, 0.9995])


def test_the_interval_is_welchs():
    now, then = np.random.default_rng(0).lognormal([[0.1], [0]], [[0.05], [0.01]], (2, 7))
    expected = stats.ttest_ind(100 * np.log(now), 100 * np.log(then[:4]), equal_var=False).confidence_interval(0.98)
    got = Timing.of(now).since(Timing.of(then[:4]))
    assert (got.lower, got.upper) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("own", "in_bf16", "emulated", "status", "words"),
    [
        (1.04, 1.0, False, "pass", "+4.0%"),
        (1.05, 1.0, False, "inconclusive", "more throughput.rounds"),
        (1.06, 1.0, False, "fail", "the FP8 path"),
        (1.06, 1.06, False, "fail", "the machine or shared code"),
        (2.00, 1.0, True, "warn", "emulated"),
    ],
)
def test_the_rule(own, in_bf16, emulated, status, words):
    changes = (Timing.of(each * JITTER).since(Timing.of(JITTER)) for each in (own, in_bf16))
    finding = judge_slowdown("blockwise", *changes, 5.0, source="then", emulated=emulated)
    assert (finding.status, words in finding.message) == (status, True)


@pytest.mark.slow
def test_each_commit_is_held_to_the_nearest_sound_ancestor_that_is_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

    def git(*words):
        command = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    git("init")
    ids = [git("commit", "--allow-empty", "-m", str(each)) + git("rev-parse", "HEAD") for each in range(5)]
    ids = [each[-40:] for each in ids]

    def flow(commit, seconds, settings=GATED, timed=(), **changes):
        usual = {"dirty": False, "hardware": {"name": "H100"}, "backends": {"blockwise": "native"}, "workload": "w"}
        evidence = Evidence(profile="commit", commit=ids[commit], **usual | changes)
        findings = [
            Finding(
                "throughput", "speed", name, Status.PASS, "", details=asdict(Timing.of(each * JITTER)) | dict(timed)
            )
            for name, each in (("bf16", 2.0), ("blockwise", seconds))
        ]
        found = earlier_speed.judge(evidence, findings, settings, tmp_path)
        Tracker(evidence, {}).finish(Report(findings + found))
        against = [index for each in found for index, commit in enumerate(ids) if commit[:10] in each.message]
        return Report(findings + found).verdict, *against

    assert flow(0, 1.0) == ("inconclusive",)
    for changes in ({"hardware": {"name": "H200"}}, {"backends": {"blockwise": "te"}}, {"workload": "x"}):
        assert flow(1, 9.0, **changes) == ("inconclusive",)
    assert flow(1, 9.0, timed={"step_key": 7.0}) == ("inconclusive",)
    assert flow(1, 9.0, UNGATED, dirty=True) == flow(4, 9.0, UNGATED) == ("pass",)
    assert flow(2, 1.2) == flow(3, 1.2) == ("fail", 0)
    assert flow(2, 1.2, UNGATED) == ("pass",)
    assert flow(3, 1.24) == ("pass", 2)
    assert flow(3, 1.4, dirty=True) == ("fail", 3)
    assert flow(3, 1.24, replace(GATED, since="HEAD~4")) == ("fail", 0)
    with pytest.raises(CannotJudge, match="no commit 'nowhere'"):
        flow(3, 1.0, replace(GATED, since="nowhere"))
