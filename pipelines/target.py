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


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of `fp8gate run`."""

    overrides: tuple[str, ...] = ()
    config: Path | None = None
    repo: Path = Path()
    commit: str | None = None
    once: bool = False
    no_evidence: bool = False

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
        return ["run", *self.overrides, *flags, *["--once"] * self.once, *["--no-evidence"] * self.no_evidence]


@dataclass(frozen=True, kw_only=True)
class Target:
    config: Config
    file: str | None
    """The config file that was read, as people would name it."""
    passed_over: str | None = None
    """What the folder's own config gives to be judged, and these settings leave out."""
    directory: Path
    """The workers' working directory."""
    revision: Revision
    out_of_bounds: Path | None
    """The working tree, if `directory` is a checkout of a commit. No code may come from there."""
    again: Arguments
    """Would judge the same: pinned to the commit, unless the working tree differs from it."""

    def require_unmoved(self) -> None:
        """The workers hold the files to their survey. This covers the time before it."""
        if self.revision.dirty or not self.revision.commit or not (top := git.root_of(self.directory)):
            return
        now = git.working_tree(self.directory)
        if now.tree != self.revision.tree or not {*now.changed}.isdisjoint(git.listing(top).tracked):
            raise CannotJudge("a file of the repository changed while the flow was starting; run it again")


@contextmanager
def open_target(arguments: Arguments) -> Iterator[Target]:
    from fp8gate.pipelines import config_file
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
        model_given = any(arguments.value(group) for group in ("model", "engine"))
        file = config_file.find(arguments.config, repo, directory, model_given=model_given)
        config = load_config(arguments.overrides, file)
        yield Target(
            config=config,
            passed_over=config_file.passed_over(config, directory),
            file=config_file.label(file, directory),
            directory=directory,
            revision=revision,
            out_of_bounds=out_of_bounds,
            again=replace(arguments, commit=None if revision.dirty else revision.commit, once=False),
        )
