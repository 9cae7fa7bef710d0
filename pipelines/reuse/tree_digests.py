"""Digests of the user's repository. fp8gate cannot tell beforehand which files matter, so all that git lists count."""

import contextlib
import functools
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path, PurePosixPath

from fp8gate.conf.schema import OWN_CONFIG, Config
from fp8gate.pipelines.reuse import used_files
from fp8gate.pipelines.reuse.file_digests import LARGEST_READ, files_under, of_file, of_inputs
from fp8gate.pipelines.runtime import git
from fp8gate.stages.training.engines.protocol import Tree
from fp8gate.stages.training.user_code.installed import is_generated

CODE_SUFFIXES = frozenset(
    {".py", ".pyx", ".sh", ".sbatch", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".cubin", ".so"}
)
"""A suffix never takes a file out of the digest. These bring one in, although git or `reuse.ignore` leaves it out."""
DOCUMENT_SUFFIXES = frozenset({".md", ".rst", ".html", ".css", ".pdf", ".png", ".jpg", ".gif", ".svg", ".ipynb"})
"""`reuse.ignore` can leave these out even where fp8gate does not see what the training opens."""
MOST_FILES = 100_000
"""In a folder that git does not list. With more it holds data, not a project."""
MOST_LOOSE_BYTES = 1 << 30
"""Of the files that git does not track. Those after it are known by their sizes and their times of change."""


class WorkingFiles:
    """The `UserFiles` that an engine is given, for the process's working directory."""

    def tree(self, config: Config) -> Tree:
        watched = config.engine.kind == "torch" and not config.cluster.address
        # What the config file says is in every fingerprint already, so a new margin needs no new arms.
        return of_tree(Path.cwd(), config.reuse.ignore, watched=watched, without_config=config.engine.built_in_loop)

    def ignored_code(self) -> list[Path]:
        return list(_ignored_code(self._top)) if self._top else []

    @used_files.unwatched()
    def named(self, paths: list[str]) -> dict[str, str]:
        return of_inputs(paths)

    @used_files.unwatched()
    def digests(self, paths: Iterable[Path]) -> dict[str, str]:
        files = (file for path in paths for file in files_under(path.absolute()))
        return {used_files.name_of(file, self.root): of_file(file) for file in files}

    @used_files.unwatched()
    def git_tree(self) -> str | None:
        return git.working_tree(Path.cwd()).tree

    def fingerprint(self, known: object) -> str:
        return used_files.fingerprint(known, self.root)

    def note_used(self, fingerprint: str, code: Iterable[Path]) -> None:
        used_files.note(fingerprint, code, self.root)

    @property
    def root(self) -> Path:
        return self._top or Path.cwd()

    @functools.cached_property
    def _top(self) -> Path | None:
        return git.root_of(Path.cwd())


@used_files.unwatched()
def of_tree(
    directory: Path, ignore: Sequence[str] = (), *, watched: bool = False, without_config: bool = False
) -> Tree:
    """`watched` says that a file which the training opens is noticed, so that `ignore` may leave out more."""
    top = git.root_of(directory)
    root = top or directory
    folder = directory.resolve().relative_to(top).as_posix() if top else "."
    files = dict(_listed(top)) if top else dict.fromkeys(_walk(root, lambda each: not _is_hidden(each, root)), False)
    held, loose, sources, edited, budget = {}, {}, {}, 0, MOST_LOOSE_BYTES
    for file, tracked in sorted(files.items()):
        name, is_code = file.relative_to(root).as_posix(), file.suffix in CODE_SUFFIXES
        if (not tracked and git.is_output(file)) or (without_config and file == root / folder / OWN_CONFIG):
            continue
        if file.suffix == ".py":
            sources[name] = of_file(file, math.inf)
        if _matches(name, folder, ignore) and _may_ignore(file, tracked=tracked, watched=watched):
            continue
        size, written, runs = 0, 0, False
        with contextlib.suppress(OSError):
            if file.is_file():
                status = file.stat()
                size, written, runs = status.st_size, status.st_mtime_ns, bool(status.st_mode & 0o100)
        link = f" through {os.readlink(file)}" if file.is_symlink() else ""
        if tracked or is_code:
            held[name] = of_file(file, math.inf) + link + " executable" * runs
            edited = max(edited, written * is_code)
        else:
            loose[name] = of_file(file, LARGEST_READ if budget > 0 else -1) + link
            budget -= size * (size <= LARGEST_READ)
    return Tree(root=root, folder=folder, held=held, loose=loose, sources=sources, edited=edited)


