"""The device, and all else outside the config that can change a result."""

import functools
import hashlib
import os
import platform
from importlib import metadata
from pathlib import Path

import torch

import fp8gate
from fp8gate.validation.errors import SettingNeeded

LIBRARIES = ("torch", "numpy", "triton", "transformer_engine", "torchao", "deepspeed", "transformers")
TRAINERS = ("megatron_core", "torchtitan", "accelerate", "lightning", "flash_attn")
"""Also on record for a trainer of the user's own."""
NUMERIC_VARIABLES = ("NVTE_", "CUBLAS", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32", "ATEN_CPU_CAPABILITY", "MKL_CBWR")
"""Prefixes of the environment variables that change what these libraries compute."""


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise SettingNeeded("torch sees no GPU", "device", "device=cuda needs one")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def hardware(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        name = f"{platform.machine()} CPU"
        return {"device": "cpu", "name": name, "architecture": torch.backends.cpu.get_cpu_capability().lower()}
    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return {"device": "cuda", "name": card.name, "architecture": architecture}


def versions(besides: tuple[str, ...] = ()) -> dict[str, str]:
    found = {"fp8gate": fp8gate.__version__, "python": platform.python_version()}
    for library in (*LIBRARIES, *besides):
        try:
            found[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            continue
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def variables() -> dict[str, str]:
    return {key: value for key, value in sorted(os.environ.items()) if key.startswith(NUMERIC_VARIABLES)}


@functools.cache
def code_digest() -> str:
    """Of all of fp8gate: its log readers and its guard against divergence shape an arm too."""
    package, digest = Path(fp8gate.__file__).parent, hashlib.sha256()
    folders = [(package / name).rglob("*") for name in ("conf", "kernels", "pipelines", "stages", "validation")]
    sources = sorted(file for files in folders for file in files if file.suffix in (".py", ".cu", ".cuh"))
    for file in sources:
        digest.update(file.relative_to(package).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()
