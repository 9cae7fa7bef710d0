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
from fp8gate.pipelines.jobs.engine import survey
from fp8gate.pipelines.runtime.git import Revision
from fp8gate.pipelines.runtime.home import make_home, naming_a_full_disk
from fp8gate.pipelines.runtime.housekeeping import flow_log
from fp8gate.pipelines.runtime.prefect_server import await_records, connected, prefect_server
from fp8gate.pipelines.runtime.progress import Meter
from fp8gate.pipelines.tracking import earlier_flows, earlier_speed, flow_evidence
from fp8gate.pipelines.tracking.tracker import Tracker, open_client, patiently
from fp8gate.pipelines.workers.ray_cluster import open_workers
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.credentials import redact, redacted
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report
from fp8gate.validation.report.layers import layer_errors
from fp8gate.validation.stage_names import CONVERGENCE, SERVING

if TYPE_CHECKING:
    from fp8gate.pipelines.tasks import Session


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
        log = stack.enter_context(flow_log())
        url = stack.enter_context(prefect_server(home, log))
        workers = stack.enter_context(open_workers(config, directory, log))
        meter = stack.enter_context(Meter())
        workers.grow_to(1)
        setup = _while_importing(lambda: workers.call(meter.advance, survey, config, out_of_bounds))
        meter.say(_introduction(config, setup, revision))
        # A new store's migration runs while Prefect's server is still starting.
        open_client()
        evidence = flow_evidence.planned(config, setup, revision)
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


def _while_importing(look: Callable[[], Setup]) -> Setup:
    """MLflow and Prefect take as long to import here as torch does in the worker."""
    thread = ThreadPoolExecutor(1)
    surveying = thread.submit(look)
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
    session.setup, tracker.evidence = flow_evidence.observed(session.setup, tracker.evidence, session.arms.values())
    tracker.evidence = replace(
        tracker.evidence,
        baseline_losses=flow_evidence.baseline_losses(session.arms, config.train.steps, report.findings),
    )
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


def _description(config: Config, setup: Setup, revision: Revision, run_id: str) -> dict[str, object]:
    source = {"commit": revision.commit, "tree": revision.tree, "dirty": revision.dirty}
    source |= {"commit_subject": revision.subject, "branch": revision.branch}
    return {"profile": config.profile, **source, "mlflow_run": run_id, "config": asdict(config), "setup": asdict(setup)}


def _shell_line(command: Sequence[str], setup: Setup) -> str | None:
    """With the environment variables that change what the libraries compute."""
    variables = [f"{name}={shlex.quote(value)}" for name, value in setup.variables.items()]
    return " ".join([*variables, shlex.join(map(redact, command))]) if command else None


def _introduction(config: Config, setup: Setup, revision: Revision) -> str:
    lines = [f"Profile {config.profile}, {revision}", "Each arm is a run of your own trainer"]
    if config.engine.built_in_loop:
        lines[0] += f": {setup.parameters / 1e6:.3g}M parameters on {setup.hardware['name']}"
        lines[1] = "Backends: " + ", ".join(f"{recipe} on {setup.backend_label(recipe)}" for recipe in config.recipes)
    return "\n".join([*lines, *(f"Note: {note}" for note in setup.notes)])
