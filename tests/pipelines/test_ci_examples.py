import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fp8gate.pipelines.cli.entry import parse

FOLDER = Path(__file__).resolve().parents[2] / "examples" / "ci"
SCHEMAS = {"github-actions.yml": "vendor.github-workflows", "gitlab-ci.yml": "vendor.gitlab-ci"}


@pytest.mark.parametrize("name", SCHEMAS)
def test_an_example_fits_its_services_schema(name):
    pytest.importorskip("check_jsonschema")
    subprocess.run(
        [sys.executable, "-m", "check_jsonschema", "--builtin-schema", SCHEMAS[name], FOLDER / name], check=True
    )


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on the PATH")
def test_actionlint_accepts_the_workflow():
    subprocess.run(["actionlint", FOLDER / "github-actions.yml"], check=True)


@pytest.mark.parametrize("name", SCHEMAS)
def test_its_commands_are_ones_that_fp8gate_takes(name):
    lines = re.findall(r"(?m)^ +(?:run: |- )?fp8gate ([^|\n]+)", (FOLDER / name).read_text())
    assert [parse(shlex.split(line)).commit for line in lines] == ["HEAD", "HEAD"]


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize(
    ("store", "run", "gate", "green"),
    [
        ("s", 0, 0, True),
        ("s", 1, 0, True),
        ("s", 1, 1, False),
        ("s", 3, 3, False),
        ("s", 2, 0, False),
        ("", 0, 0, False),
    ],
    ids=["pass", "waived", "fail", "inconclusive", "error", "no store"],
)
def test_the_gate_decides_the_job(name, store, run, gate, green):
    loaded = yaml.safe_load((FOLDER / name).read_text())
    if "jobs" in loaded:
        script = [step["run"] for step in loaded["jobs"]["fp8gate"]["steps"] if "run" in step and "if" not in step]
    else:
        script = loaded["fp8gate"]["script"]
    stand_in = f'fp8gate() {{ if [ "$1" = run ]; then return {run}; else return {gate}; fi; }}'
    command = ["bash", "-e", "-c", "\n".join([stand_in, *script])]
    done = subprocess.run(command, env={"PATH": os.environ["PATH"], "MLFLOW_TRACKING_URI": store}, capture_output=True)
    assert (done.returncode == 0) == green
