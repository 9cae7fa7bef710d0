import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
    lines = re.findall(r"(?:run:|-) fp8gate (.+)", (FOLDER / name).read_text())
    assert [parse(shlex.split(line)).commit for line in lines] == ["HEAD", "HEAD"]
