"""Keeping the home small: removing what killed flows left, and pruning what can be made again.

Nothing here touches evidence: MLflow's database and artifacts, the outbox, reports, kept results and saved failures.
"""

import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fp8gate.pipelines.runtime.home import make_home, new_log
from fp8gate.validation.atomic_files import DRAFTS
from fp8gate.validation.credentials import scrubbed
from fp8gate.validation.errors import CannotJudge

RUNNING = "running"
"""The folder in which each flow holds a lock on a file of its own. The system frees the lock however a flow ends."""
LEFTOVERS = (
    ".unfinished-*",
    "arms/.unfinished-*",
    *(f"{folder}/{DRAFTS}" for folder in ("results", "outbox", "logs", "reports/*", "evidence/*", "checkpoints/*")),
)
PRUNABLE = (
    *(f"{folder}/*-seed[0-9]*-{'[0-9a-f]' * 12}*" for folder in ("arms", "checkpoints")),
    f"trunks/{'[0-9a-f]' * 32}",
    f"outputs/*-seed[0-9]*-{'[0-9a-z_]' * 8}",
    f"logs/{'[0-9]' * 8}-{'[0-9]' * 6}-*.log",
)
"""By name, since a home may be a folder that also holds the user's own `logs` or `checkpoints`."""


@dataclass(frozen=True)
class KeptItem:
    """A file, or a folder with all that it holds."""

    path: Path
    size: int
    used: float
    """When it was last written or read, in seconds since 1970."""


@contextmanager
def flow_log() -> Iterator[Path]:
    """A new log for a flow, which counts as running meanwhile. What killed flows left is removed first."""
    home, log = make_home(), new_log()
    (home / RUNNING).mkdir(exist_ok=True)
    marker = home / RUNNING / uuid.uuid4().hex
    with _guard(home):
        file = marker.open("wb", buffering=0)
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(log.name.encode())
        # A home that cannot be tidied can still be used.
        with suppress(OSError):
            _remove_leftovers(home, before=min(_running_since(home, own=marker)))
    with file:
        try:
            with scrubbed(log):
                yield log
        finally:
            marker.unlink(missing_ok=True)


def prune(
    home: Path, *, most_seconds: float | None, most_bytes: int | None, dry_run: bool
) -> tuple[list[KeptItem], int]:
    """Remove what is unused for longer, then the least recently used until the home fits. Also returns its size."""
    with _guard(home):
        if running := len(list(_running_since(home))):
            raise CannotJudge(f"{home} is in use by {running} flow{'s' * (running > 1)}; prune it when none is running")
        chosen = [_measure(path) for pattern in LEFTOVERS for path in home.glob(pattern)]
        size, now = _measure(home).size - sum(entry.size for entry in chosen), time.time()
        entries = (_measure(path) for pattern in PRUNABLE for path in home.glob(pattern) if not path.is_symlink())
        for entry in sorted(entries, key=lambda entry: entry.used):
            too_old = most_seconds is not None and now - entry.used > most_seconds
            if too_old or (most_bytes is not None and size > most_bytes):
                chosen.append(entry)
                size -= entry.size
        for entry in () if dry_run else chosen:
            _remove(entry.path, home)
    return chosen, size


def _guard(home: Path) -> FileLock:
    """No flow starts while another process removes things."""
    return FileLock(home / "locks" / "housekeeping.lock")


def _running_since(home: Path, own: Path | None = None) -> Iterator[float]:
    """When each running flow started. A killed flow's marker is removed, once its log is cleaned of credentials."""
    for marker in (home / RUNNING).glob("[0-9a-f]" * 32):
        with suppress(FileNotFoundError):
            started = marker.stat().st_mtime
            if marker == own or not _clear_if_free(marker):
                yield started


def _clear_if_free(marker: Path) -> bool:
    try:
        with marker.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            log = marker.parent.parent / "logs" / Path(os.fsdecode(file.read())).name
    except (BlockingIOError, PermissionError):
        return False
    with suppress(OSError):
        if log.is_file():
            with scrubbed(log):
                pass
        marker.unlink()
    return True


def _remove_leftovers(home: Path, before: float) -> None:
    """A draft that is older than every running flow belongs to none of them."""
    for path in (path for pattern in LEFTOVERS for path in home.glob(pattern)):
        with suppress(OSError):
            if path.lstat().st_mtime < before:
                _remove(path, home)


def _remove(path: Path, home: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.parent == home / "arms" and not path.name.startswith("."):
        # A half-deleted arm must never be taken for a finished one.
        shutil.rmtree(path.rename(path.with_name(f".unfinished-{uuid.uuid4().hex}")))
    else:
        shutil.rmtree(path)


def _measure(path: Path) -> KeptItem:
    """Links are not followed. Listing a folder counts as reading it, so only files tell when they were read."""
    own = path.lstat()
    if path.is_symlink() or not path.is_dir():
        return KeptItem(path, own.st_size, max(own.st_mtime, own.st_atime))
    files = []
    for parent, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                files.append(Path(parent, name).lstat())
    used = max([own.st_mtime, *(max(file.st_mtime, file.st_atime) for file in files)])
    return KeptItem(path, sum(file.st_size for file in files), used)
