"""Where fp8gate keeps its state."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from fp8gate.validation.errors import CannotJudge

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
FULL_DISK_BYTES = 2**20


def home() -> Path:
    return Path(os.environ.get("FP8GATE_HOME") or ".fp8gate").expanduser().resolve()


def make_home() -> Path:
    """Create the home if need be, hidden from git so that it never makes a working tree dirty."""
    folder = home()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise CannotJudge(f"cannot keep state in {folder}: {error.strerror}; set FP8GATE_HOME") from error
    return folder


@contextlib.contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """It shows as any kind of error, such as a status 500 from Prefect's server."""
    try:
        yield
    except Exception as error:
        if shutil.disk_usage(folder).free < FULL_DISK_BYTES:
            raise CannotJudge(
                f"the disk is full at {folder}; make room and run again: finished work is kept"
            ) from error
        raise


def new_log(label: str | None = None) -> Path:
    """Where one command's child processes write."""
    folder = make_home() / "logs"
    folder.mkdir(exist_ok=True)
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{label or os.getpid()}.log"


@contextlib.contextmanager
def first_start(database: Path) -> Iterator[None]:
    """Open a SQLite file that migrates itself, one process at a time: two first opens would corrupt it.

    So would a kill or a full disk. A file that was never made whole holds no records, and is set aside.
    """
    from filelock import FileLock

    unfinished = database.with_suffix(".unfinished")
    with FileLock(database.with_suffix(".lock")):
        if unfinished.exists():
            for part in database.parent.glob(f"{database.name}*"):
                part.replace(part.with_name(f"damaged-{part.name}"))
        if not database.exists():
            unfinished.touch()
        yield
        unfinished.unlink(missing_ok=True)


def switch_off_telemetry() -> None:
    """Call this before importing Prefect or MLflow, which report usage by default."""
    for key, value in NO_TELEMETRY.items():
        os.environ.setdefault(key, value)
