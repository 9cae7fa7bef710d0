"""The serving stage's part of the flow."""

from collections.abc import Sequence
from pathlib import Path

from prefect import task

from fp8gate.pipelines import tasks
from fp8gate.pipelines.jobs import serving
from fp8gate.pipelines.tasks import SESSION, Session
from fp8gate.stages.training.kept_weights import served_arm, serves_trained
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.serving import CHECKPOINT
from fp8gate.validation.stage_names import SERVING


def judge_serving(session: Session, recipes: Sequence[str]) -> list[Finding]:
    """What each of these recipes trained with the first seed, or else the checkpoint."""
    config = session.config
    if SERVING not in config.stages:
        return []
    arms: dict[str, Path | None] = {CHECKPOINT: None}
    faults: list[Finding] = []
    if serves_trained(config):
        requests = {recipe: served_arm(config, recipe) for recipe in recipes}
        session.train(requests.values(), "training the models to serve")
        arms = {recipe: session.arms[each].folder for recipe, each in requests.items() if each in session.arms}
        # What the probes found wrong counts whichever stage trained the arm.
        probed = (one for recipe in arms for one in session.arms[requests[recipe]].findings)
        faults = [each for each in probed if each.status is Status.FAIL]
    session.meter.expect(serving.STEPS * len(arms))
    session.meter.begin(SERVING)
    results = session.gather({name: serve.submit(name, arm) for name, arm in arms.items()}, "serving {}".format)
    missing = "serving was not judged, after an earlier failure or error"
    return faults + [
        finding
        for subject in (config.recipes if serves_trained(config) else [CHECKPOINT])
        for finding in results.get(subject) or [Finding(SERVING, "stage", subject, Status.SKIPPED, missing)]
    ]


@task(task_run_name="serving {subject}", **tasks._OPTIONS)
def serve(subject: str, arm: Path | None) -> list[Finding]:
    """Never reused from an earlier flow: a checkpoint can change under its name."""
    session = SESSION.get()
    return session.workers.call(session.meter.advance, serving.run, session.config, session.setup, subject, arm)
