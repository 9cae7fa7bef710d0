"""Digests of the files that a user's trainer may read. fp8gate cannot tell which it does, so all count."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.runtime.home import home
from fp8gate.validation.errors import CannotJudge

LARGEST_READ = 1 << 26
"""Bytes. A larger file, such as a checkpoint or a corpus, is known by its size and its time of change."""


class WorkingFiles:
    """The `UserFiles` that an engine is given, for the process's working directory."""

    def tree(self) -> dict[str, str]:
        return of_tree(Path.cwd())

    def named(self, paths: list[str]) -> dict[str, str]:
        return of_inputs(paths)

    def git_tree(self) -> str | None:
        return git.working_tree(Path.cwd()).tree


def of_tree(directory: Path) -> dict[str, str]:
    """By path from the repository's root, all that git does not ignore; outside one, all that is not hidden."""
    listing = git.files_of(directory)
    top, files = listing or (directory, [directory])
    return {path.relative_to(top).as_posix(): _digest(path) for each in files for path in _files(each)}


def of_inputs(names: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if not Path(name).exists():
            raise CannotJudge(f"{name}, which engine.inputs or engine.checkpoint names, does not exist")
        found |= {path.as_posix(): _digest(path) for path in _files(Path(name))}
    return found


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for root, folders, files in os.walk(path):
        here = Path(root)
        folders[:] = [name for name in folders if not (_is_hidden(name) or (here / name).resolve() == home())]
        visible = (here / name for name in files if not _is_hidden(name))
        yield from (each for each in visible if each.is_file() and not git.is_output(each))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"


def _digest(file: Path) -> str:
    if (status := file.stat()).st_size > LARGEST_READ:
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    return hashlib.sha256(file.read_bytes()).hexdigest()
