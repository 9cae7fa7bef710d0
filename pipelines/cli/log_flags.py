"""What `compare` and `inspect` share: their options, and finding the runs that an argument names."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

if TYPE_CHECKING:
    from fp8gate.validation.logs import Log

MLFLOW_PREFIX = "runs:/"
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metric", metavar="NAME", help="the series to judge (default: the held-out loss, if any)")
    parser.add_argument("--plot", type=_plot_path, metavar="FILE", help="draw the curves to a .png, .svg or .pdf file")


def read(source: str, metric: str | None) -> "list[Log]":
    """The runs in a file, a folder, or an MLflow run."""
    from fp8gate.validation.logs import read_runs

    if not source:
        raise CannotJudge("a path is empty")
    also = [] if metric is None else [metric]
    if source.startswith(MLFLOW_PREFIX):
        from fp8gate.pipelines.tracking.logs import read_run

        return [read_run(source.removeprefix(MLFLOW_PREFIX).strip("/"), also)]
    return read_runs(source, also)


@contextmanager
def noting_errors(report: Report) -> Iterator[None]:
    try:
        yield
    except CannotJudge as error:
        report.errors.append(str(error))


def _plot_path(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {str(path.parent)!r} does not exist")
    return path
