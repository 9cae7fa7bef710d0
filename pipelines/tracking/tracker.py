"""MLflow: a parent run per flow, a child per arm, and the evidence that the gate reads back."""

import json
import logging
import math
import os
import re
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from filelock import FileLock

from fp8gate.pipelines.runtime.home import first_start, home, make_home, switch_off_telemetry
from fp8gate.pipelines.tracking import long_tags, outbox
from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, TRAIN_LOSS, Arm, Request
from fp8gate.validation.atomic_files import strict
from fp8gate.validation.credentials import redact, redacted
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Verdict
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.report.diff import flatten

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "fp8gate"
"""Unless `FP8GATE_EXPERIMENT` names another."""
FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
"""Tells MLflow's pages that the experiment holds training runs and not traces."""
SOURCE = {"mlflow.source.name": "fp8gate run", "mlflow.source.type": "LOCAL"}
"""A run's page shows its commit only beside a source."""
EVIDENCE_TAG = "fp8gate.evidence"
TREE_TAG = "fp8gate.tree"
VERDICT_TAG = "fp8gate.verdict"
WORKLOAD_TAG = "fp8gate.workload"
TRIAL_TAG = "fp8gate.trial"
NO_EVIDENCE_TAG = "fp8gate.no_evidence"
"""Holds the verdict of a flow that was only tried. It has no evidence, tree or verdict tag for the gate to find."""
TRIED_TAG = "fp8gate.tried"
"""In such a flow, the seeds that it looked at."""
TRIED_FIELDS = ("schema", "profile", "trials", "asked", "seeds", "looks", "forks", "verdict")
SHOWN_FIRST = {TRAIN_LOSS: "curves/train_loss", HELD_OUT_LOSS: "curves/held_out_loss"}
"""Second names for the losses. MLflow sorts its charts by name, which puts `train/` after every layer's."""
REPORT = "report.json"
PARAMETER_LENGTH = 6000
"""MLflow's limit. The config artifact holds the whole value."""
NOT_PARAMETERS = ("inputs", "request", "rows", "clock")
"""Of an arm's manifest."""
RETRY_SECONDS = (5, 20, 60)
"""The waits before a flow's results are sent again. MLflow's own client retries for half a minute each time."""
OUTAGES = {"ConnectionError", "Timeout", "RetryError", "OperationalError", "InterfaceError"}
"""The exceptions of Python, requests and SQLAlchemy that may pass by themselves."""
_REFUSED_IN_KEYS = re.compile(r"[^\w\-./ ]|\.(?=/|$)|(?<![^/])\.", re.ASCII)

T = TypeVar("T")
Point = tuple[str, int, float]
Clock = Sequence[tuple[int, float]]
"""When some steps ended, in seconds since 1970."""


class StoreAway(CannotJudge):
    """MLflow or its database could not be reached, as opposed to refusing."""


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
        cause = redact(str(error)).strip().partition("\n")[0][:300]
        kind = StoreAway if _is_outage(error) else CannotJudge
        raise kind(redact(f"MLflow at {tracking_uri()}: {cause}")) from None


def _is_outage(error: BaseException | None) -> bool:
    if error is None:
        return False
    return bool(OUTAGES & {each.__name__ for each in type(error).__mro__}) or _is_outage(error.__context__)


def patiently(action: Callable[[], T], say: Callable[[str], None]) -> T:
    """Do something with MLflow, and again after each of `RETRY_SECONDS` while it is away."""
    for seconds in RETRY_SECONDS:
        try:
            return action()
        except StoreAway as error:
            say(f"Note: {error}; trying again in {seconds} s")
            time.sleep(seconds)
    return action()


def experiment_name() -> str:
    """Databricks takes only a path in its workspace."""
    name = os.environ.get("FP8GATE_EXPERIMENT") or EXPERIMENT
    return f"/Shared/{name}" if tracking_uri().startswith("databricks") and not name.startswith("/") else name


def reading_client() -> "MlflowClient":
    """Unlike `open_client`, it makes neither a home nor the experiment, so it needs no right to write."""
    client_class = _client_class()
    with reaching_mlflow():
        return client_class(tracking_uri())


