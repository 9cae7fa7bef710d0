"""Imports run one way, and the light commands stay light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from fp8gate.pipelines.cli.entry import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
SERVICES = {"prefect", "mlflow", "hydra", "omegaconf"}
FORBIDDEN = {
    "kernels": SERVICES | {"fp8gate.conf", "fp8gate.validation", "fp8gate.stages", "fp8gate.pipelines"},
    "validation": SERVICES | {"torch", "fp8gate.conf", "fp8gate.kernels", "fp8gate.stages", "fp8gate.pipelines"},
    "conf": SERVICES | {"torch", "fp8gate.stages", "fp8gate.pipelines"},
    "stages": {"prefect", "mlflow", "fp8gate.pipelines"},
}


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this test"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def breaches(source, forbidden):
    return [name for name in imported(source) if any(f"{name}.".startswith(f"{each}.") for each in forbidden)]


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    assert {str(file): found for file in files if (found := breaches(file.read_text(), FORBIDDEN[folder]))} == {}


def test_an_import_inside_a_function_is_seen():
    source = "def f():\n    from fp8gate import pipelines\n    import mlflow.entities"
    assert breaches(source, FORBIDDEN["stages"]) == ["fp8gate.pipelines", "mlflow.entities"]


def test_help_loads_no_heavy_library():
    script = f"""
import contextlib, sys
from fp8gate.pipelines.cli import main
for arguments in [["--help"], *([name, "--help"] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main(arguments)
heavy = ("torch", "prefect", "mlflow", "hydra", "scipy", "matplotlib")
print("loaded", [name for name in heavy if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.count("usage: fp8gate") == len(COMMANDS) + 1
    assert done.stdout.endswith("loaded []\n")


def test_the_checkout_does_not_hide_hugging_faces_kernels_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
