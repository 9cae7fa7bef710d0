"""The end of a flow: holding it to earlier flows, recording its verdict, and writing its reports."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from prefect import task

from fp8gate.pipelines.jobs.gemm_errors import model_gemm_errors
from fp8gate.pipelines.prefect_records import attach, log_findings
from fp8gate.pipelines.reuse import fingerprints, kept_results
from fp8gate.pipelines.reuse.tree_digests import ignored_code_used
from fp8gate.pipelines.session import Session
from fp8gate.pipelines.tasks import UNCACHED
from fp8gate.pipelines.tracking import (
    earlier_flows,
    earlier_quality,
    earlier_speed,
    flow_evidence,
    history,
    results_table,
    run_page,
)
from fp8gate.pipelines.tracking.tracker import Tracker, patiently
from fp8gate.validation.atomic_files import write_text
from fp8gate.validation.credentials import redact, redacted
from fp8gate.validation.errors import CannotJudge, one_line
from fp8gate.validation.findings import Finding, Report, Verdict
from fp8gate.validation.gate.policy import ran_ignored_code
from fp8gate.validation.report import GemmErrors, Outcome, PastFlow, render_html, render_junit, render_markdown
from fp8gate.validation.report.flow_facts import ArmEntry, FlowFacts
from fp8gate.validation.report.layers import layer_errors
from fp8gate.validation.rules.change import error_ranges


def conclude(session: Session) -> Report:
    tracker = session.tracker
    assert tracker
    session.setup, tracker.evidence = flow_evidence.observed(session.setup, tracker.evidence, session.arms.values())
    losses = flow_evidence.baseline_losses(session.arms, session.config.train.steps, session.report.findings)
    tracker.evidence = replace(tracker.evidence, baseline_losses=losses)
    _note_ignored_code(session, tracker)
    _as_task(session, "compare with earlier flows", lambda: _compare_with_history(session, tracker))
    report = Report.from_json(redacted(replace(session.report, extra=_facts(session, tracker).to_json()).to_json()))
    _as_task(session, "record the verdict in MLflow", lambda: _record(report, tracker, session.say))
    session.preparation.report = report
    with suppress(Exception):
        _as_task(
            session, "write the reports", lambda: report.extra.update(reports=str(publish(report, session, tracker)))
        )
    return report


def record_any_failure(session: Session) -> None:
    """After each stage, so that a cancel, a timeout or a later crash cannot erase what it found."""
    tracker = session.tracker
    if tracker and tracker.counts and session.report.verdict is Verdict.FAIL:
        _note_ignored_code(session, tracker)
        _, evidence = flow_evidence.observed(session.setup, tracker.evidence, session.arms.values())
        tracker.record_failure(evidence.concluded(Report.from_json(redacted(session.report.to_json()))))


def _note_ignored_code(session: Session, tracker: Tracker) -> None:
    """It makes the tree dirty. That shows only now, since a module may be imported at any step.

    For a trainer of the user's own, `attach` tells.
    """
    target, used = session.preparation.target, session.setup.workload_digest
    if target.revision.dirty or target.out_of_bounds or not (used and session.config.engine.built_in_loop):
        return
    if ignored := ignored_code_used(used, target.directory):
        revision, again = replace(target.revision, changed=tuple(ignored)), replace(target.again, commit=None)
        session.preparation.target = replace(target, revision=revision, again=again)
        tracker.evidence = replace(tracker.evidence, dirty=True, ignored_code=ignored[0])
        session.say(f"Note: the gate will not count this flow: {ran_ignored_code(ignored[0])}")


@task(name="conclude", task_run_name="{title}", **UNCACHED)
def _step(title: str, action: Callable[[], None]) -> None:
    action()


def _as_task(session: Session, title: str, action: Callable[[], None]) -> None:
    state = _step(title, action, return_state=True)
    session.preparation.last_task = state.state_details.task_run_id
    state.result()


def _compare_with_history(session: Session, tracker: Tracker) -> None:
    """The approved baseline, and the speed, gap and layers' errors at an earlier commit."""
    report, directory = session.report, session.preparation.target.directory

    def judge() -> list[Finding]:
        slowdowns = earlier_speed.judge(tracker.evidence, report.findings, session.config.throughput, directory)
        changes = earlier_quality.judge(
            tracker.evidence, session.config, report.findings, session.usual_arms, directory
        )
        approvable = tracker.run_id if tracker.counts else "RUN_ID"
        return earlier_flows.judge_baseline(tracker.evidence, approvable, directory) + slowdowns + changes

    with session.noting_errors("comparing with earlier flows"):
        report.findings.extend(found := patiently(judge, session.say))
        log_findings(Report(found))