def open_client() -> "MlflowClient":
    client_class, name = _client_class(), experiment_name()
    database, own = make_home() / "mlflow.db", not os.environ.get("MLFLOW_TRACKING_URI")
    with reaching_mlflow(), first_start(database) if own else FileLock(database.with_suffix(".lock")):
        client = client_class(tracking_uri())
        make_experiment(client, name)
    return client


def make_experiment(client: "MlflowClient", name: str) -> None:
    """Unless it is there."""
    if client.get_experiment_by_name(name) is None:
        # A server keeps artifacts itself. With a bare database they would land in the working directory.
        on_server = tracking_uri().startswith(("http", "databricks"))
        try:
            client.create_experiment(name, None if on_server else (home() / "artifacts").as_uri(), FOR_TRAINING)
        except Exception:
            # A flow with another home may have made it first.
            if client.get_experiment_by_name(name) is None:
                raise


def _client_class() -> type["MlflowClient"]:
    """Imports MLflow, quiet and without telemetry."""
    switch_off_telemetry()
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    with reaching_mlflow():
        from mlflow import MlflowClient
    for library in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    return MlflowClient


def experiment_id(client: "MlflowClient", name: str | None = None) -> str:
    experiment = client.get_experiment_by_name(name or experiment_name())
    assert experiment
    return str(experiment.experiment_id)


def experiment_to_write(client: "MlflowClient", name: str | None = None) -> str:
    """Its ID. One that was deleted is not replaced, because the failures that it holds still stand."""
    experiment = client.get_experiment(experiment_id(client, name))
    if experiment.lifecycle_stage != "active":
        raise CannotJudge(
            f"the MLflow experiment {experiment.name} was deleted; restore it with "
            f"`mlflow experiments restore -x {experiment.experiment_id}`, and MLFLOW_TRACKING_URI set to "
            f"{redact(tracking_uri())}"
        )
    return str(experiment.experiment_id)


def points_of(findings: Iterable[Finding], name: Callable[[Finding], str]) -> list[Point]:
    """Each finding's value under its `name`, and each float in its details under `name/KEY`."""
    points: list[Point] = []
    for finding in findings:
        points += [] if finding.value is None else [(name(finding), 0, finding.value)]
        details = finding.details.items()
        points += [(f"{name(finding)}/{key}", 0, float(value)) for key, value in details if isinstance(value, float)]
    return points


def log_values(
    client: "MlflowClient", run: str, points: Iterable[Point], parameters: Mapping[str, Any], clock: Clock = ()
) -> None:
    """Metrics and parameters, under names that MLflow takes. Without a clock, they are stamped with the present."""
    from mlflow.entities import Metric, Param

    points, (steps, times) = list(points), np.transpose(clock or [(0, time.time())])
    stamps = 1000 * np.interp([step for _, step, _ in points], steps, times)
    # MLflow would read infinity back as the largest float.
    metrics = [
        Metric(metric_key(name), value if math.isfinite(value) else math.nan, int(stamp), step)
        for (name, step, value), stamp in zip(points, stamps, strict=True)
    ]
    flat = {metric_key(key): redact(str(value))[:PARAMETER_LENGTH] for key, value in flatten(parameters)}
    client.log_batch(run, metrics=metrics, params=[Param(key, value) for key, value in flat.items()])


def set_tags(client: "MlflowClient", run: str, tags: Mapping[str, str]) -> None:
    """In one request, so that the parts of a long value change together."""
    from mlflow.entities import RunTag

    client.log_batch(run, tags=[RunTag(key, value) for key, value in tags.items()])


