"""Starting what a flow needs, running it, and recording its verdict."""

import contextlib
import importlib
import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import httpx
from filelock import FileLock

from fp8gate.conf.schema import Config
from fp8gate.pipelines.jobs import command as own_trainer
from fp8gate.pipelines.jobs import stages as jobs
from fp8gate.pipelines.reuse import fingerprints
from fp8gate.pipelines.reuse.survey import Setup
from fp8gate.pipelines.runtime.git import Revision
from fp8gate.pipelines.runtime.home import make_home, naming_a_full_disk, new_log
from fp8gate.pipelines.runtime.prefect_server import await_records, connected, prefect_server
from fp8gate.pipelines.runtime.progress import Meter
from fp8gate.pipelines.tracking import earlier_flows, earlier_speed
from fp8gate.pipelines.tracking.tracker import Tracker, open_client, patiently
from fp8gate.pipelines.workers.ray_cluster import open_workers
from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, Request
from fp8gate.validation.credentials import redact, redacted, scrubbed
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.report.layers import layer_errors
from fp8gate.validation.stage_names import CONVERGENCE, SERVING

if TYPE_CHECKING:
    from fp8gate.pipelines.tasks import Session

MANY_EPOCHS = 4
"""Beyond this, a language model starts to learn its training data by heart."""
RECORDED_BASELINES = 32
"""Seeds whose baseline's loss goes into the evidence, which must fit into one MLflow tag."""


def launch(
    config: Config,
    directory: Path,
    revision: Revision,
    command: Sequence[str] = (),
    out_of_bounds: Path | None = None,
    *,
    once: bool = False,
) -> Report:
    """Judge `config` with `directory` as the workers' working directory. `command` would do so again.

    When `directory` is a checkout, no code may come from `out_of_bounds`, the working tree. With `once`, the verdict
    that the same tree already has under these settings and in this environment is repeated.
    """
    home = make_home()
    with naming_a_full_disk(home), contextlib.ExitStack() as stack:
        log = stack.enter_context(scrubbed(new_log()))
        url = stack.enter_context(prefect_server(home, log))
        workers = stack.enter_context(open_workers(config, directory, log))
        meter = stack.enter_context(Meter())
        workers.grow_to(1)
        setup = _while_importing(lambda: workers.call(meter.advance, jobs.survey, config, out_of_bounds))
        meter.say(_introduction(config, setup, revision))
        # A new store's migration runs while Prefect's server is still starting.
        open_client()
        evidence = _evidence(config, setup, revision)
        # A served checkpoint can change under its name, and no fingerprint covers it.
        if once and SERVING not in config.stages:
            stack.enter_context(FileLock(home / "locks" / f"{evidence.tree}-{evidence.fingerprint}.lock"))
            if earlier := earlier_flows.earlier_verdict(evidence):
                meter.say(f"Already judged, in MLflow run {earlier.extra['mlflow_run']}")
                return replace(earlier, extra=earlier.extra | {"repeated": True})
        if CONVERGENCE in config.stages and (plan := earlier_flows.pool_for(evidence)):
            config = earlier_flows.pooled(config, plan)
            evidence = replace(evidence, seeds=list(plan.seeds), looks=list(plan.looks), pairs=plan.looks[0])
            meter.say(
                f"Pooled with {plan.earlier_seeds} seeds of earlier flows on the same code: looking at "
                f"{', '.join(map(str, plan.looks))} pairs, under bounds for {config.parity.all_looks} looks in all"
            )
        count = workers.spread(setup.hardware["device"], config.engine.ranks, config.workers)
        # Imported only now, after the settings that Prefect reads on import.
        from fp8gate.pipelines.tasks import Session

        stack.enter_context(connected(url, log))
        tracker = Tracker(evidence, asdict(config))
        session = Session(config=config, setup=setup, home=home, workers=workers, tracker=tracker, meter=meter)
        try:
            return _judge(session, revision, count, _shell_line(command, setup))
        except BaseException as error:
            with contextlib.suppress(CannotJudge):
                tracker.abandon()
            if isinstance(error, httpx.HTTPError):
                cause = str(error).partition("\n")[0]
                raise CannotJudge(f"Prefect's server failed ({cause}); run again: finished work is kept") from error
            raise


def _while_importing(survey: Callable[[], Setup]) -> Setup:
    """MLflow and Prefect take as long to import here as torch does in the worker."""
    thread = ThreadPoolExecutor(1)
    surveying = thread.submit(survey)
    thread.shutdown(wait=False)
    for module in ("mlflow.tracking", "prefect.flow_engine"):
        if not surveying.done():
            importlib.import_module(module)
    return surveying.result()


