import json

import pytest

from fp8gate.kernels.backends import BACKENDS
from fp8gate.kernels.recipes import RECIPES
from fp8gate.pipelines.cli import main
from fp8gate.pipelines.doctor import backend_trials, diagnosis
from fp8gate.pipelines.doctor.backend_trials import BackendTrial, try_backend

CPU = {"name": "a CPU", "architecture": "avx2"}
HEALTHY = BackendTrial(CPU, recipes=dict.fromkeys(RECIPES, ("emulated", "")))


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

    def run(others=HEALTHY, **trials):
        monkeypatch.setattr(backend_trials, "try_backend", lambda name, _: trials.get(name, others))
        return main(["doctor", "--json", "out.json"]), json.loads((tmp_path / "out.json").read_text())

    return run


def test_every_backend_is_tried():
    assert list(backend_trials.LIBRARIES) == list(BACKENDS)


def test_the_emulated_backend_really_runs_every_recipe():
    trial = try_backend("emulated", "fnuz")
    assert [diagnosis.state_of(trial, name)[0] for name in RECIPES] == ["emulated"] * len(RECIPES)
    assert "torch" in trial.versions


def test_a_library_that_kills_its_process_is_reported(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os, sys\nprint('bad build', file=sys.stderr)\nos.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    state, why = diagnosis.state_of(try_backend("native", "ocp"), "delayed")
    assert state == "broken"
    assert "killed" in why
    assert why.endswith("bad build")


@pytest.mark.parametrize(
    ("trial", "state", "cure"),
    [
        (BackendTrial(CPU, installed=False, problem="ModuleNotFoundError"), "missing", "--no-build-isolation"),
        (
            BackendTrial(CPU, problem="OSError: undefined symbol: cublasLtSomething"),
            "broken",
            "Transformer Engine 2.12",
        ),
        (BackendTrial(CPU, problem="CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED"), "broken", "set CUDNN_HOME"),
        (BackendTrial(CPU, problem="ImportError: undefined symbol: _ZN3c10"), "broken", "built for another torch"),
    ],
)
def test_each_trap_has_its_cure(doctor, capsys, tmp_path, trial, state, cure):
    code, report = doctor(te=trial)
    assert code == 0
    assert [each["details"]["state"] for each in report["findings"] if each["check"] == "te"] == [state] * len(RECIPES)
    assert capsys.readouterr().out.count(cure) == 1
    assert not (tmp_path / "home").exists()


def test_two_cudnns_are_a_warning_until_one_is_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnosis, "_torchs_cudnn", lambda: tmp_path)
    monkeypatch.setattr("ctypes.util.find_library", lambda _: "libcudnn.so.9")
    monkeypatch.delenv("CUDNN_HOME", raising=False)
    (finding,) = diagnosis.cudnn_findings(HEALTHY)
    assert finding.message.endswith(f"set CUDNN_HOME={tmp_path}")
    monkeypatch.setenv("CUDNN_HOME", str(tmp_path))
    assert not list(diagnosis.cudnn_findings(HEALTHY))


def test_a_machine_without_torch_does_not_pass(doctor):
    code, report = doctor(others=BackendTrial(problem="its process exited with code 1"))
    assert code == 2
    assert report["errors"][0].startswith("torch does not load")


def test_a_home_that_cannot_be_made_does_not_pass(doctor, tmp_path):
    (tmp_path / "home").write_text("a file")
    code, report = doctor()
    assert code == 2
    assert "set FP8GATE_HOME" in report["errors"][0]


def test_a_store_that_cannot_be_opened_does_not_pass_or_show_its_password(doctor, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nosuchscheme://me:hunter2@/runs")
    code, report = doctor()
    assert code == 2
    assert report["errors"][0].startswith("MLflow at nosuchscheme://***@")
    assert "hunter2" not in capsys.readouterr().out + json.dumps(report)


@pytest.mark.parametrize(("version", "warns"), [("2.9.0", 0), ("2.21.1+abc", 0), ("2.22.0.dev0", 1), ("3.0", 1)])
def test_a_transformer_engine_newer_than_any_tested_warns(version, warns):
    assert len(list(diagnosis.version_findings({"transformer_engine": version}))) == warns
    assert not list(diagnosis.version_findings({}))