def as_tag(value: Mapping[str, Any]) -> str:
    text = json.dumps(strict(value), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace").decode()


class Tracker:
    """One flow's runs. The parent holds no pass until `finish`, so an unfinished flow can only count as a failure.

    Training goes on while MLflow is away, and `finish` sends what it missed.
    """

    def __init__(self, evidence: Evidence, settings: Mapping[str, Any], *, counts: bool = True) -> None:
        """Unless it `counts`, the flow is shown like any other, but leaves nothing that the gate reads."""
        self.client, self.evidence, self.counts = open_client(), evidence, counts
        self._one_writer = threading.Lock()
        self._children: dict[Request, str] = {}
        self._last_sent: dict[Request, dict[str, int]] = defaultdict(dict)
        self._unsent: list[Arm] = []
        self._away = False
        # MLflow stores a point once however often it is sent, if its timestamp stays the same.
        self._started = time.time()
        self._streamed: dict[Request, list[tuple[int, float]]] = defaultdict(list)
        self._name = f"{evidence.profile} {(evidence.commit or 'no-commit')[:10]}{' dirty' * evidence.dirty}"
        self._name += "" if counts else " (no evidence)"
        self._tags = {"fp8gate.profile": evidence.profile, "fp8gate.dirty": str(evidence.dirty).lower()}
        self._tags |= SOURCE
        self._tags |= {"mlflow.source.git.commit": evidence.commit} if evidence.commit else {}
        record = long_tags.split(EVIDENCE_TAG, as_tag(evidence.to_json()))
        keys = {TREE_TAG: evidence.tree, WORKLOAD_TAG: evidence.workload, TRIAL_TAG: evidence.trials.get(BASELINE)}
        tags = record | {key: value for key, value in keys.items() if value}
        described = {"versions": evidence.versions, "hardware": evidence.hardware, "data_digest": evidence.data_digest}
        for run_id in outbox.waiting():
            # It may belong to another store.
            with suppress(CannotJudge), reaching_mlflow():
                if failure := outbox.held(run_id):
                    self._conclude(run_id, failure, Verdict.FAIL)
        with reaching_mlflow():
            self.experiment = experiment_to_write(self.client)
            self.run_id = self._create(self._name, tags if counts else {NO_EVIDENCE_TAG: "unfinished"})
            self._log(self.run_id, parameters={**settings, **described})
            self.client.log_dict(self.run_id, strict(redacted(settings)), "config.yaml")

    def log_rows(self, request: Request, rows: Iterable[tuple[int, Mapping[str, float]]]) -> None:
        """Metrics of an arm that is still training, by step."""
        with self._if_there() as there:
            points = [(name, step, value) for step, row in rows for name, value in row.items()]
            clock, last = self._streamed[request], max((step for _, step, _ in points), default=0)
            if not clock or last > clock[-1][0]:
                clock.append((last, time.time()))
            if there:
                self._send(request, points, clock)

    def log_arm(self, arm: Arm) -> None:
        """Every arm has the same metric names, so MLflow's compare view overlays them."""
        with self._if_there() as there:
            self._unsent.append(arm)
            if there:
                self._send_arms()

    def record_failure(self, evidence: Evidence) -> None:
        """That of a flow that goes on. It stands if the flow never reaches `finish`."""
        outbox.keep(self.run_id, concluded := as_tag(evidence.to_json()))
        with self._if_there() as there:
            if there:
                self._conclude(self.run_id, concluded, Verdict.FAIL)

    def finish(self, report: Report) -> None:
        """A failure is recorded first, so that it stands even if the rest cannot be written, and a pass last."""
        points = points_of(report.findings, lambda finding: f"{finding.subject}/{finding.stage}/{finding.check}")
        concluded = as_tag(self.evidence.concluded(report).to_json())
        with self._one_writer, reaching_mlflow():
            if self.evidence.ignored_code:
                set_tags(self.client, self.run_id, {"fp8gate.dirty": "true"})
            if report.verdict is Verdict.FAIL and self.counts:
                outbox.keep(self.run_id, concluded)
                self._conclude(self.run_id, concluded, report.verdict)
            self._send_arms()
            self._log(self.run_id, points)
            self.client.log_dict(self.run_id, strict(report.to_json()), REPORT)
            # MLflow's list of runs shows a green tick for every finished run, whatever its verdict.
            self.client.update_run(self.run_id, name=f"{report.verdict.upper()} {self._name}")
            self.client.set_terminated(self.run_id, "FAILED" if report.verdict is Verdict.ERROR else "FINISHED")
            self._stop_children()
            if self.counts:
                self._conclude(self.run_id, concluded, report.verdict)
            else:
                whole = self.evidence.concluded(report).to_json()
                tags = long_tags.split(TRIED_TAG, as_tag({key: whole[key] for key in TRIED_FIELDS}))
                tags |= {TRIAL_TAG: trial} if (trial := self.evidence.trials.get(BASELINE)) else {}
                set_tags(self.client, self.run_id, tags | {NO_EVIDENCE_TAG: str(report.verdict)})

    def log_files(self, folder: Path) -> None:
        with reaching_mlflow():
            self.client.log_artifacts(self.run_id, str(folder))

    def abandon(self) -> None:
        if not self._away:
            with reaching_mlflow():
                self.client.set_terminated(self.run_id, "KILLED")
                self._stop_children()

    @contextmanager
    def _if_there(self) -> Iterator[bool]:
        """After one error nothing is tried until `finish`, which raises it: each try would keep a worker idle."""
        with self._one_writer:
            try:
                with reaching_mlflow():
                    yield not self._away
            except CannotJudge:
                self._away = True

    def _conclude(self, run_id: str, evidence: str, verdict: Verdict) -> None:
        set_tags(self.client, run_id, long_tags.split(EVIDENCE_TAG, evidence) | {VERDICT_TAG: str(verdict)})
        outbox.drop(run_id)

    def _send_arms(self) -> None:
        while self._unsent:
            arm = self._unsent[0]
            described = {key: value for key, value in arm.manifest.items() if key not in NOT_PARAMETERS}
            points = [
                (name, int(step), float(value))
                for name, curve in arm.curves.items()
                for step, value in zip(curve.steps, curve.values, strict=True)
            ]
            streamed = self._streamed[arm.request]
            later = [each for each in _clock_of(arm) if not streamed or each[0] > streamed[-1][0]]
            self._send(arm.request, points, clock := [*streamed, *later], asdict(arm.request) | described)
            self.client.set_terminated(self._children[arm.request], end_time=int(1000 * clock[-1][1]))
            del self._unsent[0], self._children[arm.request], self._last_sent[arm.request]

    def _send(
        self, request: Request, points: list[Point], clock: Clock, parameters: Mapping[str, Any] | None = None
    ) -> None:
        if request not in self._children:
            self._children[request] = self._create(str(request), {"mlflow.parentRunId": self.run_id}, clock[0][1])
        points = points + [(SHOWN_FIRST[name], step, value) for name, step, value in points if name in SHOWN_FIRST]
        last = self._last_sent[request]
        new = sorted((point for point in points if point[1] > last.get(point[0], -1)), key=lambda point: point[1])
        log_values(self.client, self._children[request], new, parameters or {}, clock)
        last.update(point[:2] for point in new)

    def _stop_children(self) -> None:
        """Those whose arms never finished."""
        for run in list(self._children.values()):
            self.client.set_terminated(run, "KILLED")

    def _create(self, name: str, tags: Mapping[str, str], started: float | None = None) -> str:
        stamp = int(1000 * (started or time.time()))
        return str(self.client.create_run(self.experiment, stamp, self._tags | dict(tags), name).info.run_id)

    def _log(self, run: str, points: Iterable[Point] = (), parameters: Mapping[str, Any] | None = None) -> None:
        log_values(self.client, run, points, parameters or {}, [(0, self._started)])


def _clock_of(arm: Arm) -> Clock:
    """An arm of the first release has none. Its steps are spread over the time before its files were written."""
    if clock := arm.manifest.get("clock"):
        return clock
    ended = (arm.folder / "manifest.json").stat().st_mtime
    return [(0, ended - arm.manifest.get("seconds", 0.0)), (arm.request.steps, ended)]


def metric_key(name: str) -> str:
    return _REFUSED_IN_KEYS.sub("_", name)[:250]