@used_files.unwatched()
def ignored_code_used(fingerprint: str, directory: Path) -> list[str]:
    """The Python files that a workload ran and that the commit lacks, because git ignores them.

    What a build or a compiler wrote, a copy of a listed file, and a clone of another repository are ordinary.
    """
    if not (top := git.root_of(directory)):
        return []
    used = used_files.noted_under(fingerprint, top)
    compiled = Path(directory, os.environ.get("TORCHINDUCTOR_CACHE_DIR") or ".cache").resolve()
    written = [
        file
        for file in _ignored_code(top)
        if file in used and file.suffix == ".py" and file.is_file()
        if not (is_generated(file) or file.is_relative_to(compiled) or _in_a_clone(file, top))
    ]
    listed = set(of_tree(directory).sources.values()) if written else set()
    return sorted(file.relative_to(top).as_posix() for file in set(written) if of_file(file, math.inf) not in listed)


def _in_a_clone(file: Path, top: Path) -> bool:
    """A submodule's `.git` is a file."""
    return any((top / folder / ".git").is_dir() for folder in file.relative_to(top).parents[:-1])


def _listed(top: Path) -> Iterator[tuple[Path, bool]]:
    """What git does not ignore, in submodules and linked folders too, each with whether it is tracked."""
    listing = git.listing(top)
    tracked = {top / name for name in listing.tracked}
    for path in (*tracked, *(top / name for name in listing.untracked)):
        if path.is_symlink() or not path.is_dir():
            yield path, path in tracked
        if not path.is_dir():
            continue
        if not path.is_symlink() and (path / ".git").exists():
            yield from ((file, known and path in tracked) for file, known in _listed(path))
        elif not top.is_relative_to(path.resolve()):
            yield from ((file, False) for file in _walk(path) if Path(os.path.realpath(file)) not in tracked)


def _walk(folder: Path, enter: Callable[[Path], bool] = lambda folder: True) -> list[Path]:
    """Of too many files, only a name that is new each time, so that no result is reused."""
    files = list(islice(files_under(folder, enter), MOST_FILES + 1))
    return files if len(files) <= MOST_FILES else [folder / uuid.uuid4().hex]


def _ignored_code(top: Path) -> Iterator[Path]:
    listing = git.listing(top)
    for name in listing.ignored:
        files = files_under(top / name, lambda folder: not _is_hidden(folder, top) and folder.name != "node_modules")
        yield from (file for file in islice(files, MOST_FILES) if file.suffix in CODE_SUFFIXES)
    for path in (top / name for name in listing.tracked):
        if not path.is_symlink() and (path / ".git").exists():
            yield from _ignored_code(path)


def _is_hidden(folder: Path, root: Path) -> bool:
    return folder != root and folder.name.startswith(".")


def _may_ignore(file: Path, *, tracked: bool, watched: bool) -> bool:
    """`reuse.ignore` comes from the commit, so it must not be able to hide a change that matters."""
    if file.suffix in CODE_SUFFIXES:
        # A compiler reads its headers unseen.
        return watched and file.suffix == ".py"
    return not tracked or file.suffix in DOCUMENT_SUFFIXES or (watched and _is_text(file))


def _is_text(file: Path) -> bool:
    """By git's rule. Libraries such as safetensors read their files unseen."""
    try:
        with file.open("rb") as stream:
            return b"\0" not in stream.read(8000)
    except OSError:
        return True


def _matches(name: str, folder: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern names the file or a folder above it, from the root or from the judged folder."""
    if not patterns:
        return False
    paths = {PurePosixPath(name), PurePosixPath(name.removeprefix(f"{folder}/"))}
    places = [str(place) for path in paths for place in (path, *path.parents[:-1])]
    return any(fnmatchcase(place, each.removeprefix("./").strip("/")) for place in places for each in patterns)
