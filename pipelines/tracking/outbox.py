"""Failures that MLflow has not taken yet. They stand meanwhile, so that an outage cannot erase one."""

import contextlib
from pathlib import Path

from fp8gate.pipelines.runtime.home import home
from fp8gate.validation.atomic_files import write_text


def keep(run_id: str, evidence: str) -> None:
    """With a full disk, MLflow is the only hope left."""
    with contextlib.suppress(OSError):
        _file(run_id).parent.mkdir(exist_ok=True)
        write_text(_file(run_id), evidence)


def held(run_id: str) -> str | None:
    try:
        return _file(run_id).read_text(encoding="utf-8")
    except FileNotFoundError:
        return None


def waiting() -> list[str]:
    return sorted(file.stem for file in (home() / "outbox").glob("*.json"))


def drop(run_id: str) -> None:
    _file(run_id).unlink(missing_ok=True)


def _file(run_id: str) -> Path:
    return home() / "outbox" / f"{run_id}.json"
