"""The Prefect flow of `fp8gate calibrate`. It trains on the main flow's tasks, and records no evidence."""

from dataclasses import asdict, replace
from typing import Any

from prefect import State, flow

from fp8gate.pipelines.prefect_records import ProgressRecord, log_findings, name_the_run, state_of
from fp8gate.pipelines.preparation import prepared
from fp8gate.pipelines.session import Session, current_session, subflow
from fp8gate.pipelines.target import Arguments
from fp8gate.stages.convergence import calibration
from fp8gate.stages.convergence.odds import STAGE
from fp8gate.validation.findings import Report


@flow(name="fp8gate calibrate", persist_result=False)
def calibrate(
    overrides: list[str] | None = None, config: str | None = None, repo: str = ".", pairs: int = 5
) -> State[Any]:
    """Measure a workload's noise on `pairs` pairs. The other parameters are those of the main flow."""

    def report() -> Report:
        with prepared(Arguments.of(overrides or (), config, repo, None, False)) as preparation:
            settings = preparation.target.config
            name_the_run(f"{settings.profile}, {pairs} pairs")
            preparation.meter.listener = progress = ProgressRecord()
            session = Session(preparation, settings, STAGE)
            session.expect(calibration.expected(settings, pairs))
            subflow(session, STAGE, measure_noise, pairs=pairs)
            extra = {"config": asdict(settings), "seeds": list(calibration.seeds_for(pairs))}
            preparation.report = replace(session.report, extra=extra)
            progress.show(1.0)
            return preparation.report

    return state_of(report)


def measure_noise(pairs: int) -> State[Any]:
    def report() -> Report:
        with current_session() as session:
            session.report.findings.extend(calibration.calibrate(session, pairs))
            log_findings(session.report)
            return session.report

    return state_of(report)
