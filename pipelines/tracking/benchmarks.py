"""Benchmarks' reports as MLflow runs."""

import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fp8gate.pipelines.tracking import tracker as tracking
from fp8gate.validation.atomic_files import strict
from fp8gate.validation.findings import Report

TARGET_TAG = "fp8gate.bench"
"""Only benchmarks' runs have it. They have none of a flow's tags, so no gate takes them for evidence."""
RUNS_READ = 50


def record(report: Report, files: Iterable[Path] = ()) -> str:
    """Make a run of a report with a `bench` record, and return its ID.

    A finding's value becomes the metric `SUBJECT/CHECK`, and each float in its details `SUBJECT/CHECK/KEY`.
    """
    client, bench = tracking.open_client(), report.extra["bench"]
    points = tracking.points_of(report.findings, lambda finding: f"{finding.subject}/{finding.check}")
    settings = {key: value for key, value in bench.items() if not isinstance(value, list)}
    name, tags = f"bench {bench['target']} on {bench['hardware']['name']}", {TARGET_TAG: bench["target"]}
    with tracking.reaching_mlflow():
        run: str = client.create_run(tracking.experiment_to_write(client), tags=tags, run_name=name).info.run_id
        tracking.log_values(client, run, [point for point in points if math.isfinite(point[2])], settings)
        client.log_dict(run, strict(report.to_json()), tracking.REPORT)
        for file in files:
            client.log_artifact(run, str(file))
        client.set_terminated(run)
    return run


def recorded(targets: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """The latest finished runs of these benchmarks, newest first: each one's name and JSON report."""
    if not tracking.store_exists():
        return
    client = tracking.open_client()
    with tracking.reaching_mlflow(), tempfile.TemporaryDirectory() as folder:
        for target in targets:
            query = f"tags.`{TARGET_TAG}` = '{target}' and attributes.status = 'FINISHED'"
            for run in client.search_runs([tracking.experiment_id(client)], query, max_results=RUNS_READ):
                file = Path(client.download_artifacts(run.info.run_id, tracking.REPORT, folder))
                yield f"MLflow run {run.info.run_id}", json.loads(file.read_bytes())
