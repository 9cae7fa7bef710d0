"""Trying a backend on every recipe, in a process of its own, so that a broken library ends only that process."""

import importlib
import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.training.engines.command.run_program import Supervised
from fp8gate.validation.errors import describe_exit, explain

LIBRARIES = {"te": "transformer_engine.pytorch", "native": "torch", "torchao": "torchao.float8", "emulated": "torch"}
"""What each backend imports."""
SECONDS = 300
"""A first use may compile kernels."""
SIDE = 128
"""Of the trial layer: the least that every backend accepts."""


@dataclass
class BackendTrial:
    """What one backend did here. It is saved after each step, so a crash keeps the steps before it."""

    hardware: dict[str, str] = field(default_factory=dict)
    """Empty if torch did not load."""
    versions: dict[str, str] = field(default_factory=dict)
    installed: bool = True
    problem: str | None = None
    """Why the library does not load, or how the process ended."""
    recipes: dict[str, tuple[str, str]] = field(default_factory=dict)
    """`native`, `emulated`, `unsupported` or `broken`, and why."""


def try_backend(name: str, flavour: str) -> BackendTrial:
    with tempfile.TemporaryDirectory(prefix="fp8gate-") as folder:
        file, ending = Path(folder, "trial.json"), None
        command = [sys.executable, "-P", "-m", __name__, name, flavour, str(file)]
        process = Supervised(command, None, os.environ, log := Path(folder, "log"))
        try:
            code = process.wait(SECONDS)
        finally:
            process.stop()
        if code is None:
            ending = f"its process hung for {SECONDS} s"
        elif code:
            last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
            ending = f"its process {describe_exit(code)}: {last_words}".removesuffix(": ")
        trial = BackendTrial(**json.loads(file.read_bytes())) if file.exists() else BackendTrial()
    if len(trial.recipes) < len(RECIPES):
        trial.problem = trial.problem or ending or "its process ended early"
    return trial


def _main(name: str, flavour: str, file: Path) -> None:
    from fp8gate.stages.training import environment
    from fp8gate.validation.atomic_files import write_json

    device = environment.choose_device("auto")
    trial = BackendTrial(environment.hardware(device), environment.versions())
    write_json(file, asdict(trial))
    try:
        importlib.import_module(LIBRARIES[name])
    except Exception as error:
        trial.installed = not (isinstance(error, ModuleNotFoundError) and error.name == LIBRARIES[name].split(".")[0])
        trial.problem = explain(error)
    for recipe in RECIPES.values():
        write_json(file, asdict(trial))
        trial.recipes[recipe.name] = _train_a_step(name, replace(recipe, flavour=flavour), device)
    write_json(file, asdict(trial))


def _train_a_step(name: str, recipe: Any, device: Any) -> tuple[str, str]:
    """Opening a backend loads no kernel, so a layer is run forward and backward too."""
    import torch

    from fp8gate.kernels.backends import Unsupported, open_backend

    try:
        backend = open_backend(name, recipe, device)
        layer = backend.linear(torch.nn.Linear(SIDE, SIDE, bias=False, device=device))
        x = torch.randn(SIDE, SIDE, device=device, requires_grad=True)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"), backend.autocast():
            y = layer(x)
        y.backward(torch.randn_like(y))
        finite = x.grad is not None and bool(x.grad.isfinite().all() and y.isfinite().all())
        backend.close()
    except Unsupported as error:
        return "unsupported", " ".join(str(error).split())
    except Exception as error:
        return "broken", explain(error)
    if not finite:
        return "broken", "a layer's output or gradient is not finite"
    return "emulated" if backend.emulated else "native", ""


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
