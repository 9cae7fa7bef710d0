"""The files that a training turns out to use, although no listing shows them beforehand.

A module may be imported from outside the repository at the first FP8 step, or read a table that git ignores. Before a
result is kept, such files are noted in `$FP8GATE_HOME/used/FINGERPRINT.json`. A later flow takes that fingerprint only
if they are all as noted.
"""

import importlib.util
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from fp8gate.pipelines.reuse.file_digests import ABSENT, of_file
from fp8gate.pipelines.runtime.home import home, make_home
from fp8gate.stages.training.user_code.installed import is_installed
from fp8gate.validation.atomic_files import write_json
from fp8gate.validation.digests import digest
from fp8gate.validation.errors import CannotJudge

USED_SCHEMA = 1
WRITING = os.O_WRONLY | os.O_RDWR
UNSTEADY = "read in two versions"
MOST_READS = 10_000
"""The files after these are a data set's, and only modules are still noted."""
NEAR_FRAMES = 6
"""Calls from the user's code to `open`, through a loader such as `torch.load`."""
NOT_FILES = ("/proc/", "/sys/", "/dev/")
_thread = threading.local()


@contextmanager
def unwatched() -> Iterator[None]:
    """What fp8gate opens in here, to take its digest, does not count as used."""
    before, _thread.unwatched = getattr(_thread, "unwatched", False), True
    try:
        yield
    finally:
        _thread.unwatched = before


@unwatched()
def fingerprint(known: object, root: Path) -> str:
    """Each set of contents that was met leads to a fingerprint of its own, so going back to one finds its results."""
    key = digest(known)
    while True:
        noted = _noted(key)
        now = {name: of_file(root / name) for name in noted or ()}
        if now == noted:
            return key
        key = digest([key, now])


def name_of(file: Path, root: Path) -> str:
    """The same in every checkout of a repository."""
    return str(file.relative_to(root) if file.is_relative_to(root) else file)


@unwatched()
def note(key: str, code: Iterable[Path], root: Path) -> None:
    reads = _reads if _reads and _reads.root == root else _Reads(root)
    if not (used := reads.inputs(code)):
        return
    (make_home() / "used").mkdir(exist_ok=True)
    with FileLock(home() / "used" / ".lock"):
        noted = _noted(key)
        if noted is None:
            raise CannotJudge(f"{_file(key)} was damaged while the flow was running; run it again")
        latest = dict(noted)
        for file, then in used.items():
            name = name_of(file, root)
            if then == latest.setdefault(name, then) == of_file(file):
                continue
            if file.is_relative_to(root) or file.suffix == ".py":
                raise CannotJudge(f"{name} changed while the flow was running; run it again")
            # It may be a file that never rests, so the flow goes on, and no later one takes its results.
            latest[name] = UNSTEADY
        if latest != noted:
            write_json(_file(key), {"schema": USED_SCHEMA, "files": latest})


def noted_under(key: str, root: Path) -> set[Path]:
    """All that the results under this fingerprint have used, whichever flow made them."""
    return {root / name for name in _noted(key) or ()}


def _noted(key: str) -> dict[str, str] | None:
    """None if the note cannot be read, since nothing then vouches for the results under this fingerprint."""
    try:
        stored = json.loads(_file(key).read_bytes())
        return dict(stored["files"]) if stored["schema"] == USED_SCHEMA else None
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        return None


def _file(key: str) -> Path:
    return home() / "used" / f"{key}.json"


class _Reads:
    """The digests of the files that Python opens, from when it first did."""

    def __init__(self, root: Path) -> None:
        self.root, self.home = root, home()
        self.digests: dict[Path, str] = {}
        self.wanted: set[Path] = set()
        """Those under the root, and those elsewhere that the code under the root asked for."""
        self.written: set[Path] = set()

    def opened(self, name: str, flags: int) -> None:
        file = Path(os.path.abspath(name))
        if file.parent.name == "__pycache__":
            if file.suffix != ".pyc" or flags & WRITING:
                return
            file = Path(importlib.util.source_from_cache(str(file)))
        in_home = file.is_relative_to(self.home) and not self.root.is_relative_to(self.home)
        if in_home or is_installed(file) or str(file).startswith(NOT_FILES):
            return
        if flags & WRITING:
            self.written.add(file)
            return
        if len(self.wanted) < MOST_READS and (file.is_relative_to(self.root) or self._by_the_user()):
            self.wanted.add(file)
        if file in self.wanted or file.suffix == ".py":
            now = of_file(file)
            if self.digests.setdefault(file, now) not in (now, ABSENT):
                self.digests[file] = UNSTEADY

    def inputs(self, code: Iterable[Path]) -> dict[Path, str]:
        """`code`, and the files that were read. One that this process writes is its output."""
        modules = {file: self.digests.setdefault(file, of_file(file)) for file in code}
        read = {file: then for file, then in self.digests.copy().items() if file in self.wanted}
        # One that has come or gone since is a cache or a compiler's scratch file.
        lasting = {file: then for file, then in read.items() if (then != ABSENT) == file.is_file()}
        return {file: then for file, then in (lasting | modules).items() if file not in self.written}

    def _by_the_user(self) -> bool:
        stack = islice(traceback.walk_stack(sys._getframe(3)), NEAR_FRAMES)
        sources = (Path(frame.f_code.co_filename) for frame, _ in stack)
        return any(source.is_relative_to(self.root) and not is_installed(source) for source in sources)


_reads: _Reads | None = None


def watch_reads(root: Path) -> None:
    """Python cannot take an audit hook away, so there is one, and it serves the latest caller."""
    global _reads
    if _reads is None:
        sys.addaudithook(_on_event)
    _reads = _Reads(root)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("open", "ctypes.dlopen") and _reads and not getattr(_thread, "unwatched", False):
        # A descriptor has no name, and a working directory may be gone.
        with unwatched(), suppress(TypeError, ValueError, OSError):
            _reads.opened(os.fsdecode(arguments[0]), arguments[2] if event == "open" else os.O_RDONLY)
