"""What a flow is asked to judge, and how that becomes a folder, a revision and a config."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fp8gate.conf.schema import Config
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.runtime.git import Revision
from fp8gate.validation.errors import CannotJudge

OWN_CONFIG = "fp8gate.yaml"


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of `fp8gate run`."""

    overrides: tuple[str, ...] = ()
    config: Path | None = None
    repo: Path = Path()
    commit: str | None = None
    once: bool = False

    def __post_init__(self) -> None:
        if wrong := [each for each in self.overrides if each.startswith("-")]:
            raise CannotJudge(f"expected KEY=VALUE, got {wrong[0]!r}")

    @classmethod
    def of(
        cls, overrides: Sequence[str], config: Path | str | None, repo: Path | str, commit: str | None, once: bool
    ) -> Self:
        if isinstance(overrides, str):
            raise CannotJudge(f"overrides must be a list, as in [{overrides!r}]")
        file = None if config is None else Path(config)
        return cls(overrides=tuple(overrides), config=file, repo=Path(repo), commit=commit, once=once)

    def value(self, key: str) -> str | None:
        """What the overrides give this key."""
        given = [each.partition("=")[2].strip("'\"") for each in self.overrides if each.startswith(f"{key}=")]
        return given[-1] if given else None

    def overriding(self, **own: str) -> Self:
        """With `own` in the place of the overrides of the same keys."""
        kept = (each for each in self.overrides if each.partition("=")[0] not in own)
        return replace(self, overrides=(*kept, *(f"{key}={value}" for key, value in own.items())))

    def command(self) -> list[str]:
        """The words after `fp8gate`."""
        options = {
            "--config": self.config,
            "--repo": None if self.repo == Path() else self.repo,
            "--commit": self.commit,
        }
        flags = [f"{flag}={value}" for flag, value in options.items() if value is not None]
        return ["run", *self.overrides, *flags, *["--once"] * self.once]


@dataclass(frozen=True, kw_only=True)
class Target:
    config: Config
    file: Path | None
    """The config file that was read."""
    directory: Path
    """The workers' working directory."""
    revision: Revision
    out_of_bounds: Path | None
    """The working tree, if `directory` is a checkout of a commit. No code may come from there."""
    again: Arguments
    """Would judge the same: pinned to the commit, unless the working tree differs from it."""


@contextmanager
def open_target(arguments: Arguments) -> Iterator[Target]:
    from fp8gate.pipelines.settings import load_config

    repo = arguments.repo.resolve()
    if not repo.is_dir():
        raise CannotJudge(f"--repo {arguments.repo} is not a folder")
    with ExitStack() as stack:
        if arguments.commit is None:
            directory, revision, out_of_bounds = repo, git.working_tree(repo), None
        else:
            revision, out_of_bounds = git.resolve(repo, arguments.commit), git.top_of(repo)
            directory = stack.enter_context(git.checkout(repo, revision))
        file = _config_file(arguments.config, repo, directory)
        yield Target(
            config=load_config(arguments.overrides, file),
            file=file,
            directory=directory,
            revision=revision,
            out_of_bounds=out_of_bounds,
            again=replace(arguments, commit=None if revision.dirty else revision.commit, once=False),
        )


def _config_file(named: Path | None, repo: Path, directory: Path) -> Path | None:
    if named is None:
        return directory / OWN_CONFIG if (directory / OWN_CONFIG).exists() else None
    if named.resolve().is_relative_to(repo):
        # A file that the commit holds is read as the commit has it.
        committed = directory / named.resolve().relative_to(repo)
        return committed if committed.exists() else named
    return named
