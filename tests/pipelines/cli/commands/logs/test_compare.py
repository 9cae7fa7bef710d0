import json
import math
import subprocess
import sys

import numpy as np
import pytest

from fp8gate.pipelines.cli import main
from fp8gate.pipelines.tracking import tracker as tracking

STEPS = range(0, 1001, 50)


def losses(seed, gap=0.0):
    noise = np.random.default_rng(seed).normal(1, 2e-4, len(STEPS))
    return ((3 + 5 * np.exp(-np.array(STEPS) / 150)) * noise * math.exp(gap / 100)).tolist()


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for first, (side, gap) in enumerate({"bf16": 0, "fp8": 0, "worse": 1}.items()):
        (tmp_path / side).mkdir()
        for seed in range(3):
            rows = "".join(f"{step},{loss}\n" for step, loss in zip(STEPS, losses(10 * first + seed, gap), strict=True))
            (tmp_path / side / f"{seed}.csv").write_text("step,val_loss\n" + rows)


def compare(arguments):
    code = main(["compare", "--baseline", "bf16", "--json", "report.json", *arguments.split()])
    with open("report.json") as file:
        return code, json.load(file)


def test_a_pass_says_what_was_compared():
    code, report = compare("--candidate fp8 --paired --margin 0.5%")
    assert (code, report["verdict"], report["attested"]) == (0, "pass", False)
    sides = {
        key: [f"{side}/{seed}.csv" for seed in range(3)] for key, side in [("baseline", "bf16"), ("candidate", "fp8")]
    }
    assert report["comparison"] == {"metric": "val_loss", "step": 1000, "margin": 0.5, "paired": True, **sides}


@pytest.mark.parametrize(("arguments", "code"), [("worse", 1), ("worse --margin 2", 0), ("worse --margin 1", 3)])
def test_exit_codes(arguments, code):
    assert compare(f"--candidate {arguments}")[0] == code


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bf16", "same run is given twice"),
        ("absent.log", "absent.log: No such file"),
        ("fp8 --metric reward", "no values for 'reward'; its series are 'val_loss'"),
        ("fp8 --margin nan", "not a percentage"),
        ("fp8 --margin 0", "not a percentage"),
        ("fp8 --plot x.exe", ".png"),
        ("fp8 --until -1", "raise --until"),
        ("fp8 --commit HEAD", "add --record"),
        ("fp8 --record", "not a git repository"),
        ("runs:/123", "no MLflow store"),
    ],
)
def test_bad_input_gives_one_line(capsys, arguments, cause):
    assert main(["compare", "--baseline", "bf16", "--candidate", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_the_plot(tmp_path):
    assert compare("--candidate worse --plot gap.svg")[0] == 1
    assert "FAIL: val_loss" in (tmp_path / "gap.svg").read_text()


def test_a_plot_that_cannot_be_written_erases_no_failure(tmp_path):
    (tmp_path / "taken.svg").mkdir()
    assert [compare(f"--candidate {side} --plot taken.svg")[0] for side in ("fp8", "worse")] == [2, 1]


def test_nothing_heavy_is_loaded():
    script = (
        "import sys; from fp8gate.pipelines.cli import main; "
        "assert main('compare --baseline bf16 --candidate fp8'.split()) == 0; "
        "assert not {'torch', 'mlflow', 'prefect', 'hydra', 'matplotlib', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.slow
def test_mlflow_runs_are_logs():
    from mlflow.entities import Metric

    client = tracking.open_client()

    def logged(seed, values, status="FINISHED"):
        run = client.create_run("0").info.run_id
        client.log_param(run, "seed", seed)
        client.log_batch(run, [Metric("eval/loss", value, 1, step) for step, value in zip(STEPS, values, strict=True)])
        client.set_terminated(run, status)
        return f"runs:/{run}"

    healthy = " ".join(logged(seed, losses(50 + seed)) for seed in range(3))
    assert compare(f"--candidate {healthy}")[0] == 0
    assert compare(f"--candidate {healthy} {logged(3, losses(53), 'FAILED')}")[0] == 3
    for broken in (math.nan, math.inf):
        assert compare(f"--candidate {healthy} {logged(4, [*losses(54)[:-1], broken])}")[0] == 1
    assert compare("--candidate runs:/absent")[0] == 2


@pytest.mark.slow
def test_the_gate_takes_recorded_logs_only_if_its_policy_allows(tmp_path, capsys):
    git = ["git", "-C", "repo", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    (tmp_path / "repo").mkdir()
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)

    def gate(*, allow):
        policy = {"stages": ["convergence", "stability"], "allow_unattested": allow}
        (tmp_path / "policy.yaml").write_text(json.dumps(policy))
        return main(["gate", "--repo", "repo", "--profile", "smoke", "--policy", "policy.yaml"])

    record = "--record --repo repo --profile smoke"
    (tmp_path / "fp8/crashed.csv").touch()
    assert (compare(f"--candidate fp8 {record}")[0], gate(allow=True)) == (3, 3)
    (tmp_path / "fp8/crashed.csv").unlink()
    code, report = compare(f"--candidate fp8 {record} --plot gap.png")
    assert (code, gate(allow=False), gate(allow=True)) == (0, 3, 0)
    assert "it is unattested" in capsys.readouterr().out
    assert "gap.png" in [each.path for each in tracking.open_client().list_artifacts(report["run_id"])]
    assert (compare(f"--candidate worse {record}")[0], gate(allow=True)) == (1, 1)
