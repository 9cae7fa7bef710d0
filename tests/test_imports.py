"""Imports run one way, and the light commands stay light."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from fp8gate.pipelines.cli.command_list import COMMANDS
from fp8gate.validation.stage_names import ALL_STAGES

ROOT = Path(__file__).resolve().parents[1]
SERVICES = {"prefect", "mlflow", "hydra", "omegaconf"}
FORBIDDEN = {
    "kernels": SERVICES | {"fp8gate.conf", "fp8gate.validation", "fp8gate.stages", "fp8gate.pipelines"},
    "validation": SERVICES | {"torch", "fp8gate.conf", "fp8gate.kernels", "fp8gate.stages", "fp8gate.pipelines"},
    "conf": SERVICES | {"torch", "fp8gate.stages", "fp8gate.pipelines"},
    "stages": {"prefect", "mlflow", "fp8gate.pipelines"},
}
ORDER = {
    "pipelines": [
        ["cli"],
        ["per_commit", "doctor"],
        ["*"],
        ["jobs", "tracking"],
        ["reuse", "workers"],
        ["runtime"],
    ],
    "stages": [["tools"], list(ALL_STAGES), ["*"], ["training"]],
    "validation": [["compare", "report", "gate"], ["logs", "rules", "*"]],
}
"""Inside each folder, from the top. Nothing imports from a row above its own, and no stage from another.

`*` stands for the modules that lie directly in the folder.
"""
MOST_MODULES = 15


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


def row_of(folder, name):
    name = name if (ROOT / folder / name).is_dir() else "*"
    return next(number for number, row in enumerate(ORDER[folder]) if name in row)


@pytest.mark.parametrize("folder", ORDER)
def test_imports_run_downwards_inside_a_folder(folder):
    wrong = []
    for file in (ROOT / folder).rglob("*.py"):
        own = file.relative_to(ROOT / folder).parts[0]
        for name in breaches(file.read_text(), [f"fp8gate.{folder}"]):
            other = name.split(".")[2]
            if row_of(folder, other) < row_of(folder, own) or (own != other and {own, other} <= set(ALL_STAGES)):
                wrong.append(f"{file.relative_to(ROOT)} imports {name}")
    assert wrong == []


def test_no_folder_is_a_heap():
    """`kernels` itself is left out: its modules' paths are public, so they cannot move."""
    modules = (
        file
        for folder in ("conf", "kernels", "pipelines", "stages", "validation")
        for file in (ROOT / folder).rglob("[!_]*.py")
    )
    counts = Counter(str(file.parent.relative_to(ROOT)) for file in modules)
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES and folder != "kernels"} == {}


def test_the_flows_process_loads_every_stage_without_torch():
    script = """
import sys
from fp8gate.pipelines import calibrate, flow
from fp8gate.stages.protocol import open_stage
from fp8gate.validation.stage_names import ALL_STAGES
print(len([open_stage(name) for name in ALL_STAGES]), "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == f"{len(ALL_STAGES)} False\n"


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
