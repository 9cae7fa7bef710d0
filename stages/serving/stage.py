"""The optional fifth stage: does a model answer as well when it is served in FP8?"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from fp8gate.conf.schema import Config
from fp8gate.stages.protocol import Job, Stage, Work, conforming, not_failed
from fp8gate.stages.training.engines.protocol import Engine
from fp8gate.stages.training.kept_weights import WEIGHTS_FILE, served_arm, serves_trained
from fp8gate.validation.arms import Arm, Request
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.serving import CHECKPOINT
from fp8gate.validation.stage_names import SERVING

if TYPE_CHECKING:
    from fp8gate.stages.training.engines.local import LocalEngine

STEPS = 300
"""About what judging one model costs."""


class Serving(Stage):
    def require_fit(self, engine: Engine) -> None:
        from fp8gate.stages.serving.evaluation import require_servable

        # The settings refuse this stage under any other engine.
        require_servable(engine.config, cast("LocalEngine", engine).workload)

    def subjects(self, config: Config) -> Sequence[str]:
        return config.recipes if serves_trained(config) else [CHECKPOINT]

    def expected(self, work: Work) -> Sequence[Request | Job]:
        arms = [served_arm(work.config, name) for name in work.config.recipes if serves_trained(work.config)]
        return [*arms, *(_job(subject, None) for subject in self.subjects(work.config))]

    def judge(self, work: Work, earlier: Sequence[Finding]) -> list[Finding]:
        """What each sound recipe trained with the first seed, or else the checkpoint."""
        config, jobs = work.config, [_job(CHECKPOINT, None)]
        arms: list[Arm] = []
        if serves_trained(config):
            requests = [served_arm(config, name) for name in not_failed(conforming(config, earlier), earlier)]
            work.train(requests, "training the models to serve")
            arms = [work.arms[request] for request in requests if request in work.arms]
            jobs = [_job(arm.request.precision, arm.folder) for arm in arms]
        # What the probes found wrong counts whichever stage trained the arm.
        faults = [each for arm in arms for each in arm.findings if each.status is Status.FAIL]
        return faults + [each for found in work.run(jobs, SERVING).values() for each in found]


STAGE = Serving()


def _job(subject: str, arm: Path | None) -> Job:
    """Never reused from an earlier flow: a checkpoint can change under its name."""
    name = f"serving {subject}"
    return Job(name=name, function=_evaluate, arguments=(subject, arm), recipes=(subject,), steps=STEPS, reusable=False)


def _evaluate(engine: "LocalEngine", advance: Callable[[float], None], subject: str, arm: Path | None) -> list[Finding]:
    from fp8gate.stages.serving.evaluation import judge_serving

    weights = arm / WEIGHTS_FILE if arm else None
    if weights and not weights.is_file():
        raise CannotJudge(f"the arm in {arm} kept no weights; name a model with serving.checkpoint")
    return judge_serving(engine.config, engine.workload, engine.device, subject, weights, advance)
