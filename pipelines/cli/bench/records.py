"""What a benchmark ran on, and its run in MLflow."""

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fp8gate
from fp8gate.pipelines.runtime.terminal import plain
from fp8gate.validation.atomic_files import strict
from fp8gate.validation.findings import Report

if TYPE_CHECKING:
    import torch

BENCH_SCHEMA = 1
TARGET_TAG = "fp8gate.bench"
"""Only benchmarks' runs have it. They have none of a flow's tags, so no gate takes them for evidence."""
RUNS_READ = 50


def header(args: argparse.Namespace, device: "torch.device") -> dict[str, Any]:
    """The keys that start every report's `bench` record."""
    from fp8gate.stages.training import environment

    return {
        "schema": BENCH_SCHEMA,
        "target": args.target,
        "hardware": environment.hardware(device),
        "versions": environment.versions(),
        "commit": _own_commit() or args.commit,
    }


def scope(record: Mapping[str, Any], *notes: str) -> str:
    """One line to stand above a table or plot."""
    versions = record["versions"]
    libraries = ", ".join(f"{name} {versions[name]}" for name in ("fp8gate", "torch", "cuda") if name in versions)
    where = ", ".join((record["hardware"]["name"], *notes))
    return plain(f"{where}; {libraries}; commit {record['commit'] or 'unknown'}")


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def log(report: Report, files: Iterable[Path] = ()) -> str:
    """Make a run of a report with a `bench` record, and return its ID.

    A finding's value becomes the metric `SUBJECT/CHECK`, and each float in its details `SUBJECT/CHECK/KEY`.
    """
    from fp8gate.pipelines.tracking import tracker as tracking
    from fp8gate.validation.report.diff import flatten

    client, record = tracking.open_client(), report.extra["bench"]
    from mlflow.entities import Metric, Param

    values = {
        tracking.metric_key(f"{each.subject}/{each.check}{suffix}"): value
        for each in report.findings
        for suffix, value in [("", each.value), *((f"/{key}", value) for key, value in each.details.items())]
        if isinstance(value, float) and math.isfinite(value)
    }
    settings = {key: value for key, value in record.items() if not isinstance(value, list)}
    with tracking.reaching_mlflow():
        name = f"bench {record['target']} on {record['hardware']['name']}"
        made = client.create_run(tracking.experiment_id(client), tags={TARGET_TAG: record["target"]}, run_name=name)
        run: str = made.info.run_id
        client.log_batch(
            run,
            metrics=[Metric(key, value, int(1000 * time.time()), 0) for key, value in values.items()],
            params=[Param(tracking.metric_key(key), str(value)) for key, value in flatten(settings)],
        )
        client.log_dict(run, strict(report.to_json()), "report.json")
        for file in files:
            client.log_artifact(run, str(file))
        client.set_terminated(run)
    return run


def recorded(targets: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """The latest finished runs of these benchmarks, newest first: each one's name and JSON report."""
    from fp8gate.pipelines.tracking import tracker as tracking

    if not tracking.store_exists():
        return
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    client = tracking.open_client()
    with tracking.reaching_mlflow(), tempfile.TemporaryDirectory() as folder:
        for target in targets:
            query = f"tags.`{TARGET_TAG}` = '{target}' and attributes.status = 'FINISHED'"
            for run in client.search_runs([tracking.experiment_id(client)], query, max_results=RUNS_READ):
                file = Path(client.download_artifacts(run.info.run_id, "report.json", folder))
                yield f"MLflow run {run.info.run_id}", json.loads(file.read_bytes())


def _own_commit() -> str | None:
    """Only a checkout of fp8gate has one. An installed copy may lie inside some other repository."""
    from fp8gate.pipelines.runtime.git import working_tree

    root = Path(fp8gate.__file__).resolve().parents[2]
    if not ((root / ".git").exists() and (root / "kernels" / "gemm.py").is_file()):
        return None
    revision = working_tree(root)
    return revision.commit and revision.commit[:10] + (" with uncommitted changes" if revision.dirty else "")
