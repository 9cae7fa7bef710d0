"""Where a trainer's code comes from, and how its job is laid out."""

import functools
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from fp8gate.stages.training.probes.optimiser.rank_exchange import rank_and_count
from fp8gate.stages.training.probes.tensors import is_sharded
from fp8gate.stages.training.user_code.installed import is_generated, stand_ins

GENERATED = ("_remote_module", "__triton", "__mp_main__", "fp8gate")
"""Prefixes of modules that are written at run time, are a second name for the script, or are these checks."""
MEGATRON_AXES = ("tensor_model", "pipeline_model", "context", "expert_model", "data")


def foreign_code(sources: Mapping[str, str]) -> list[str]:
    """How the code that is loaded departs from `sources`, the judged files' digests by their paths in the tree.

    Files are matched by content, since a container may mount the tree anywhere.
    """
    digests, problems, matched = set(sources.values()), [], False
    for name, module in list(sys.modules.items()):
        file = _file_of(module)
        if file is None or name.startswith(GENERATED):
            continue
        top = _file_of(sys.modules.get(name.partition(".")[0])) or file
        installed = any(map(_holds_libraries, top.parents))
        stem = getattr(getattr(module, "__spec__", None), "name", name).replace(".", "/")
        path = f"{stem}/__init__.py" if file.name == "__init__.py" else f"{stem}.py"
        twin = next((each for each in (path, f"src/{path}") if each in sources and "/" in path), None)
        if installed and not twin:
            continue
        if hashlib.sha256(file.read_bytes()).hexdigest() in digests:
            matched = matched or bool(file.stat().st_size)
        elif twin or not is_generated(file):
            problems.append(f"{file} differs from the tree's {twin}" if twin else f"{file} is not in the tree")
    problems = problems or list(stand_ins(sources))
    return problems or ([] if matched else ["none of the tree's Python files was loaded"])


def _file_of(module: object) -> Path | None:
    """Through the module's own dictionary, since lazy modules import on any other access."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) and file.endswith(".py") and Path(file).is_file() else None


@functools.cache
def _holds_libraries(folder: Path) -> bool:
    if folder == Path(sysconfig.get_path("stdlib")) or folder.name in ("site-packages", "dist-packages"):
        return True
    return str(folder) in sys.path and any(folder.glob("*.dist-info"))


def topology(models: Iterable[nn.Module]) -> dict[str, Any]:
    found: dict[str, Any] = {"ranks": rank_and_count()[1]}
    if distributed.is_available() and distributed.is_initialized():
        found["backend"] = str(distributed.get_backend())
    shard: Any = next((each for model in models for each in model.parameters() if is_sharded(each)), None)
    if shard is not None:
        mesh = shard.device_mesh
        found["mesh"] = dict(zip(mesh.mesh_dim_names or map(str, range(mesh.ndim)), mesh.shape, strict=True))
    state = sys.modules.get("megatron.core.parallel_state")
    if state and state.model_parallel_is_initialized():
        found["megatron"] = {axis: getattr(state, f"get_{axis}_parallel_world_size")() for axis in MEGATRON_AXES}
    return found


def settings_of(optimiser: torch.optim.Optimizer) -> dict[str, Any]:
    """What must be the same in both arms of a pair."""
    found: dict[str, Any] = {"optimiser": type(optimiser).__name__}
    for key in ("lr", "initial_lr", "max_lr", "betas", "eps", "momentum", "weight_decay"):
        values = [group[key] for group in optimiser.param_groups if key in group]
        if values:
            found[key] = sorted({str(each.item() if isinstance(each, torch.Tensor) else each) for each in values})
    return found
