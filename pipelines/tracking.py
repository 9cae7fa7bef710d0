"""MLflow: a parent run per flow, a child per arm, and the evidence that the gate reads back."""

import json
import logging
import math
import os
import re
import tempfile
import threading
import time
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from fp8gate.pipelines.home import home, make_home, redact, switch_off_telemetry
from fp8gate.validation.arms import Arm
from fp8gate.validation.difference import flatten
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.evidence import Evidence
from fp8gate.validation.files import strict
from fp8gate.validation.findings import Report, Verdict
from fp8gate.validation.report import PastFlow

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "fp8gate"
FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
"""Tells MLflow's pages that the experiment holds training runs and not traces."""
EVIDENCE_TAG = "fp8gate.evidence"
TREE_TAG = "fp8gate.tree"
PARAMETER_LENGTH = 6000
"""MLflow's limit. The config artifact holds the whole value."""
TREND_FLOWS = 30
_REFUSED_IN_KEYS = re.compile(r"[^\w\-./ ]|\.(?=/|$)|(?<![^/])\.", re.ASCII)


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def store_exists() -> bool:
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or (home() / "mlflow.db").exists()


@contextmanager
def reaching_mlflow() -> Iterator[None]:
    """Turn whatever MLflow or its database raises into one line without credentials."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except CannotJudge:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise CannotJudge(redact(f"MLflow at {tracking_uri()}: {cause}")) from None


def open_client() -> "MlflowClient":
    switch_off_telemetry()
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    # Two first opens of a new SQLite file corrupt it.
    with reaching_mlflow(), FileLock(make_home() / "mlflow.lock"):
        from mlflow import MlflowClient

        for library in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(library).setLevel(logging.CRITICAL)
        client = MlflowClient(tracking_uri())
        if client.get_experiment_by_name(EXPERIMENT) is None:
            # A server keeps artifacts itself. With a bare database they would land in the working directory.
            on_server = tracking_uri().startswith(("http", "databricks"))
            client.create_experiment(EXPERIMENT, None if on_server else (home() / "artifacts").as_uri(), FOR_TRAINING)
    return client


def experiment_id(client: "MlflowClient") -> str:
    experiment = client.get_experiment_by_name(EXPERIMENT)
    assert experiment
    return str(experiment.experiment_id)


def find_evidence(tree: str) -> dict[str, Evidence]:
    """The flows of a git tree by run ID, newest first. One that was deleted in MLflow counts only if it failed."""
    if not store_exists():
        return {}
    client, found, token = open_client(), {}, None
    from mlflow.entities import ViewType

    with reaching_mlflow():
        query = f"tags.`{TREE_TAG}` = '{tree}'"
        while True:
            page = client.search_runs([experiment_id(client)], query, ViewType.ALL, page_token=token)
            for run in page:
                evidence = Evidence.from_json(json.loads(run.data.tags[EVIDENCE_TAG]))
                if run.info.lifecycle_stage == "active" or evidence.verdict == Verdict.FAIL:
                    found[run.info.run_id] = evidence
            if not (token := page.token):
                return found


def read_report(run_id: str) -> bytes:
    """The JSON report of a finished flow."""
    if not store_exists():
        raise CannotJudge(f"{home()} holds no runs; set FP8GATE_HOME or MLFLOW_TRACKING_URI")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    client = open_client()
    with reaching_mlflow(), tempfile.TemporaryDirectory() as folder:
        if "fp8gate.verdict" not in client.get_run(run_id).data.tags:
            raise CannotJudge(f"MLflow run {run_id} is not a finished flow; name a parent run that has a verdict")
        return Path(client.download_artifacts(run_id, "report.json", folder)).read_bytes()


def redacted(value: Any) -> Any:
    """Settings or a report, with no credential in any of their strings."""
    if isinstance(value, Mapping):
        return {redacted(key): redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    return redact(value) if type(value) is str else value


class Tracker:
    """One flow's runs. The parent holds no verdict until `finish`, so an unfinished flow is never evidence."""

    def __init__(self, evidence: Evidence, settings: Mapping[str, Any]) -> None:
        self.client, self.evidence = open_client(), evidence
        self._one_writer = threading.Lock()
        self._name = f"{evidence.profile} {(evidence.commit or 'no-commit')[:10]}{' dirty' * evidence.dirty}"
        self._tags = {"fp8gate.profile": evidence.profile, "fp8gate.dirty": str(evidence.dirty).lower()}
        self._tags |= {"mlflow.source.git.commit": evidence.commit} if evidence.commit else {}
        tags = {EVIDENCE_TAG: json.dumps(evidence.to_json())} | ({TREE_TAG: evidence.tree} if evidence.tree else {})
        described = {"versions": evidence.versions, "hardware": evidence.hardware, "data_digest": evidence.data_digest}
        with reaching_mlflow():
            self.experiment = experiment_id(self.client)
            self.run_id = self._create(self._name, tags, {**settings, **described})
            self.client.log_dict(self.run_id, strict(redacted(settings)), "config.yaml")

    def log_arm(self, arm: Arm) -> None:
        """Every arm has the same metric names, so MLflow's compare view overlays them."""
        described = {key: value for key, value in arm.manifest.items() if key not in ("inputs", "request", "rows")}
        points = [
            (name, int(step), float(value))
            for name, curve in arm.curves.items()
            for step, value in zip(curve.steps, curve.values, strict=True)
        ]
        with self._one_writer, reaching_mlflow():
            run = self._create(str(arm.request), {"mlflow.parentRunId": self.run_id}, asdict(arm.request) | described)
            self._log_metrics(run, points)
            self.client.set_terminated(run)

    def finish(self, report: Report) -> None:
        measured = [each for each in report.findings if each.value is not None]
        points = [(f"{each.subject}/{each.stage}/{each.check}", 0, each.value or 0.0) for each in measured]
        points += [
            (f"{each.subject}/{each.stage}/{each.check}/{key}", 0, float(value))
            for each in report.findings
            for key, value in each.details.items()
            if isinstance(value, float)
        ]
        concluded = json.dumps(strict(self.evidence.concluded(report).to_json()))
        with self._one_writer, reaching_mlflow():
            # The verdict goes first: a failure must stand even if the rest cannot be written.
            self.client.set_tag(self.run_id, EVIDENCE_TAG, concluded)
            self.client.set_tag(self.run_id, "fp8gate.verdict", str(report.verdict))
            # MLflow's list of runs shows a green tick for every finished run, whatever its verdict.
            self.client.update_run(self.run_id, name=f"{report.verdict.upper()} {self._name}")
            self._log_metrics(self.run_id, points)
            self.client.log_dict(self.run_id, strict(report.to_json()), "report.json")
            self.client.set_terminated(self.run_id, "FAILED" if report.verdict is Verdict.ERROR else "FINISHED")

    def log_files(self, folder: Path) -> None:
        with reaching_mlflow():
            self.client.log_artifacts(self.run_id, str(folder))

    def trend(self, gap_checks: Collection[str]) -> list[PastFlow]:
        """The latest finished flows of this profile, oldest first and ending with this one."""
        with reaching_mlflow():
            started = self.client.get_run(self.run_id).info.start_time
            query = f"tags.`fp8gate.profile` = '{self.evidence.profile}' and tags.`fp8gate.verdict` != ''"
            query += f" and attributes.start_time <= {started}"
            runs = self.client.search_runs([self.experiment], query, max_results=TREND_FLOWS)
        return [self._past_flow(run, gap_checks) for run in reversed(runs)]

    def _past_flow(self, run: Any, gap_checks: Collection[str]) -> PastFlow:
        past, metrics = Evidence.from_json(json.loads(run.data.tags[EVIDENCE_TAG])), run.data.metrics

        def largest(stage: str, checks: Collection[str]) -> dict[str, float]:
            keys = {
                name: {_key(f"{name}/{stage}/{check}") for check in checks} & set(metrics) for name in past.backends
            }
            return {name: max(metrics[key] for key in held) for name, held in keys.items() if held}

        return PastFlow(
            commit=past.commit,
            dirty=past.dirty,
            time=run.info.start_time / 1000,
            verdict=str(past.verdict),
            gaps=largest("convergence", gap_checks),
            speedups=largest("throughput", ["speed"]),
            emulated=past.emulated,
            alike=all(getattr(past, key) == getattr(self.evidence, key) for key in ("parameters", "steps", "hardware")),
        )

    def abandon(self) -> None:
        with reaching_mlflow():
            self.client.set_terminated(self.run_id, "KILLED")

    def _create(self, name: str, tags: Mapping[str, str], parameters: Mapping[str, Any]) -> str:
        from mlflow.entities import Param

        run: str = self.client.create_run(self.experiment, tags=self._tags | dict(tags), run_name=name).info.run_id
        flat = {_key(key): redact(str(value))[:PARAMETER_LENGTH] for key, value in flatten(parameters)}
        self.client.log_batch(run, params=[Param(key, value) for key, value in flat.items()])
        return run

    def _log_metrics(self, run: str, points: list[tuple[str, int, float]]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        # MLflow would read infinity back as the largest float.
        metrics = [
            Metric(_key(name), value if math.isfinite(value) else math.nan, now, step) for name, step, value in points
        ]
        self.client.log_batch(run, metrics=metrics)


def _key(name: str) -> str:
    return _REFUSED_IN_KEYS.sub("_", name)[:250]
