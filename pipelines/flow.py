"""The main Prefect flow: conformance, then convergence, stability and throughput for the recipes that conform."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from filelock import FileLock
from prefect import State, flow

from fp8gate.pipelines.prefect_records import ProgressRecord, attach, log_findings, name_the_run, state_of
from fp8gate.pipelines.preparation import Preparation, introduction, prepared
from fp8gate.pipelines.publish import conclude, record_any_failure
from fp8gate.pipelines.runtime.home import make_home
from fp8gate.pipelines.session import Session, current_session, subflow
from fp8gate.pipelines.target import Arguments
from fp8gate.pipelines.tracking import earlier_flows, flow_evidence
from fp8gate.pipelines.tracking.tracker import Tracker, open_client
from fp8gate.stages.protocol import open_stage
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.report.flow_facts import FlowFacts
from fp8gate.validation.report.outcome import Outcome
from fp8gate.validation.stage_names import ALL_STAGES, CONVERGENCE, SERVING


@flow(name="fp8gate", persist_result=False)
def validate(
    overrides: list[str] | None = None,
    config: str | None = None,
    repo: str = ".",
    commit: str | None = None,
    once: bool = False,
    no_evidence: bool = False,
) -> State[Any]:
    """Judge FP8 against BF16. The flow's state is the verdict, and only a pass is completed.

    Args:
        overrides: Settings as KEY=VALUE, such as profile=commit.
        config: A file of settings. By default, the repository's fp8gate.yaml.
        repo: The folder with the code to judge.
        commit: Judge this commit in a temporary checkout, and not the working tree. This runs its code.
        once: Repeat the verdict that this tree already has under these settings, if it has one.
        no_evidence: Only try it. The flow shares the cache and is shown in MLflow, but the gate never counts it.
    """
    return state_of(
        lambda: judge(replace(Arguments.of(overrides or (), config, repo, commit, once), no_evidence=no_evidence))
    )


def judge(arguments: Arguments, run_name: str | None = None) -> Report:
    """The body of a flow that judges."""
    with prepared(arguments) as preparation, ExitStack() as stack:
        target, meter = preparation.target, preparation.meter
        name_the_run(run_name or f"{target.config.profile}, {target.revision}")
        meter.listener = progress = ProgressRecord()
        evidence = flow_evidence.planned(target.config, preparation.setup, target.revision, target.file)
        evidence = replace(evidence, passed_over=target.passed_over)
        meter.say(introduction(target, preparation.setup, evidence))
        report = _earlier_verdict(preparation, evidence, stack) if arguments.once else None
        if report is None:
            session = stack.enter_context(_tracked_session(preparation, evidence, arguments.no_evidence))
            stages = [name for name in ALL_STAGES if name in session.config.stages]
            session.expect(each for name in stages for each in open_stage(name).expected(session))
            for name in stages:
                subflow(session, name, judge_stage, stage=name)
                _record_skipped(session, name)
            report = conclude(session)
        preparation.report = report
        progress.show(1.0)
        return report


def judge_stage(stage: str) -> State[Any]:
    """One stage's subflow. Its state is the verdict on that stage alone."""

    def own_report() -> Report:
        with current_session() as session:
            findings, errors = session.report.findings, session.report.errors
            earlier, earlier_errors = list(findings), len(errors)
            findings += open_stage(stage).judge(session, earlier)
            _record_skipped(session, stage)
            record_any_failure(session)
            log_findings(report := Report(findings[len(earlier) :], errors[earlier_errors:]))
            return report

    return state_of(own_report)


def _record_skipped(session: Session, stage: str) -> None:
    """A stage that gave nothing for a subject is on record as skipped, which is never a pass."""
    judged = {each.subject for each in session.report.findings if each.stage == stage}
    message = f"{stage} was not judged, after an earlier failure or error"
    missing = [each for each in open_stage(stage).subjects(session.config) if each not in judged]
    session.report.findings.extend(Finding(stage, "stage", each, Status.SKIPPED, message) for each in missing)


def _earlier_verdict(preparation: Preparation, evidence: Evidence, stack: ExitStack) -> Report | None:
    """Another flow on the same tree and settings waits until `stack` is left."""
    # A served checkpoint can change under its name, and no fingerprint covers it.
    if SERVING in preparation.target.config.stages:
        return None
    stack.enter_context(FileLock(make_home() / "locks" / f"{evidence.tree}-{evidence.fingerprint}.lock"))
    open_client()
    if not (earlier := earlier_flows.earlier_verdict(evidence)):
        return None
    preparation.meter.say(f"Already judged, in MLflow run {FlowFacts.of(earlier).mlflow_run}")
    attach(Outcome(earlier))
    return replace(earlier, extra=earlier.extra | {"repeated": True})


@contextmanager
def _tracked_session(preparation: Preparation, evidence: Evidence, no_evidence: bool) -> Iterator[Session]:
    """With a new MLflow run, and with the seeds of earlier flows on the same code."""
    config = preparation.target.config
    open_client()
    if CONVERGENCE in config.stages and not no_evidence and (pool := earlier_flows.pool_for(evidence)):
        config = earlier_flows.pooled(config, pool)
        evidence = replace(evidence, seeds=list(pool.seeds), looks=list(pool.looks), pairs=pool.looks[0])
        preparation.meter.say(
            f"Pooled with {pool.earlier_seeds} seeds of earlier flows on the same code: looking at "
            f"{', '.join(map(str, pool.looks))} pairs, under bounds for {config.parity.all_looks} looks in all"
        )
    tracker = Tracker(evidence, asdict(config), counts=not no_evidence)
    try:
        yield Session(preparation, config, tracker.run_id, tracker)
    except BaseException:
        with suppress(CannotJudge):
            tracker.abandon()
        raise
