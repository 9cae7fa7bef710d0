"""From what this machine has to findings that name the cure."""

import ctypes.util
import importlib.util
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from fp8gate.kernels.recipes import RECIPES
from fp8gate.pipelines.doctor.backend_trials import LIBRARIES, BackendTrial
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.runtime.home import home
from fp8gate.pipelines.tracking.tracker import open_client, store_exists, tracking_uri
from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status

STAGE = "doctor"
LEAST_FREE_BYTES = 2**30
NEWEST_TESTED_TE = (2, 21)
INSTALL = {
    "te": "on an NVIDIA GPU, `pip install --no-build-isolation 'transformer-engine[pytorch]'`; "
    "its torch extension may compile for 15 minutes",
    "torchao": "`pip install torchao`",
}
CURES = {
    "cublaslt": "from 2.13 on, Transformer Engine's wheels need a cuBLASLt symbol that torch 2.11's "
    "cuBLAS lacks: install Transformer Engine 2.12, or a torch with a newer cuBLAS",
    "cudnn": "set CUDNN_HOME to torch's own cuDNN, the folder nvidia/cudnn in site-packages",
    "undefined symbol": "it was built for another torch: reinstall it with --no-build-isolation --no-cache-dir",
}
"""By a word in the error; the first that matches."""


def state_of(trial: BackendTrial, recipe: str) -> tuple[str, str]:
    """`native`, `emulated`, `unsupported`, `missing` or `broken`, and why."""
    if not trial.installed:
        return "missing", "not installed"
    return ("broken", trial.problem) if trial.problem else trial.recipes[recipe]


def backend_findings(trials: Mapping[str, BackendTrial]) -> Iterator[Finding]:
    """A backend that cannot run is no fault, as long as each recipe has one that can."""
    for recipe in RECIPES:
        states = {name: state_of(trial, recipe) for name, trial in trials.items()}
        for name, (state, why) in states.items():
            status = {"native": Status.PASS, "emulated": Status.PASS, "broken": Status.WARN}.get(state, Status.SKIPPED)
            message = redact(_explain(name, state, why))
            yield Finding(STAGE, name, recipe, status, message, required=False, details={"state": state})
        if able := [name for name, (state, _) in states.items() if state in ("native", "emulated")]:
            yield Finding(STAGE, "recipe", recipe, Status.PASS, f"runs on {', '.join(able)}")
        else:
            yield Finding(STAGE, "recipe", recipe, Status.SKIPPED, "no backend runs it")


def _explain(backend: str, state: str, why: str) -> str:
    if state == "missing":
        return f"{why}; {INSTALL[backend]}"
    if state == "broken":
        reinstall = f"reinstall {LIBRARIES[backend].split('.')[0]}, or choose another backend"
        return f"{why}; {next((cure for word, cure in CURES.items() if word in why.lower()), reinstall)}"
    return why or ("runs on FP8 hardware" if state == "native" else "runs without FP8 hardware")


def version_findings(versions: Mapping[str, str]) -> Iterator[Finding]:
    """The backend and `attach` read parts of Transformer Engine that it does not promise to keep."""
    version = versions.get("transformer_engine", "")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) > NEWEST_TESTED_TE:
        tested = ".".join(map(str, NEWEST_TESTED_TE))
        message = f"{version} is newer than any that was tested; if a flow crashes in it, install {tested}"
        yield Finding(STAGE, "machine", "Transformer Engine", Status.WARN, message)


def cudnn_findings(te: BackendTrial) -> Iterator[Finding]:
    """Transformer Engine loads, and fails only in its first fused attention."""
    if not (te.installed and te.hardware) or os.environ.get("CUDNN_HOME"):
        return
    if (own := _torchs_cudnn()) and (system := ctypes.util.find_library("cudnn")):
        message = (
            f"the system's {system} lies beside torch's, so Transformer Engine's fused attention may fail with "
            f"SUBLIBRARY_LOADING_FAILED; set CUDNN_HOME={own}"
        )
        yield Finding(STAGE, "machine", "cuDNN", Status.WARN, message)


def _torchs_cudnn() -> Path | None:
    nvidia = importlib.util.find_spec("nvidia")
    folders = (Path(each, "cudnn") for each in (nvidia and nvidia.submodule_search_locations) or ())
    return next((folder for folder in folders if folder.is_dir()), None)


def check_home() -> Finding:
    """This and the checks below raise `CannotJudge` for what would stop a flow."""
    folder = home()
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise CannotJudge(f"cannot keep state in {folder}; set FP8GATE_HOME to a folder that you can write")
    free = shutil.disk_usage(existing).free
    message = f"{folder}{'' if existing == folder else ' (not made yet)'}, {free / 2**30:.1f} GiB free"
    if free < LEAST_FREE_BYTES:
        return Finding(STAGE, "machine", "home", Status.WARN, f"{message}; make room, or set FP8GATE_HOME")
    return Finding(STAGE, "machine", "home", Status.PASS, message)


def check_mlflow() -> Finding:
    if not store_exists():
        if not importlib.util.find_spec("mlflow"):
            raise CannotJudge("MLflow is not installed; `pip install mlflow`")
        return Finding(STAGE, "machine", "MLflow", Status.PASS, "no store yet; the first flow makes one in the home")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    open_client()
    return Finding(STAGE, "machine", "MLflow", Status.PASS, redact(f"{tracking_uri()} answers"))


def check_git() -> Finding:
    if not shutil.which("git"):
        return Finding(STAGE, "machine", "git", Status.WARN, "git is not installed, and the gate needs a commit")
    revision = git.working_tree(Path())
    if revision.commit and not revision.dirty:
        return Finding(STAGE, "machine", "git", Status.PASS, f"{revision}, clean")
    return Finding(STAGE, "machine", "git", Status.WARN, f"{revision}; flows run, but the gate needs a clean commit")
