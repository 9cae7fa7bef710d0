"""The kept results of jobs other than arms: conformance, throughput and the like."""

import contextlib
import json
from pathlib import Path
from typing import Any

from fp8gate.validation.atomic_files import write_json

RESULT_SCHEMA = 1


def recall(home: Path, key: str) -> list[Any] | None:
    """None for a result that is absent, damaged or of a later format: the job then runs again."""
    try:
        stored = json.loads(_file(home, key).read_bytes())
        usable = stored["schema"] == RESULT_SCHEMA and isinstance(stored["result"], list)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return stored["result"] if usable else None


def keep(home: Path, key: str, result: list[Any]) -> None:
    """A result that cannot be kept still counts in this flow."""
    with contextlib.suppress(OSError):
        _file(home, key).parent.mkdir(exist_ok=True)
        write_json(_file(home, key), {"schema": RESULT_SCHEMA, "result": result})


def _file(home: Path, key: str) -> Path:
    return home / "results" / f"{key}.json"
