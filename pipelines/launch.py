"""Starting what a flow needs, running it, and recording its verdict."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from fp8gate.conf.schema import Config
from fp8gate.pipelines import jobs
from fp8gate.pipelines.commits import Revision
from fp8gate.pipelines.home import make_home, new_log, redact
from fp8gate.pipelines.orchestration import await_records, connected, prefect_server
from fp8gate.pipelines.progress import Meter
from fp8gate.pipelines.setup import Setup
from fp8gate.pipelines.tracking import Tracker, open_client, redacted
from fp8gate.pipelines.workers import Workers, default_count
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.evidence import Evidence
from fp8gate.validation.findings import Report
from fp8gate.validation.report.layers import layer_errors

MANY_EPOCHS = 4
"""Beyond this, a language model starts to learn its training data by heart."""


def launch(
    config: Config, directory: Path, revision: Revision, command: Sequence[str] = (), out_of_bounds: Path | None = None
) -> Report:
    """Judge `config` with `directory` as the workers' working directory. `command` would do so again.

    When `directory` is a checkout, no code may come from `out_of_bounds`, the working tree.
    """
    home, log = make_home(), new_log()
    with Workers(directory, log) as workers, prefect_server(home, log) as url, Meter() as meter:
        workers.grow_to(1)
        setup = workers.call(meter.advance, jobs.survey, config, out_of_bounds)
        meter.say(_introduction(config, setup, revision))
        workers.grow_to(count := config.workers or default_count(setup.hardware["device"]))
        # Imported only now, after the settings that Prefect reads on import.
        from prefect.task_runners import ThreadPoolTaskRunner

        from fp8gate.pipelines.flow import validate
        from fp8gate.pipelines.publishing import publish
        from fp8gate.pipelines.tasks import SESSION, Session

        # A new store's migration runs while Prefect's server is still starting.
        open_client()
        with connected(url, log):
            evidence = _evidence(config, setup, revision)
            tracker = Tracker(evidence, asdict(config))
            session = Session(config=config, setup=setup, home=home, workers=workers, tracker=tracker, meter=meter)
            SESSION.set(session)
            # Twice the workers, so that none waits while a finished arm is being logged.
            runner: ThreadPoolTaskRunner[object] = ThreadPoolTaskRunner(max_workers=2 * count)
            try:
                report, flow_run = validate.with_options(task_runner=runner)(f"{config.profile}, {revision}")
            except BaseException:
                with contextlib.suppress(CannotJudge):
                    tracker.abandon()
                raise
            report = replace(report, extra=_description(session.config, setup, revision, tracker.run_id))
            report.extra["arms"] = [
                asdict(request) | {"folder": str(arm.folder), "reused": request in session.reused}
                for request, arm in session.arms.items()
            ]
            report.extra["command"] = _shell_line(command, setup)
            report.extra["layer_errors"] = layer_errors(list(session.arms.values()))
            report = Report.from_json(redacted(report.to_json()))
            try:
                tracker.finish(report)
            except CannotJudge as error:
                report.errors.append(f"the verdict was not recorded: {error}")
            report.extra["reports"] = str(publish(report, session, flow_run))
            await_records(flow_run, session.tasks)
    return report


def _evidence(config: Config, setup: Setup, revision: Revision) -> Evidence:
    return Evidence(
        profile=config.profile,
        commit=revision.commit,
        tree=revision.tree,
        dirty=revision.dirty,
        attested=True,
        margin=config.parity.margin,
        least_progress=config.parity.least_progress,
        steps=config.train.steps,
        long_steps=config.stability.long_steps,
        pairs=config.parity.planned_looks[0],
        parameters=setup.parameters,
        backends=setup.backends,
        emulated=list(setup.emulated),
        versions=setup.versions,
        hardware=setup.hardware,
        data_digest=setup.data_digest,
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
    backends = ", ".join(f"{recipe} on {setup.backend_label(recipe)}" for recipe in config.recipes)
    lines = [
        f"Profile {config.profile}, {revision}: {setup.parameters / 1e6:.3g}M parameters on {setup.hardware['name']}",
        f"Backends: {backends}",
    ]
    if setup.epochs and setup.epochs > MANY_EPOCHS:
        lines.append(f"Note: the longest arm repeats the training data {setup.epochs:.0f} times; give it more data")
    return "\n".join(lines)