def _record(report: Report, tracker: Tracker, say: Callable[[str], None]) -> None:
    try:
        patiently(lambda: tracker.finish(report), say)
    except CannotJudge as error:
        report.errors.append(f"the verdict was not recorded: {error}")


def _facts(session: Session, tracker: Tracker) -> FlowFacts:
    target, setup = session.preparation.target, session.setup
    # The environment variables change what the libraries compute.
    variables = [f"{name}={shlex.quote(value)}" for name, value in setup.variables.items()]
    return FlowFacts(
        profile=session.config.profile,
        commit=target.revision.commit,
        tree=target.revision.tree,
        dirty=target.revision.dirty,
        commit_subject=target.revision.subject,
        branch=target.revision.branch,
        folder=target.revision.folder,
        config_file=target.file,
        model=tracker.evidence.model,
        mlflow_run=tracker.run_id,
        no_evidence=not tracker.counts,
        config=asdict(session.config),
        setup=asdict(setup),
        arms=[
            cast(ArmEntry, asdict(request) | {"folder": str(arm.folder), "reused": request in session.reused_arms})
            for request, arm in session.arms.items()
        ],
        command=" ".join([*variables, shlex.join(map(redact, ["fp8gate", *target.again.command()]))]),
        reused=sorted(session.reused_jobs),
        workload=tracker.evidence.workload,
        layer_errors=layer_errors(session.usual_arms),
        error_ranges=error_ranges(session.usual_arms),
    )


def publish(report: Report, session: Session, tracker: Tracker) -> Path:
    """Write the three reports into the folder that is returned.

    The verdict is on record by now, so a part that fails is announced and changes neither it nor the other parts.
    """
    folder = session.home / "reports" / tracker.run_id

    @contextmanager
    def attempt(doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            session.meter.say(f"Note: could not {doing}: {redact(one_line(error))}")

    trend: Sequence[PastFlow] = ()
    gemm_errors: Sequence[GemmErrors] = ()
    with attempt("read the earlier flows"):
        trend = history.trend(tracker.run_id) if tracker.counts else ()
    with attempt("model the GEMM errors"):
        gemm_errors = _gemm_errors(session)
    outcome = Outcome(report, session.usual_arms, trend, gemm_errors)
    renderers: dict[str, Callable[[], str]] = {
        "junit.xml": lambda: render_junit(report),
        "summary.md": lambda: render_markdown(outcome),
        "report.html": lambda: render_html(outcome),
    }
    for name, render in renderers.items():
        with attempt(f"write {name}"):
            folder.mkdir(parents=True, exist_ok=True)
            write_text(folder / name, render())
    with attempt("log the reports"):
        tracker.log_files(folder)
    with attempt("describe the flow in MLflow"):
        run_page.describe(tracker, outcome)
    with attempt("add the flow to MLflow's table of results"):
        results_table.add(tracker, outcome)
    with attempt("attach the summary to the Prefect flow run"):
        attach(outcome)
    return folder


def _gemm_errors(session: Session) -> list[GemmErrors]:
    if not session.config.engine.built_in_loop:
        return []
    key = fingerprints.of_job("GEMM errors", list(session.config.recipes), session.config, session.setup)
    if kept := kept_results.recall(session.home, key):
        return [GemmErrors(name, tuple(users), dict(errors)) for name, users, errors in kept]
    modelled = session.preparation.workers.call(
        session.meter.advance, model_gemm_errors, session.config, session.preparation.setup
    )
    kept_results.keep(
        session.home, key, [(each.accumulation, each.users, list(each.errors.items())) for each in modelled]
    )
    return modelled
