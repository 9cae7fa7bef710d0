import json

import pytest

from fp8gate.pipelines.cli import main


@pytest.fixture
def inspect(tmp_path):
    def inspect(text, *arguments):
        (tmp_path / "log").write_text(text)
        code = main(["inspect", str(tmp_path / "log"), "--json", str(tmp_path / "report.json"), *arguments])
        return code, json.loads((tmp_path / "report.json").read_text())

    return inspect


def table(values, name="loss"):
    return f"step,{name}\n" + "".join(f"{step},{value}\n" for step, value in enumerate(values))


def test_the_curve_has_null_for_nan(inspect):
    code, report = inspect(table([3, 2.5, "nan"]))
    assert (code, report["curve"]) == (1, {"metric": "loss", "steps": [0, 1, 2], "values": [3, 2.5, None]})


def test_a_spike_warns(inspect, capsys):
    assert inspect(table([3] * 8 + [4, 4] + [3] * 8))[0] == 0
    assert "spikes at step 8" in capsys.readouterr().out


def test_a_short_log_is_inconclusive(inspect):
    assert inspect(table([3, 2]))[0] == 3


def test_divergence_in_the_training_loss_counts_beside_a_healthy_held_out_loss(inspect):
    code, report = inspect(table([f"3,{loss}" for loss in [3] * 8 + [9] * 3], "val_loss,loss"))
    assert (code, report["curve"]["metric"]) == (1, "val_loss")


def test_several_runs_are_listed(inspect, capsys):
    assert inspect(table(["a,3", "b,3"], "run,loss"))[0] == 2
    assert "log#b" in capsys.readouterr().err


def test_names_stay_text(inspect, capsys, tmp_path):
    name = "[bold]$\\x$\x1b[2J"
    code, report = inspect(table([3] * 9, name), "--metric", name, "--plot", str(tmp_path / "run.svg"))
    assert (code, report["curve"]["metric"]) == (0, name)
    assert "[bold]$\\x$?[2J" in capsys.readouterr().out
    assert "\x1b" not in (tmp_path / "run.svg").read_text()
