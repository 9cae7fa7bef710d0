"""What a flow asks of an engine. To add one, write its config class and list that in `conf.engines.ENGINES`."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fp8gate.conf.schema import Config
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import Manifest, Request, SaveCase, Sink
from fp8gate.validation.findings import Finding


class UserFiles(Protocol):
    """Digests of the user's files, as they are now. The flow supplies this, since it is what talks to git."""

    def tree(self) -> dict[str, str]:
        """By path, the files of the repository around the working directory."""

    def named(self, paths: list[str]) -> dict[str, str]:
        """By path, these files and those in these folders."""

    def git_tree(self) -> str | None:
        """The git tree that the working directory would make if it were committed."""


@dataclass(frozen=True, kw_only=True)
class ArmJob:
    """One arm to train, with the places for what it leaves besides its metrics."""

    request: Request
    folder: Path | None = None
    """Takes the files that belong to the arm, such as weights that are kept."""
    outputs: Path | None = None
    """Takes a folder for what a trainer of the user's own writes."""
    checkpoints: Path | None = None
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
