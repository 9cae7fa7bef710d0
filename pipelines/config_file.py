"""Finding the user's config file, and refusing to go on without one that was meant to be read."""

import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from fp8gate.conf.schema import OWN_CONFIG, Config
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.settings import read_yaml
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import is_report
from fp8gate.validation.gate.policy import Policy

OWN_MODELS = ("custom", "hf")
LIKE_A_CONFIG = re.compile(r"(?P<before>.*)fp8[-_ ]?gate(?P<after>.*?)(\.(ya?ml|json|toml))+(\.txt)?", re.IGNORECASE)


def find(named: Path | None, repo: Path, directory: Path, *, model_given: bool) -> Path | None:
    """The file to read. `directory` is the folder `repo`, or its place in a checkout of a commit.

    With `model_given`, the command line says what to train, so the configs of other folders cannot have been meant.
    """
    if not directory.is_dir():
        raise CannotJudge(f"the commit has no folder {repo.name}")
    if named is not None:
        return _as_committed(named, repo, directory)
    own = directory / OWN_CONFIG
    for file in sorted(directory.iterdir()):
        # Beside the config, a file such as fp8gate-release.yaml is for --config.
        if file != own and _is_config(file, exactly=own.exists()):
            instead = f"keep only {OWN_CONFIG}" if own.exists() else f"rename it to {OWN_CONFIG}"
            raise CannotJudge(f"{file.name} looks like a config, but would not be read; {instead}, or give --config")
    if own.exists() or own.is_symlink():
        return own
    if unread := next((file for file in sorted(repo.iterdir()) if _is_config(file)), None):
        raise CannotJudge(f"the commit lacks {unread.name}, which would not be read; commit it, or give --config")
    if not model_given and (other := next(_of_other_folders(directory), None)):
        raise CannotJudge(
            f"the judged folder has no {OWN_CONFIG}, and {other} would not be read; judge that folder with --repo, "
            "name the file with --config, or choose a built-in model, as in model=tiny"
        )
    return None


def passed_over(config: Config, directory: Path) -> str | None:
    """What the folder's own config gives to be judged, if overrides or another file put a built-in in its place."""
    own = directory / OWN_CONFIG
    if not (own.is_file() and config.engine.built_in_loop):
        return None
    try:
        settings = read_yaml(own)
    except CannotJudge:
        return "unreadable settings"

    def kind(group: str) -> object:
        section = settings.get(group)
        if not isinstance(section, dict):
            return section
        return "custom" if "_target_" in section else section.get("kind")

    if config.model.kind not in OWN_MODELS and (kind("engine") == "command" or kind("model") in OWN_MODELS):
        return "trainer" if kind("engine") == "command" else "model"
    return "FP8 layers" if settings.get("own_layers") and not config.own_layers else None


def label(file: Path | None, directory: Path) -> str | None:
    """Its path from the repository's root, and whether the commit holds it."""
    if file is None:
        return None
    root, path = git.root_of(directory), file.parent.resolve() / file.name
    if root and path.is_relative_to(root):
        name = path.relative_to(root).as_posix()
        return name if name in git.listing(root).tracked else f"{name} (not in the commit)"
    return f"{file} (not in the commit)" if root else str(file)


def _as_committed(named: Path, repo: Path, directory: Path) -> Path:
    """A file that the commit holds is read as the commit has it."""
    top, root = git.root_of(repo), git.root_of(directory)
    if top and root and named.resolve().is_relative_to(top):
        committed = root / named.resolve().relative_to(top)
        return committed if committed.exists() else named
    return named


def _of_other_folders(directory: Path) -> Iterator[str]:
    """In the folders above and below. Outside a repository, only one level down."""
    root = git.root_of(directory)
    if root is None:
        files = sorted(directory.glob("*/*[fF][pP]8*"))
    else:
        listing = git.listing(root)
        files = [root / name for name in (*listing.tracked, *listing.untracked)]
    here = directory.resolve()
    for file in files:
        if (file.is_relative_to(here) or here.is_relative_to(file.parent)) and _is_config(file):
            yield file.relative_to(root or directory).as_posix()


def _is_config(file: Path, *, exactly: bool = False) -> bool:
    """By its name and its keys, since a CI workflow, a policy or a report may be named after fp8gate too."""
    if file.name == "pyproject.toml" and not exactly:
        return file.is_file() and b"[tool.fp8gate" in file.read_bytes()
    if not (match := LIKE_A_CONFIG.fullmatch(file.name)) or not file.is_file() or is_report(file):
        return False
    plain = not (match["before"].strip(".") or match["after"])
    if exactly and not plain:
        return False
    # GitLab's pipelines have `stages` too.
    telling = {each.name for each in fields(Config)} - {"stages"}
    if not plain:
        telling -= {each.name for each in fields(Policy)}
    try:
        return not telling.isdisjoint(read_yaml(file))
    except CannotJudge:
        return plain
