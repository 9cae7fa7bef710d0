"""Writing a flow's reports, and attaching them to its MLflow run and its Prefect flow run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from uuid import UUID

from fp8gate.pipelines.jobs.gemm_errors import model_gemm_errors
from fp8gate.pipelines.reuse import fingerprints, kept_results
from fp8gate.pipelines.tasks import Session
from fp8gate.pipelines.tracking import history
from fp8gate.validation.atomic_files import write_text
from fp8gate.validation.credentials import redact
from fp8gate.validation.findings import Report
from fp8gate.validation.report import GemmErrors, Outcome, PastFlow, render_html, render_junit, render_markdown


def publish(report: Report, session: Session, flow_run: UUID) -> Path:
    """Write the three reports into the folder that is returned.

    The verdict is on record by now, so a part that fails is announced and changes neither it nor the other parts.
    """
    folder = session.home / "reports" / session.tracker.run_id

    @contextmanager
    def attempt(doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = redact(str(error)).strip().partition("\n")[0] or type(error).__name__
            session.meter.say(f"Note: could not {doing}: {cause}")

    trend: Sequence[PastFlow] = ()
    gemm_errors: Sequence[GemmErrors] = ()
    with attempt("read the earlier flows"):
        trend = history.trend(session.tracker.run_id)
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
        session.tracker.log_files(folder)
    with attempt("attach the summary to the Prefect flow run"):
        attach(render_markdown(outcome), flow_run)
    return folder


def _gemm_errors(session: Session) -> list[GemmErrors]:
    key = fingerprints.of_job("GEMM errors", list(session.config.recipes), session.config, session.setup)
    if kept := kept_results.recall(session.home, key):
        return [GemmErrors(name, tuple(users), dict(errors)) for name, users, errors in kept]
    modelled = session.workers.call(session.meter.advance, model_gemm_errors, session.config, session.setup)
    kept_results.keep(
        session.home, key, [(each.accumulation, each.users, list(each.errors.items())) for each in modelled]
    )
    return modelled


def attach(markdown: str, flow_run: UUID) -> None:
    from prefect import get_client
    from prefect.client.schemas.actions import ArtifactCreate

    with get_client(sync_client=True) as client:
        client.create_artifact(ArtifactCreate(key="fp8gate", type="markdown", data=markdown, flow_run_id=flow_run))
