"""Calling the code that a config names."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fp8gate.conf.workload import Call
from fp8gate.stages.training.user_code.installed import imported_files
from fp8gate.validation.errors import CannotJudge, explain


def load(key: str, path: str) -> Any:
    """The object at a dotted path or at MODULE:NAME, looked up in the working directory first."""
    if ":" in path:
        return _importing(key, lambda: pkgutil.resolve_name(path))
    from hydra.utils import get_object

    return _importing(key, lambda: get_object(path))


def bind(key: str, call: Call) -> Callable[..., Any]:
    """The target with its keyword arguments filled in."""
    from hydra.utils import instantiate

    bound: Callable[..., Any] = _importing(key, lambda: instantiate(call, _partial_=True, _convert_="all"))
    return bound


def search_here_first() -> None:
    """Ahead of any installed copy of the user's package, import from the working directory and then its `src`."""
    first = [str(folder) for folder in (Path.cwd(), Path.cwd() / "src") if folder.is_dir()]
    sys.path[:] = [*first, *(entry for entry in sys.path if entry not in first)]


def require_no_imports_from(working_tree: Path) -> None:
    """An editable install can bring in the working tree's code when a commit's is to be judged."""
    for file in map(Path.resolve, imported_files()):
        if file.is_relative_to(working_tree) and not file.is_relative_to(Path.cwd()):
            raise CannotJudge(
                f"{file} was imported from the working tree, not from the commit; "
                "check the commit out and run without --commit, or put that package at the top or under src/"
            )


def _importing(key: str, action: Callable[[], Any]) -> Any:
    search_here_first()
    try:
        return action()
    except (Exception, SystemExit) as error:  # `sys.exit(0)` on import must not become the command's exit code.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise CannotJudge(f"cannot load {key}: {explain(cause)}") from error
