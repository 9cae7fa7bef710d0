"""Calling the code that a config names, and telling when that code has changed."""

import hashlib
import os
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import nn

import fp8gate
from fp8gate.conf.schema import Config
from fp8gate.conf.workload import Call
from fp8gate.stages.training.data.digests import tensors_digest
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import is_report

SOURCE_SUFFIXES = frozenset(
    {".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".so", ".json", ".toml", ".yaml", ".yml"}
)
MOST_FILES = 100_000
"""In the working directory. With more it is no project's folder, and nothing is reused."""


def load(key: str, path: str) -> Any:
    """The object at a dotted path, looked up in the working directory first."""
    from hydra.utils import get_object

    return _through_hydra(key, lambda: get_object(path))


def bind(key: str, call: Call) -> Callable[..., Any]:
    """The target with its keyword arguments filled in."""
    from hydra.utils import instantiate

    bound: Callable[..., Any] = _through_hydra(key, lambda: instantiate(call, _partial_=True, _convert_="all"))
    return bound


def search_here_first() -> None:
    """Ahead of any installed copy of the user's package, import from the working directory and then its `src`."""
    first = [str(folder) for folder in (Path.cwd(), Path.cwd() / "src") if folder.is_dir()]
    sys.path[:] = [*first, *(entry for entry in sys.path if entry not in first)]


def require_no_imports_from(working_tree: Path) -> None:
    """An editable install can bring in the working tree's code when a commit's is to be judged."""
    for file in _imported_files():
        if file.is_relative_to(working_tree) and not file.is_relative_to(Path.cwd()):
            raise CannotJudge(
                f"{file} was imported from the working tree, not from the commit; "
                "check the commit out and run without --commit, or put that package at the top or under src/"
            )


def _through_hydra(key: str, action: Callable[[], Any]) -> Any:
    search_here_first()
    try:
        return action()
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise CannotJudge(f"cannot load {key}: {type(cause).__name__}: {cause}") from error


def workload_digest(config: Config, model: nn.Module) -> str | None:
    """Of all that the user's code may depend on. It errs towards changing, which only costs a rerun."""
    kinds = {config.model.kind, config.data.kind}
    own_code = "custom" in kinds or config.loss or config.optimiser or config.metrics or config.own_layers
    if not (own_code or "hf" in kinds):
        return None
    # The weights cover a checkpoint that the factory loads.
    digest = hashlib.sha256(tensors_digest(list(model.parameters())).encode())
    digest.update(repr(sorted(f"{each.name} {each.version}" for each in metadata.distributions())).encode())
    if describe := getattr(getattr(model, "config", None), "to_json_string", None):
        digest.update(describe().encode())
    here = Path.cwd()
    for file in sorted({*_imported_files(), *(_source_files(here) if own_code else ())}):
        digest.update(str(file.relative_to(here) if file.is_relative_to(here) else file).encode(errors="replace"))
        digest.update(file.read_bytes() if file.is_file() else uuid.uuid4().bytes)
    return digest.hexdigest()


def _imported_files() -> Iterator[Path]:
    """Those whose changes no version number shows: neither installed packages nor fp8gate's own."""
    installed = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] not in (fp8gate.__name__, "__main__", "__mp_main__"):
            path = Path(file).resolve()
            if path.is_file() and not any(map(path.is_relative_to, installed)):
                yield path


def _source_files(folder: Path) -> Iterator[Path]:
    """A module may be imported, or a kernel compiled, only at the first FP8 step."""
    seen = 0
    for parent, folders, names in os.walk(folder):
        # fp8gate's home holds a .gitignore of "*", as do virtual environments and tools' caches.
        ignored = ".gitignore" in names and Path(parent, ".gitignore").read_bytes().strip().endswith(b"*")
        if (ignored or "pyvenv.cfg" in names) and Path(parent) != folder:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        if (seen := seen + len(names)) > MOST_FILES:
            yield folder
            return
        files = (Path(parent, name) for name in names if name != "fp8gate.yaml")
        yield from (file for file in files if file.suffix in SOURCE_SUFFIXES and file.is_file() and not is_report(file))
