"""What a worker runs for the serving stage. Torch is imported inside the job."""

from pathlib import Path

from fp8gate.conf.schema import Config
from fp8gate.pipelines.jobs.stages import plan_for
from fp8gate.pipelines.reuse.survey import Setup
from fp8gate.pipelines.workers.local import Advance
from fp8gate.stages.training.kept_weights import WEIGHTS_FILE
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

STEPS = 300
"""About what judging one model costs, in training steps, for the progress bar."""


def run(advance: Advance, config: Config, setup: Setup, subject: str, arm: Path | None) -> list[Finding]:
    from fp8gate.stages.serving.stage import judge_serving

    weights = arm / WEIGHTS_FILE if arm else None
    if weights and not weights.is_file():
        raise CannotJudge(f"the arm in {arm} kept no weights; name a model with serving.checkpoint")
    plan, done = plan_for(config, setup), 0.0

    def advance_by(share: float) -> None:
        nonlocal done
        advance(round(STEPS * (done + share)) - round(STEPS * done))
        done += share

    return judge_serving(config, plan.workload, plan.device, subject, weights, advance_by)