def _judge(session: "Session", revision: Revision, workers: int, command: str | None) -> Report:
    from prefect.task_runners import ThreadPoolTaskRunner

    from fp8gate.pipelines.flow import validate
    from fp8gate.pipelines.publish import publish
    from fp8gate.pipelines.tasks import SESSION

    SESSION.set(session)
    config, tracker, say = session.config, session.tracker, session.meter.say
    # Twice the workers, so that none waits while a finished arm is being logged.
    runner: ThreadPoolTaskRunner[object] = ThreadPoolTaskRunner(max_workers=2 * workers)
    report, flow_run = validate.with_options(task_runner=runner)(f"{config.profile}, {revision}")
    if config.engine.kind == "command":
        session.setup, tracker.evidence = own_trainer.observed(session.setup, tracker.evidence, session.arms.values())
    tracker.evidence = replace(tracker.evidence, baseline_losses=_baseline_losses(session, report))
    try:
        report.findings.extend(patiently(lambda: _against_history(session, report), say))
    except CannotJudge as error:
        report.errors.append(f"comparing with earlier flows: {error}")
    report = replace(report, extra=_description(config, session.setup, revision, tracker.run_id))
    report.extra["arms"] = [
        asdict(request) | {"folder": str(arm.folder), "reused": request in session.reused}
        for request, arm in session.arms.items()
    ]
    report.extra.update(command=command, reused=sorted(session.reused_jobs), workload=tracker.evidence.workload)
    report.extra["layer_errors"] = layer_errors(session.usual_arms)
    report = Report.from_json(redacted(report.to_json()))
    try:
        patiently(lambda: tracker.finish(report), say)
    except CannotJudge as error:
        report.errors.append(f"the verdict was not recorded: {error}")
    report.extra["reports"] = str(publish(report, session, flow_run))
    # The verdict is on record, whatever becomes of Prefect's server.
    with contextlib.suppress(Exception):
        await_records(flow_run, session.tasks)
    return report


def _against_history(session: "Session", report: Report) -> list[Finding]:
    """The findings that need earlier flows."""
    tracker, directory = session.tracker, session.workers.directory
    slowdowns = earlier_speed.judge(tracker.evidence, report.findings, session.config.throughput, directory)
    return earlier_flows.judge_baseline(tracker.evidence, tracker.run_id, directory) + slowdowns


def _baseline_losses(session: "Session", report: Report) -> list[float]:
    """Of the seeds that parity was judged on, so none if the baseline was unsound."""
    judged = [each.details.get("seeds", ()) for each in report.findings if each.check == "parity"]
    arms = (
        session.arms[Request(BASELINE, seed, session.config.train.steps)] for seed in max(judged, key=len, default=())
    )
    return [float(f"{arm.final(HELD_OUT_LOSS):.8g}") for arm in arms][:RECORDED_BASELINES]


def _evidence(config: Config, setup: Setup, revision: Revision) -> Evidence:
    parity = config.parity
    return Evidence(
        profile=config.profile,
        commit=revision.commit,
        tree=revision.tree,
        dirty=revision.dirty,
        attested=config.engine.kind != "command",
        margin=parity.margin,
        least_progress=parity.least_progress,
        steps=config.train.steps,
        long_steps=config.stability.long_steps,
        pairs=parity.planned_looks[0],
        parameters=setup.parameters,
        backends=setup.backends,
        emulated=list(setup.emulated),
        engine=config.engine.kind,
        versions=setup.versions,
        hardware=setup.hardware,
        data_digest=setup.data_digest,
        workload=fingerprints.of_workload(config, setup),
        fingerprint=fingerprints.of_flow(config, setup),
        trials=fingerprints.of_trials(config, setup),
        asked=fingerprints.digest([parity.planned_seeds, parity.planned_looks, parity.margin]),
        seeds=list(parity.planned_seeds),
        looks=list(parity.planned_looks),
    )


def _description(config: Config, setup: Setup, revision: Revision, run_id: str) -> dict[str, object]:
    source = {"commit": revision.commit, "tree": revision.tree, "dirty": revision.dirty}
    source |= {"commit_subject": revision.subject, "branch": revision.branch}
    return {"profile": config.profile, **source, "mlflow_run": run_id, "config": asdict(config), "setup": asdict(setup)}


def _shell_line(command: Sequence[str], setup: Setup) -> str | None:
    """With the environment variables that change what the libraries compute."""
    variables = [f"{name}={shlex.quote(value)}" for name, value in setup.variables.items()]
    return " ".join([*variables, shlex.join(map(redact, command))]) if command else None


def _introduction(config: Config, setup: Setup, revision: Revision) -> str:
    if config.engine.kind == "command":
        return f"Profile {config.profile}, {revision}\n{own_trainer.introduction(config.engine)}"
    backends = ", ".join(f"{recipe} on {setup.backend_label(recipe)}" for recipe in config.recipes)
    lines = [
        f"Profile {config.profile}, {revision}: {setup.parameters / 1e6:.3g}M parameters on {setup.hardware['name']}",
        f"Backends: {backends}",
    ]
    if setup.epochs and setup.epochs > MANY_EPOCHS:
        lines.append(f"Note: the longest arm repeats the training data {setup.epochs:.0f} times; give it more data")
    return "\n".join(lines)
