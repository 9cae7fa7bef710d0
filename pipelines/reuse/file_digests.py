"""The digest of one file, and the files of a folder."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.runtime.home import home
from fp8gate.validation.errors import CannotJudge

LARGEST_READ = 1 << 26
"""Bytes. A larger file that git does not track, such as a checkpoint, is known by its size and its times of change."""
SETTLED_NANOSECONDS = 2 * 10**9
"""A file that is younger could be written again without a new time stamp, so its digest is not remembered."""
ABSENT = "absent"
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_remembered: dict[tuple[int, ...], str] = {}


def of_file(file: Path, largest: float = LARGEST_READ) -> str:
    """The SHA-256 of its bytes, through any link."""
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            return ABSENT
        if status.st_size > largest:
            return f"{status.st_size} bytes at {status.st_mtime_ns}, {status.st_ctime_ns}"
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if key in _remembered:
            return _remembered[key]
        settled = time.time_ns() - status.st_ctime_ns > SETTLED_NANOSECONDS
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return ABSENT
    if settled:
        _remembered[key] = digest
    return digest


def files_under(path: Path, enter: Callable[[Path], bool] = lambda folder: True) -> Iterator[Path]:
    """In a fixed order and through links, without git's and Python's own folders and fp8gate's home."""
    if not path.is_dir():
        yield path
        return
    seen = {os.path.realpath(home())} - {os.path.realpath(Path.cwd())}
    for parent, folders, names in os.walk(path, followlinks=True):
        here, real = Path(parent), os.path.realpath(parent)
        is_environment = any(mark in names or mark in folders for mark in ENVIRONMENT_MARKS) and here != Path.cwd()
        if real in seen or is_environment or here.name in (".git", "__pycache__") or not enter(here):
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        yield from (here / name for name in sorted(names) if name != ".git")


def of_inputs(names: list[str]) -> dict[str, str]:
    """The data digest of a trainer of the user's own. Approved baselines are found by it, so its rule is fixed."""
    found: dict[str, str] = {}
    for name in names:
        if not Path(name).exists():
            raise CannotJudge(f"{name}, which engine.inputs or engine.checkpoint names, does not exist")
        for file in _visible_files(Path(name)):
            status = file.stat()
            large = status.st_size > LARGEST_READ
            found[file.as_posix()] = f"{status.st_size} bytes at {status.st_mtime_ns}" if large else of_file(file)
    return found


def _visible_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for root, folders, files in os.walk(path):
        here = Path(root)
        folders[:] = [name for name in folders if not (_is_hidden(name) or (here / name).resolve() == home())]
        visible = (here / name for name in files if not _is_hidden(name))
        yield from (each for each in visible if each.is_file() and not git.is_output(each))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"
