"""Stage 1: do a recipe's casts, GEMMs and layers compute what it declares?"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fp8gate.conf.schema import Config
from fp8gate.stages.protocol import Job, Stage, Work
from fp8gate.validation.arms import Arm, Request
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.pairing import UNSEEN
from fp8gate.validation.stage_names import CONFORMANCE

if TYPE_CHECKING:
    from fp8gate.stages.training.engines.local import LocalEngine

STEPS = 150
"""About what one recipe's conformance costs."""


class Conformance(Stage):
    def expected(self, work: Work) -> Sequence[Request | Job]:
        return _jobs(work) if work.config.engine.built_in_loop else _first_candidates(work.config)

    def judge(self, work: Work, earlier: Sequence[Finding]) -> list[Finding]:
        if work.config.engine.built_in_loop:
            return [each for found in work.run(_jobs(work), CONFORMANCE).values() for each in found]
        requests = _first_candidates(work.config)
        work.train(requests, "conformance, inside the first run of each recipe")
        return [each for request in requests if request in work.arms for each in judge_conformance(work.arms[request])]


STAGE = Conformance()


def judge_conformance(candidate: Arm) -> list[Finding]:
    """The kernels are the trainer's own, so they are checked inside it, in the first candidate."""
    if not candidate.manifest["attached"]:
        message = f"{UNSEEN}; add it, or judge curves and speed alone with stages=[convergence,stability,throughput]"
        return [Finding(CONFORMANCE, "layers", candidate.request.precision, Status.SKIPPED, message)]
    return [replace(each, stage=CONFORMANCE) for each in candidate.findings]


def _first_candidates(config: Config) -> list[Request]:
    return [Request(recipe, config.parity.planned_seeds[0], config.train.steps) for recipe in config.recipes]


def _jobs(work: Work) -> list[Job]:
    return [
        Job(
            name=f"conformance of {name}",
            function=_check,
            arguments=(name, work.saved_cases),
            recipes=(name,),
            steps=STEPS,
        )
        for name in work.config.recipes
    ]


def _check(engine: "LocalEngine", advance: object, recipe: str, saved_cases: Path) -> list[Finding]:
    from fp8gate.stages.conformance.checks import check_conformance

    return check_conformance(engine, recipe, engine.config.parity.planned_seeds[0], saved_cases)
