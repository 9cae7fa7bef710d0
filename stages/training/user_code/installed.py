"""Telling the user's code from installed libraries, and noticing an installed copy that stands in for it."""

import filecmp
import functools
import hashlib
import re
import sys
import sysconfig
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

NOT_THE_USERS = ("fp8gate", "__main__", "__mp_main__", "_remote_module", "__triton")
"""Prefixes of fp8gate's own modules, and of those that torch and Triton write at run time."""
WRITTEN_BY_A_BUILD = re.compile(r"version|__config__|_pb2")
"""In the name of a module that an installed package has and its repository lacks."""


def is_installed(file: Path) -> bool:
    return "site-packages" in file.parts or "dist-packages" in file.parts or file.is_relative_to(_standard_library())


@functools.cache
def _standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def imported_files() -> Iterator[Path]:
    """Those whose changes no version number shows: neither installed packages nor fp8gate's own."""
    modules = _loaded()
    for name, file in modules.items():
        # What a library compiles at run time is loaded under that library's name.
        if not (is_installed(file) or is_installed(modules.get(name.partition(".")[0], file))) and file.is_file():
            yield file


def distributions() -> list[str]:
    """Every installed package. One that came from a folder or a repository can change under the same version."""
    found = set()
    for each in metadata.distributions():
        files = (each.read_text("RECORD") or "") if each.read_text("direct_url.json") else ""
        found.add(f"{each.name} {each.version} {hashlib.sha256(files.encode()).hexdigest()}")
    return sorted(found)


def stand_ins(sources: Mapping[str, str], root: Path | None = None) -> Iterator[str]:
    """The loaded modules that come from another copy of a package of the tree, and differ from the tree's.

    `sources` holds the SHA-256 of the tree's Python files, by their paths from `root`.
    """
    packages, compared = _packages(sources), set()
    for name, file in _loaded().items():
        top = name.partition(".")[0]
        path = name.replace(".", "/") + ("/__init__.py" if file.name == "__init__.py" else ".py")
        if top not in packages or top in sys.stdlib_module_names or not file.match(path) or not file.is_file():
            continue
        base = file.parents[path.count("/")]
        if root and any(base.resolve() == root / place for place in packages[top]):
            continue
        copied = {place: files for place, files in packages[top].items() if _is_copy(base, top, frozenset(files))}
        if root and len(copied) == 1 and (base, top) not in compared:
            compared.add((base, top))
            yield from _differing_files(base, top, root, *copied)
        twins = [place + path for place, files in copied.items() if path in files]
        if twins and hashlib.sha256(file.read_bytes()).hexdigest() not in map(sources.get, twins):
            yield f"{file} differs from the tree's {twins[0]}"
        elif not twins and not WRITTEN_BY_A_BUILD.search(file.name):
            for place in (place for place, files in copied.items() if f"{top}/__init__.py" in files):
                yield f"{file} is not in the tree's {place}{top}"


def _differing_files(base: Path, top: str, root: Path, place: str) -> Iterator[str]:
    """A copy also brings the modules that are not loaded yet, and its kernels' sources and its tables."""
    for file in sorted((base / top).rglob("*")):
        twin = root / place / file.relative_to(base)
        both = file.is_file() and twin.is_file() and file.suffix not in (".pyc", ".so")
        if both and not WRITTEN_BY_A_BUILD.search(file.name) and not filecmp.cmp(file, twin, shallow=False):
            yield f"{file} differs from the tree's {twin.relative_to(root)}"


def left_over(names: Iterable[str], sources: Mapping[str, str], projects: Iterable[Path]) -> Iterator[str]:
    """Those of these packages that the tree lacks, and that an older installation of one of its projects supplies.

    `projects` are the tree's pyproject.toml files.
    """
    packages, modules = _packages(sources), _loaded()
    missing = [name for name in names if name not in packages and name in modules and is_installed(modules[name])]
    for project in projects if missing else ():
        with suppress(OSError, ValueError, KeyError, metadata.PackageNotFoundError):
            own = tomllib.loads(project.read_text(encoding="utf-8"))["project"]["name"]
            installed = {file.parts[0] for file in metadata.distribution(own).files or ()}
            yield from (f"{modules[name]} is not in the tree" for name in missing if {name, f"{name}.py"} & installed)


def _loaded() -> dict[str, Path]:
    """Through each module's own dictionary, since lazy modules import on any other access."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    own = {name: file for name, file in files.items() if not name.startswith(NOT_THE_USERS)}
    return {name: Path(file).absolute() for name, file in own.items() if isinstance(file, str)}


def _packages(sources: Mapping[str, str]) -> dict[str, dict[str, set[str]]]:
    """By the name that would import it, and then by the folder that would be on the path, a package's files."""
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for path in sources:
        parts, place = path.split("/"), ""
        for part in parts:
            found[part.removesuffix(".py")][place].add(path.removeprefix(place))
            if f"{(place := f'{place}{part}/')}__init__.py" in sources:
                break
    return dict(found)


@functools.cache
def _is_copy(base: Path, top: str, files: frozenset[str]) -> bool:
    """A folder such as tests/torch shares only its name with the library that came from a package index."""
    theirs = {file.relative_to(base).as_posix() for file in (*base.glob(f"{top}.py"), *(base / top).rglob("*.py"))}
    if 2 * len(files & theirs) >= max(len(files), len(theirs)):
        return True
    owners = metadata.packages_distributions().get(top, ()) if is_installed(base) else ()
    return not owners or any(metadata.distribution(name).read_text("direct_url.json") for name in owners)
