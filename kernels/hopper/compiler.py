"""Compiles a kernel on first use with NVRTC, which torch's CUDA wheels bring, and keeps the result on disk."""

import contextlib
import functools
import hashlib
import os
import re
import uuid
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

CACHE_VERSION = 1
"""A cached file is the SHA-256 digest of a cubin, then the cubin. Its name is the digest of all that made it."""
DIGEST_BYTES = 32
OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17")
INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def cache_folder() -> Path:
    if chosen := os.environ.get("FP8GATE_KERNEL_CACHE"):
        return Path(chosen) / f"v{CACHE_VERSION}"
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches) / "fp8gate" / "kernels" / f"v{CACHE_VERSION}"


def source_with(file: str, macros: Mapping[str, int | str]) -> str:
    """A whole kernel as one text."""
    folder = resources.files("fp8gate.kernels.hopper")
    body = INCLUDE.sub(lambda found: (folder / found[1]).read_text("utf-8"), (folder / file).read_text("utf-8"))
    return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + body


def cubin_for(source: str) -> bytes:
    """A cache that is damaged or cannot be written costs only the compilation, about a second."""
    key = hashlib.sha256(repr((source, OPTIONS, nvrtc_version())).encode()).hexdigest()
    path = cache_folder() / f"{key}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
            return stored[DIGEST_BYTES:]
    cubin = _compile(source)
    # Ranks that start together each write a draft of their own; any of them may win.
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return cubin


@functools.cache
def is_installed() -> bool:
    try:
        return bool(nvrtc_version())
    except RuntimeError:
        return False


def nvrtc_version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise RuntimeError(
            "the Hopper kernels need NVRTC: install a CUDA build of torch, and `cuda-bindings`"
        ) from error
    return nvrtc


def _compile(source: str) -> bytes:
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), list(OPTIONS))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(
                f"NVRTC {nvrtc_version()} could not compile a kernel: {log[:-1].decode(errors='replace')}"
            )
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
