"""The flax example through a whole flow and the gate."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fp8gate.validation.arms import read_arm

EXAMPLE = Path(__file__).parents[4] / "examples" / "flax"


@pytest.mark.slow
def test_the_example_gets_an_attested_pass_on_two_devices(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "repo")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Train"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)
    environment = os.environ | {
        "FP8GATE_HOME": str(tmp_path / "home"),
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
    }

    def fp8gate(*arguments):
        command = [sys.executable, "-m", "fp8gate", *arguments, "--json", str(tmp_path / "report.json")]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=3000)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads((tmp_path / "report.json").read_text())

    for arm in (read_arm(Path(each["folder"])) for each in fp8gate("run")["arms"]):
        assert (arm.manifest["attested"], arm.manifest["topology"]["devices"]) == (True, 2)
        assert (arm.manifest["fp8_share"] > 0.7) == (arm.request.precision == "delayed")
    assert fp8gate("gate", "--profile", "smoke")["verdict"] == "pass"
