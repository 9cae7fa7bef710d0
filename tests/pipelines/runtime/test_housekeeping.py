import os
import subprocess
import sys
import time

import pytest

from fp8gate.pipelines.cli import main
from fp8gate.pipelines.runtime.housekeeping import flow_log
from fp8gate.validation.arms import ArmWriter, Request

KEPT = [
    *("mlflow.db", "artifacts/1/report.json", "outbox/1.json", "reports/1/report.html", "results/1.json"),
    *("evidence/1/gemm.npz", "prefect/prefect.db", "logs/my-own.log", "checkpoints/my-seed1-best/weights.pt"),
]
DAYS_UNUSED = {
    "arms/bf16-seed0-aaaaaaaaaaaaaaaa/metrics.jsonl": 40,
    "outputs/bf16-seed0-x1y2_z34/train.log": 35,
    "logs/20260101-000000-7.log": 20,
    "checkpoints/blockwise-seed1-bbbbbbbbbbbbbbbb/step5-rank0.pt": 10,
    "arms/blockwise-seed0-cccccccccccccccc/metrics.jsonl": 1,
}
KILLED_FLOW = """
import os, signal
from fp8gate.pipelines.runtime.home import home
from fp8gate.pipelines.runtime.housekeeping import flow_log
from fp8gate.validation.arms import ArmWriter, Request
from fp8gate.validation.atomic_files import draft_of
(home() / "results").mkdir(parents=True)
with flow_log() as log, ArmWriter(home() / "arms/a", Request("bf16", 0, 1)), draft_of(home() / "results/a.json"):
    log.write_text("postgresql://user:secret@host/db")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def filled(home):
    for name, days in (dict.fromkeys(KEPT, 900) | DAYS_UNUSED).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(bytes(1000))
        for path in (home / name, (home / name).parent):
            os.utime(path, (time.time() - days * 86_400,) * 2)
    return home


def remaining(home):
    assert all((home / name).exists() for name in KEPT)
    return [days for name, days in DAYS_UNUSED.items() if (home / name).exists()]


@pytest.mark.parametrize(
    ("arguments", "left"),
    [
        ([], [40, 35, 20, 10, 1]),
        (["--older-than=30"], [20, 10, 1]),
        (["--max-gb=11e-6"], [10, 1]),
        (["--older-than=5", "--max-gb=13e-6"], [1]),
        (["--max-gb=0"], []),
        (["--max-gb=0", "--dry-run"], [40, 35, 20, 10, 1]),
    ],
)
def test_the_least_recently_used_goes_first_and_evidence_never(filled, capsys, arguments, left):
    assert main(["prune", *arguments]) == 0
    assert remaining(filled) == left
    assert ("never removed" in capsys.readouterr().out) == ("--max-gb=0" in arguments)


def test_an_old_arm_that_was_read_lately_stays(filled):
    os.utime(file := filled / next(iter(DAYS_UNUSED)), (time.time(), file.stat().st_mtime))
    main(["prune", "--older-than=30"])
    assert remaining(filled) == [40, 20, 10, 1]


def test_links_are_not_followed(filled, tmp_path_factory):
    (elsewhere := tmp_path_factory.mktemp("elsewhere")).joinpath("data").touch()
    for link in ("arms/bf16-seed9-dddddddddddddddd", "outputs/bf16-seed0-x1y2_z34/link", ".unfinished-link"):
        (filled / link).symlink_to(elsewhere)
    assert main(["prune", "--max-gb=0"]) == 0
    assert (remaining(filled), (elsewhere / "data").exists()) == ([], True)


def test_nothing_is_pruned_while_a_flow_runs(filled, capsys):
    with flow_log():
        assert main(["prune", "--older-than=0"]) == 2
    assert "in use by 1 flow" in capsys.readouterr().err
    assert len(remaining(filled)) == len(DAYS_UNUSED)


def test_the_next_flow_clears_up_after_a_killed_one(home):
    assert subprocess.run([sys.executable, "-c", KILLED_FLOW]).returncode == -9
    left = [*home.glob("arms/.*"), *home.glob("results/.*"), *home.glob("running/*")]
    (log,) = home.glob("logs/*")
    time.sleep(0.05)  # Files' times advance in ticks.
    with flow_log():
        assert [path.exists() for path in left] == [False] * 3
    assert log.read_text() == "postgresql://***@host/db"
    assert not any(home.glob("running/*"))


def test_a_running_flows_draft_is_no_leftover(home):
    with flow_log(), ArmWriter(home / "arms" / "a", Request("bf16", 0, 1)) as writer:
        time.sleep(0.05)
        with flow_log():
            assert writer.draft.exists()
