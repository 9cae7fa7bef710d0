"""What a stage is, and what the flow does for it.

To add a stage, list its name in `validation.stage_names`, and write `STAGE` in `stages/<name>/stage.py`. The flow's own
process imports that module, so it must not load torch: what needs torch is a `Job`, which a worker runs.
"""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fp8gate.conf.schema import Config
from fp8gate.stages.training.engines.protocol import Engine
from fp8gate.validation.arms import Arm, Request
from fp8gate.validation.findings import Finding, failed
from fp8gate.validation.stage_names import CONFORMANCE


@dataclass(frozen=True, kw_only=True)
class Job:
    """Work other than training. A worker calls `function(engine, advance, *arguments)`.

    The function may call `advance` with each share of the job that it has done.
    """

    name: str
    function: Callable[..., list[Finding]]
    arguments: tuple[Any, ...] = ()
    recipes: tuple[str, ...]
    """Those that the findings depend on, and that a crash counts against."""
    steps: int
    """About what it costs, in training steps, for the progress bar."""
    reusable: bool = True
    """Whether an earlier flow's findings under the same fingerprint may stand in."""


class Work(Protocol):
    """A running flow, as a stage sees it. A crash is recorded as an error, and leaves its result out."""

    @property
    def config(self) -> Config: ...

    @property
    def arms(self) -> Mapping[Request, Arm]:
        """Those that this flow has trained or reused so far."""

    @property
    def saved_cases(self) -> Path:
        """The folder for failing inputs."""

    def expect(self, work: Iterable[Request | Job]) -> None:
        """Count these in the time left, before they are asked for."""

    def train(self, requests: Iterable[Request], doing: str) -> None:
        """Add these arms to `arms`, side by side. One that crashed earlier in the flow is not tried again."""

    def run(self, jobs: Sequence[Job], doing: str) -> dict[str, list[Finding]]:
        """The findings of these jobs, by their names."""

    def say(self, line: str) -> None:
        """Tell the user something now."""

    def noting_errors(self, doing: object, *recipes: str) -> AbstractContextManager[None]:
        """Record a `CannotJudge` from the block against these recipes, or against all, and go on."""


class Stage(Protocol):
    def require_fit(self, engine: Engine) -> None:
        """In a worker, before any work starts: raise `CannotJudge` for a set-up that this stage cannot take."""
        return

    def subjects(self, config: Config) -> Sequence[str]:
        """Those that it owes findings. The flow records the stage as skipped for each that gets none."""
        return config.recipes

    def expected(self, work: Work) -> Sequence[Request | Job]:
        """What it needs if all goes well, so that the time left means something from the start."""

    def judge(self, work: Work, earlier: Sequence[Finding]) -> list[Finding]:
        """Its findings, given those of the stages before it."""


def open_stage(name: str) -> Stage:
    stage: Stage = pkgutil.resolve_name(f"fp8gate.stages.{name}.stage:STAGE")
    return stage


def conforming(config: Config, findings: Sequence[Finding]) -> list[str]:
    """The recipes that go on to the costly stages: their conformance, if asked for, was judged and did not fail."""
    if CONFORMANCE not in config.stages:
        return list(config.recipes)
    judged = [each for each in findings if each.stage == CONFORMANCE and each.check != "stage"]
    return not_failed([name for name in config.recipes if any(each.subject == name for each in judged)], judged)


def not_failed(recipes: Sequence[str], findings: Sequence[Finding]) -> list[str]:
    return [recipe for recipe in recipes if not failed(each for each in findings if each.subject == recipe)]
