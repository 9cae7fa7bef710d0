"""Logs and MLflow: reading a run as a log, and recording a comparison as unattested evidence."""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.tracking import tracker as tracking
from fp8gate.validation.compare.runs import Comparison
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Status
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.logs import Log, Note, names
from fp8gate.validation.logs.formats import finish
from fp8gate.validation.logs.log import NotALog
from fp8gate.validation.logs.recording import Recording
from fp8gate.validation.stage_names import CONVERGENCE, STABILITY

STORED_INFINITY = sys.float_info.max
"""What MLflow's database keeps in place of infinity."""


@dataclass(frozen=True)
class RecordedFor:
    """What a comparison is recorded for."""

    revision: git.Revision
    profile: str


def read_run(run_id: str, also: Collection[str]) -> Log:
    name = f"runs:/{run_id}"
    if not tracking.store_exists():
        raise CannotJudge(f"{name}: there is no MLflow store; set MLFLOW_TRACKING_URI or FP8GATE_HOME")
    client, recording = tracking.reading_client(), Recording("MLflow run", also)
    with tracking.reaching_mlflow():
        run = client.get_run(run_id)
        for metric in run.data.metrics:
            if series := recording.series(metric):
                for point in sorted(client.get_metric_history(run_id, metric), key=lambda p: (p.timestamp, p.step)):
                    series.add(point.step, math.inf if abs(point.value) >= STORED_INFINITY else point.value)
    recording.seed = next((value for key, value in run.data.params.items() if names.key(key) == "seed"), None)
    if run.info.status != "FINISHED":
        crashed = run.info.status in ("FAILED", "KILLED")
        recording.notes.append(Note(f"the run's status in MLflow is {run.info.status}", blocks=crashed, early=True))
    try:
        return finish({"": recording}, name, also)[""]
    except NotALog as error:
        raise CannotJudge(f"{name}: {error}") from error


def record(comparison: Comparison, report: Report, target: RecordedFor, plot: Path | None) -> str:
    """Returns the ID of the MLflow run."""
    steps = (comparison.step or 0) if comparison.axis == "step" else 0
    evidence = Evidence(
        profile=target.profile,
        commit=target.revision.commit,
        tree=target.revision.tree,
        dirty=target.revision.dirty,
        folder=target.revision.folder,
        attested=False,
        margin=comparison.margin,
        least_progress=comparison.margin,
        steps=steps,
        long_steps=steps,
        pairs=min(len(comparison.candidates), len(comparison.baselines)),
    )
    # A policy looks at stages, and a doubt about the logs is a doubt about each.
    doubts = [each for each in report.findings if each.stage == "logs" and each.status is Status.INCONCLUSIVE]
    copies = [replace(each, stage=stage) for each in doubts for stage in (CONVERGENCE, STABILITY)]
    tracker = tracking.Tracker(evidence, report.extra)
    tracker.finish(replace(report, findings=report.findings + copies))
    if plot and not report.errors:
        with tracking.reaching_mlflow():
            tracker.client.log_artifact(tracker.run_id, str(plot))
    return tracker.run_id
