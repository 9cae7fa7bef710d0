"""Real flows under crowding, kills, a full disk and a database that goes away."""

import contextlib
import errno
import json
import os
import random
import signal
import sqlite3
import subprocess
import time

import psutil
import pytest

from fp8gate.pipelines.tracking import history

pytestmark = pytest.mark.slow

TRAINING = "stages=[convergence]"


def gaps(report):
    return [each["details"]["gaps"] for each in report["findings"] if each["check"].startswith("parity")]


def finished_arms(home):
    return {file.parent.name: file.stat().st_mtime_ns for file in home.glob("arms/[!.]*/manifest.json")}


def until_training(flow):
    assert any(line.startswith("training") for line in flow.stderr)


def assert_intact(home):
    for file in (home / "mlflow.db", home / "prefect" / "prefect.db"):
        with contextlib.closing(sqlite3.connect(file)) as database:
            assert database.execute("pragma integrity_check").fetchall() == [("ok",)]


@pytest.fixture(scope="module")
def crowd(new_project):
    """Four flows at once on a new home."""
    project = new_project()
    project.commit_smallest()
    files = [project.folder / f"{n}.json" for n in range(4)]
    flows = [project.spawn("run", TRAINING, "--json", file) for file in files]
    return project, [project.finish(flow, file) for flow, file in zip(flows, files, strict=True)]


@pytest.fixture
def expected(crowd):
    return gaps(crowd[1][0][2])


@pytest.fixture
def project(new_project):
    project = new_project()
    project.commit_smallest()
    return project


def test_four_flows_at_once_all_finish_with_an_intact_store(crowd, expected):
    project, results = crowd
    assert [(code, gaps(report)) for code, _, report in results] == [(0, expected)] * 4, results
    assert len(expected) == 2
    assert len(finished_arms(project.home)) == 6
    assert_intact(project.home)
    with project.here():
        recorded = {each.run_id: each.evidence.verdict for each in history.flows({})}
    assert recorded == {report["mlflow_run"]: "pass" for _, _, report in results}


def test_other_seeds_are_pooled_with_the_earlier_ones(crowd, expected):
    code, output, report = crowd[0].run(TRAINING, "parity.seeds=[7]")
    (parity,) = (each["details"] for each in report["findings"] if each["check"] == "parity")
    assert (code, parity["seeds"], parity["gaps"][:3]) == (0, [0, 1, 2, 7], expected[0]), output
    assert report["config"]["parity"]["earlier_looks"] == 1
    assert [arm["seed"] for arm in report["arms"] if not arm["reused"]] == [7, 7]


def test_a_helper_module_that_hurts_both_arms_passes_parity_and_fails_the_baseline(crowd):
    project = crowd[0]
    layers = (project.repo / "my_layers.py").read_text().replace("nn.GELU()", "ACTIVATION()")
    helper = "from torch import nn\nACTIVATION = nn.Sigmoid\n"
    project.commit(**{"my_layers.py": f"{layers}\nfrom helper import ACTIVATION\n", "helper.py": helper})
    code, output, report = project.run(TRAINING)
    assert code == 1, output
    assert [each["check"] for each in report["findings"] if each["status"] == "fail"] == ["approved_baseline"]
    assert not any(arm["reused"] for arm in report["arms"])
    assert project.gate("--policy", project.policy) == 1


