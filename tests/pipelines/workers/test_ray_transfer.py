"""A job's trip to a node and back, without Ray."""

import pickle

import pytest

from fp8gate.pipelines.jobs.arm import train
from fp8gate.pipelines.jobs.engine import survey
from fp8gate.pipelines.reuse.trunks import Trunks
from fp8gate.pipelines.settings import load_config
from fp8gate.pipelines.workers import ray_transfer
from fp8gate.pipelines.workers.local import Relay, WorkerLost, deliver, share_gpus, without_relays
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import Request, fork_at, read_arm
from fp8gate.validation.errors import CannotJudge

JOBS = """
import json, os, signal
from fp8gate.validation.findings import Finding, Status

def work(advance, given, folder, checkpoints, stream, ending=None):
    checkpoints.mkdir(parents=True, exist_ok=True)
    resumed = (checkpoints / "last").exists()
    (checkpoints / "last").write_text("kept")
    if ending:
        os.kill(os.getpid(), getattr(signal, ending))
    advance(3)
    stream(str(folder), resumed)
    folder.mkdir(parents=True)
    (folder / "manifest.json").write_text(json.dumps([given["weights"].read_text(), str(checkpoints)]))
    print("noise", flush=True)
    return [Finding("stage", "check", "subject", Status.FAIL, f"see {folder}")]
"""


def test_files_travel_both_ways_and_checkpoints_outlive_a_lost_job(tmp_path, monkeypatch):
    (tmp_path / "travelling_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    import travelling_jobs

    home, away, heard = tmp_path / "home", tmp_path / "away", []
    (home / "arms" / "old").mkdir(parents=True)
    (weights := home / "arms" / "old" / "weights").write_text("input")
    folder, checkpoints = home / "arms" / "new", home / "checkpoints" / "new"
    args = ({"weights": weights}, folder, checkpoints, Relay(lambda *message: heard.append(message)))

    def trip(**kwargs):
        packed = ray_transfer.pack(
            travelling_jobs.work, without_relays(args), kwargs, home, home / "log", str(tmp_path / "node")
        )
        home.rename(away)
        answer = ray_transfer.run(pickle.loads(packed), lambda message: deliver(message, heard.append, args))
        assert not home.exists()
        away.rename(home)
        return ray_transfer.unpack(answer, home, home / "log")

    with pytest.raises(CannotJudge, match=f"killed by SIGABRT; see {home}/log") as crash:
        trip(ending="SIGABRT")
    assert not isinstance(crash.value, WorkerLost)
    with pytest.raises(WorkerLost):
        trip(ending="SIGKILL")
    (finding,) = trip()
    steps, (on_node, resumed) = heard
    assert (steps, resumed, on_node.startswith(str(tmp_path / "node"))) == (3, True, True)
    assert (finding.message, finding.status) == (f"see {folder}", "fail")
    assert (folder / "manifest.json").read_text() == f'["input", "{checkpoints}"]'
    assert ((checkpoints / "last").read_text(), weights.read_text()) == ("kept", "input")
    assert "noise" in (home / "log").read_text()
    assert [each for each in (tmp_path / "node").rglob("*") if each.is_file()] == []


@pytest.mark.parametrize(
    ("gpus", "each", "workers", "expected"),
    [
        ("0123", 1, None, ["0", "1", "2", "3"]),
        ("34567", 2, None, ["3,4", "5,6"]),
        ("01", 1, 3, ["0", "1", "0"]),
        ("0123", 1, 1, ["0"]),
        ("0", 2, None, ["0"]),
    ],
)
def test_each_worker_gets_the_gpus_of_one_arm(gpus, each, workers, expected):
    assert share_gpus(list(gpus), each, workers) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.address=head"], "must be auto, HOST:PORT"),
        (["cluster.scratch=/data"], "set cluster.address too"),
        (["cluster.address=auto", "+cluster.resources.GPU=2"], "leave CPU and GPU to engine.ranks"),
        (["engine=deepspeed", "engine.zero=4"], "zero must be between 1 and 3"),
        (["engine=deepspeed", "engine.address=node0"], "set engine.launcher"),
        (["stability.ladder.rungs=1"], "rungs must be between 2 and 30"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(CannotJudge, match=message):
        load_config(overrides)


@pytest.mark.slow
def test_a_baselines_state_comes_home_and_goes_out_again_with_its_fork(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FP8GATE_HOME", str(home := tmp_path / "home"))
    small = ["device=cpu", "model.layers=1", "train.steps=6", "train.batch_size=2", "train.evaluation_batches=1"]
    config = load_config([*small, "recipes=[delayed]"])
    setup, losses = survey(None, config), []
    with Trunks(home) as trunks:

        def on_a_node(job):
            arguments = (config, setup, job, folder := home / "arms" / str(len(losses)))
            packed = ray_transfer.pack(train, arguments, {}, home, home / "log", str(tmp_path / "node"))
            ray_transfer.unpack(ray_transfer.run(pickle.loads(packed), lambda message: None), home, home / "log")
            losses.append(read_arm(folder).final("held_out/loss"))
            return read_arm(folder)

        baseline = on_a_node(ArmJob(request=Request("bf16", 0, 6), trunk=trunks.new(), saved_steps=(2, 3)))
        on_a_node(ArmJob(request=Request("bf16", 0, 6, fork_at(3)), trunk=trunks.of(baseline, {2, 3}) / "3"))
    assert losses[0] == losses[1]
    assert not list((tmp_path / "node").rglob("*.pt"))
