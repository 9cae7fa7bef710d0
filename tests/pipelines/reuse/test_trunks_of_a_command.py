"""Whole flows on a stand-in trainer that forks from what it saved."""

import json
import os
import subprocess
import sys

import pytest
import yaml

pytestmark = pytest.mark.slow

TRAINER = """
import pathlib, random, sys
precision, seed, steps, mode, trunk, at, *rest = [*sys.argv[1:], "", "", ""]
start, lost = 0, False
if mode == "resume":
    start, lost = int(at), pathlib.Path(trunk, at).read_text() != "all"
for step in at.split(",") if mode == "save" else ():
    pathlib.Path(trunk, step).write_text(rest[0])
for step in range(start + 1, int(steps) + 1):
    print(f"step {step} | loss {2 + 3 / step + random.Random(f'{seed} {precision} {step}').gauss(0, 0.002):.6f}")
print(f"step {steps} | val_loss {2 + 0.1 * lost + random.Random(seed + precision).gauss(0, 0.0001):.6f}")
"""


@pytest.fixture
def verdict(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    (repo / "train.py").write_text(TRAINER)
    engine = {
        "kind": "command",
        "command": ["{python}", "-S", "train.py", "{precision}", "{seed}", "{steps}"],
        "save": ["save", "{trunk}", "{forks}", "all"],
        "resume": ["resume", "{trunk}", "{fork}"],
    }
    settings = {"engine": engine, "recipes": ["tensorwise"], "stages": ["convergence"], "parity": {"design": "forks"}}
    (repo / "fp8gate.yaml").write_text(yaml.safe_dump(settings))

    def verdict(*overrides):
        command = [sys.executable, "-m", "fp8gate", "run", *overrides, "--json", str(report := tmp_path / "out.json")]
        environment = os.environ | {"FP8GATE_HOME": str(tmp_path / "home")}
        subprocess.run(command, cwd=repo, env=environment, capture_output=True, timeout=600)
        return json.loads(report.read_text())["verdict"]

    return verdict


def test_states_are_saved_again_when_the_arguments_that_save_them_change(verdict):
    assert verdict('engine.save=[save,"{trunk}","{forks}",weights]') == "inconclusive"
    assert verdict() == "pass"


def test_states_are_saved_again_when_one_of_their_files_is_gone(verdict, tmp_path):
    assert verdict() == "pass"
    next((tmp_path / "home" / "trunks").glob("*/*")).unlink()
    assert verdict("recipes=[rowwise]") == "pass"