def test_after_ten_kills_the_verdict_is_the_same_and_no_finished_arm_is_lost(project, expected):
    """Each kill comes a random time after a landmark, so that they fall in every phase however busy the machine is."""
    home, chance, kept = project.home, random.Random(7), {}

    def new_arm():
        return len(finished_arms(home)) > len(kept)

    def flows_begun():
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(home / "mlflow.db")) as database:
            return database.execute("select count(*) from tags where key = 'fp8gate.evidence'").fetchone()[0]

    landmarks = [
        (home.exists, 3),
        (home.exists, 6),
        ((home / "mlflow.db").exists, 0.5),
        (lambda: (home / "prefect" / "prefect.db").exists(), 1),
        (flows_begun, 0.5),
        (new_arm, 0.2),
        (new_arm, 0.2),
        (home.exists, 8),
        (lambda: len(finished_arms(home)) == 6, 0.1),
        (home.exists, 8),
    ]
    for turn, (landmark, seconds) in enumerate(landmarks):
        flow = project.start(TRAINING, "--commit", "HEAD")
        project.wait_for(lambda: landmark() or flow.poll() is not None)  # noqa: B023
        time.sleep(chance.uniform(0, seconds))
        (os.killpg if turn % 2 else os.kill)(flow.pid, signal.SIGKILL)
        assert flow.wait() == -signal.SIGKILL
        assert project.left_behind() == []
        flow.communicate()
        assert kept.items() <= finished_arms(home).items()
        kept = finished_arms(home)
        assert not project.report.exists() or json.loads(project.report.read_text())["verdict"] == "error"
        if turn > 3:
            assert project.gate("--policy", project.policy) == 3
    code, output, report = project.run(TRAINING, "--commit", "HEAD")
    assert (code, gaps(report)) == (0, expected), output
    assert kept == finished_arms(home)
    assert project.gate("--policy", project.policy) == 0
    assert_intact(home)
    assert list((project.folder / "tmp").glob("fp8gate-*")) == [], "the killed flows' checkouts are swept up"


@pytest.fixture
def small_disk(project):
    project.home.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", project.home], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield project.home
    subprocess.run(["umount", "--lazy", project.home], check=True)


def test_a_full_disk_costs_no_finished_arm_and_gives_no_evidence(project, small_disk, expected):
    flow = project.start(TRAINING)
    project.wait_for(lambda: finished_arms(small_disk))
    with (small_disk / "filler").open("wb", buffering=0) as filler, pytest.raises(OSError, match=str(errno.ENOSPC)):  # noqa: PT012
        while True:
            filler.write(bytes(2**20))
    kept = finished_arms(small_disk)
    told = ""
    for line in flow.stderr:
        told += line
        if "trying again" in line:
            break
    else:
        flow.wait()
    (small_disk / "filler").unlink()
    code, output, _ = project.finish(flow)
    assert code == 2, told + output
    assert "No space left" in told + output or "disk is full" in told + output
    assert project.gate("--policy", project.policy) == 3
    code, output, report = project.run(TRAINING)
    assert (code, gaps(report)) == (0, expected), output
    assert kept.items() <= finished_arms(small_disk).items()
    assert project.gate("--policy", project.policy) == 0
    assert_intact(small_disk)


def test_a_flow_on_postgresql_outlasts_a_crash_of_the_database_and_of_a_worker(project, postgres, expected, capsys):
    project.environment["MLFLOW_TRACKING_URI"] = postgres.url
    flow = project.start(TRAINING)
    until_training(flow)
    postgres.stop()
    (worker,) = (each for each in psutil.Process(flow.pid).children() if "libtorch" in str(each.memory_maps()))
    worker.kill()
    notes = [next(line for line in flow.stderr if "trying again" in line) for _ in range(2)]
    assert "killed by SIGKILL" in notes[0]
    assert project.gate("--policy", project.policy) == 2
    postgres.start()
    code, output, report = project.finish(flow)
    assert (code, gaps(report)) == (0, expected), output
    assert project.gate("--policy", project.policy) == 0
    assert project.main("approve", "HEAD", "--reason", 'it\'s "fine"; drop table runs; --') == 0
    assert project.main("diff", "HEAD", report["mlflow_run"]) == 0
    assert not (project.home / "mlflow.db").exists()
    written = "".join(file.read_text(errors="replace") for file in project.home.rglob("*") if file.is_file())
    assert postgres.PASSWORD not in "".join([*notes, output, written, *capsys.readouterr()])
