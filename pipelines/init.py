"""The Prefect flow of `fp8gate init`. It trains on the main flow's tasks, and records no evidence."""

from pathlib import Path
from typing import Any

from prefect import State, flow

from fp8gate.pipelines.prefect_records import log_findings, name_the_run, state_of
from fp8gate.pipelines.preparation import prepared
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.session import Session, current_session, subflow
from fp8gate.pipelines.target import Arguments, Target
from fp8gate.stages.tools.first_config.first_try import STAGE, shortened, try_out
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.wording import some

DATA_SUFFIXES = (".bin", ".npy", ".npz", ".idx", ".parquet", ".arrow", ".jsonl", ".pkl", ".txt")
DATA_FOLDERS = ("data", "dataset", "datasets", "corpus")


@flow(name="fp8gate init", persist_result=False)
def try_settings(overrides: list[str] | None = None, config: str | None = None, repo: str = ".") -> State[Any]:
    """Try a repository's settings on one short arm. The parameters are those of the main flow."""

    def report() -> Report:
        with prepared(Arguments.of(overrides or (), config, repo, None, False)) as preparation:
            name_the_run(preparation.target.config.profile)
            session = Session(preparation, shortened(preparation.target.config), "init")
            subflow(session, STAGE, train_briefly)
            session.report.findings.extend(_ignored_data(preparation.target))
            preparation.report = session.report
            return session.report

    return state_of(report)


def train_briefly() -> State[Any]:
    def report() -> Report:
        with current_session() as session:
            with session.noting_errors(STAGE):
                session.report.findings.extend(try_out(session))
            log_findings(session.report)
            return session.report

    return state_of(report)


def _ignored_data(target: Target) -> list[Finding]:
    """A guess by name for another trainer, since the files that it reads cannot be seen."""
    if not (root := git.root_of(target.directory)):
        return []
    ignored, config = [root / name for name in git.listing(root).ignored], target.config
    if not config.engine.built_in_loop:
        named = [Path(each) for each in getattr(config.engine, "inputs", ()) if Path(each).is_absolute()]
        data = [each for each in ignored if each.suffix in DATA_SUFFIXES or each.name in DATA_FOLDERS]
        data = [each for each in data if not any(map(each.is_relative_to, named))]
        cure = "if the trainer reads that, give it the absolute path, and name the same path in engine.inputs"
    elif (path := getattr(config.data, "path", None)) and not Path(path).is_absolute():
        own = (target.directory / path).resolve()
        data = [each for each in ignored if own.is_relative_to(each) or each.is_relative_to(own)]
        cure = f"set data.path to {own}"
    else:
        return []
    names = some((each.relative_to(root) for each in data), 3)
    message = f"git ignores {names}, so the fresh checkouts of `run --commit`, `serve` and CI will lack it; {cure}"
    return [Finding(STAGE, "data", "data", Status.WARN, message, required=False)] if data else []
