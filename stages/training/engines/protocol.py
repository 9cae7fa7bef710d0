"""What a flow asks of an engine. To add one, write its config class and list that in `conf.engines.ENGINES`."""

import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fp8gate.conf.schema import Config
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import Manifest, Request, SaveCase, Sink
from fp8gate.validation.findings import Finding


@dataclass(frozen=True, kw_only=True)
class Tree:
    """Digests of the files of the repository around the working directory, by their paths from its root."""

    root: Path
    folder: str
    """The working directory, from the root."""
    held: dict[str, str]
    """What git tracks, and source code that it could track. None of it may change during a flow."""
    loose: dict[str, str]
    """The other files that git does not ignore. A flow's own output may be among them."""
    sources: dict[str, str]
    """The SHA-256 of every Python file that git does not ignore, whatever `reuse.ignore` says."""
    edited: int
    """When the source code in `held` was last written, in nanoseconds since 1970."""


class UserFiles(Protocol):
    """Digests of the user's files, as they are now. The flow supplies this, since it is what talks to git."""

    @property
    def root(self) -> Path:
        """That of the repository around the working directory; outside one, the working directory."""

    def tree(self, config: Config) -> Tree:
        """Without what `reuse.ignore` names."""

    def ignored_code(self) -> list[Path]:
        """The source code and compiled extensions that git ignores."""

    def named(self, paths: list[str]) -> dict[str, str]:
        """By path, these files and the visible ones in these folders."""

    def digests(self, paths: Iterable[Path]) -> dict[str, str]:
        """Of these files and of all in these folders, linked and hidden ones too, by their paths from the root."""

    def git_tree(self) -> str | None:
        """The git tree of the commit that is checked out."""

    def fingerprint(self, known: object) -> str:
        """A digest of `known`, and of the files that earlier flows with the same `known` turned out to use."""

    def note_used(self, fingerprint: str, code: Iterable[Path]) -> None:
        """From now on, the fingerprint also depends on `code` and on the files that this process has read.

        Raises `CannotJudge` if one of them has changed since it was read.
        """


@dataclass(frozen=True, kw_only=True)
class ArmJob:
    """One arm to train, with the places for what it leaves besides its metrics."""

    request: Request
    folder: Path | None = None
    """Takes the files that belong to the arm, such as weights that are kept."""
    outputs: Path | None = None
    """Takes a folder for what a trainer of the user's own writes."""
    checkpoints: Path | None = None
    trunk: Path | None = None
    """Where a baseline saves its state after each of `saved_steps`, or where a fork finds that state."""
    saved_steps: tuple[int, ...] = ()
    sharing: int = 1
    """How many arms take turns on its device."""
    save_case: SaveCase | None = None
    degraded: bool = False
    """Makes the arm a control, whose FP8 is made worse on purpose."""


class Engine(Protocol):
    """Trains arms. It is built from a `Config` in a worker, and raises `CannotJudge` for what it cannot run."""

    config: Config

    def survey(self, files: UserFiles) -> Setup:
        """Look at the machine and the workload, before any work starts."""

    def require_unchanged(self, setup: Setup, files: UserFiles) -> None:
        """Refuse to go on if this worker, the code or the data differ from what the flow surveyed."""

    def train(self, job: ArmJob, files: UserFiles, sink: Sink) -> tuple[Manifest, list[Finding]]:
        """Train one arm and send its metrics to `sink`. The findings are those of the probes inside it."""


def open_engine(config: Config) -> Engine:
    engine: Engine = pkgutil.resolve_name(config.engine.implementation)(config)
    return engine
