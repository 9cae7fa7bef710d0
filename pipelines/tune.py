"""The Prefect flow of `fp8gate tune`. It trains on the main flow's tasks, and records no evidence."""

from dataclasses import asdict, replace
from typing import Any

from prefect import State, flow

from fp8gate.pipelines.prefect_records import ProgressRecord, log_findings, name_the_run, state_of
from fp8gate.pipelines.preparation import prepared
from fp8gate.pipelines.session import Session, current_session, subflow
from fp8gate.pipelines.settings import load_policy
from fp8gate.pipelines.target import Arguments
from fp8gate.stages.tools.tuning.advice import STAGE, advise
from fp8gate.stages.tools.tuning.search import Search
from fp8gate.stages.tools.tuning.trials import USUAL_BUDGET, Trials
from fp8gate.validation.credentials import redacted
from fp8gate.validation.findings import Report


@flow(name="fp8gate tune", persist_result=False)
def tune(
    overrides: list[str] | None = None, config: str | None = None, repo: str = ".", budget: int = USUAL_BUDGET
) -> State[Any]:
    """Search for the fastest settings that pass, in `budget` whole runs. The other parameters are the main flow's."""

    def report() -> Report:
        with prepared(Arguments.of(overrides or (), config, repo, None, False)) as preparation:
            settings = preparation.target.config
            name_the_run(f"{settings.profile}, {budget} runs")
            preparation.meter.listener = progress = ProgressRecord()
            session = Session(preparation, settings, STAGE)
            subflow(session, STAGE, search_settings, budget=budget)
            extra = {"settings": [], "config": asdict(settings)} | session.report.extra
            preparation.report = Report.from_json(redacted(replace(session.report, extra=extra).to_json()))
            progress.show(1.0)
            return preparation.report

    return state_of(report)


def search_settings(budget: int) -> State[Any]:
    def report() -> Report:
        with current_session() as session:
            with session.noting_errors(STAGE):
                least_share = load_policy(None, None, default=session.config.profile).least_fp8_share
                session.report = advise(Search(Trials(session.config, session.under, budget), least_share))
            log_findings(session.report)
            return session.report

    return state_of(report)
