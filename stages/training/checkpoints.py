"""A long run's folder: each rank's last checkpoints, and a journal of the metrics up to them."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch

from fp8gate.validation.atomic_files import draft_of
from fp8gate.validation.errors import CannotJudge

CHECKPOINT_SCHEMA = 1
KEPT = 2
"""A crash can leave some ranks one checkpoint ahead, and a divergence can prove the newest one bad."""


def save(content: Any, path: Path) -> None:
    """A reader sees the whole file or none, even after a power cut."""
    try:
        with draft_of(path, binary=True) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", None) or error
        raise CannotJudge(f"cannot write {path}: {cause}; the earlier checkpoints are kept") from error


class Checkpoints:
    """One rank's. No rank reads another's, so nodes need no shared disk."""

    def __init__(self, folder: Path, rank: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.rank = folder, rank

    def path(self, step: int) -> Path:
        return self.folder / f"step{step}-rank{self.rank}.pt"

    def steps(self) -> list[int]:
        """Oldest first."""
        names = (file.name.removeprefix("step").partition("-")[0] for file in self.folder.glob(f"*-rank{self.rank}.pt"))
        return sorted(int(name) for name in names if name.isdecimal() and self.path(int(name)).is_file())

    def write(self, step: int, content: dict[str, Any]) -> None:
        save({"schema": CHECKPOINT_SCHEMA} | content, self.path(step))

    def keep_only(self, steps: list[int]) -> None:
        for step in set(self.steps()) - set(steps):
            self.path(step).unlink(missing_ok=True)

    def read(self, step: int) -> dict[str, Any] | None:
        """None if it is damaged."""
        try:
            # torch itself does not look at the checksums that it writes.
            with ZipFile(self.path(step)) as archive:
                if part := archive.testzip():
                    raise ValueError(f"{part} fails its checksum")
            content: dict[str, Any] = torch.load(self.path(step), map_location="cpu", weights_only=True)
            schema = content["schema"]
        except Exception as error:  # Damage comes as anything from OSError to UnpicklingError.
            print(f"passing over the damaged checkpoint {self.path(step)}: {error}", file=sys.stderr)
            return None
        if schema != CHECKPOINT_SCHEMA:
            raise CannotJudge(f"{self.path(step)} has schema {schema!r}; upgrade fp8gate to read it")
        return content


class Journal:
    """Every row that a run has sent. A checkpoint notes its length, and what follows is dropped on resuming."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("a+b")

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._file.write(json.dumps([step, dict(metrics)]).encode() + b"\n")

    def secure(self) -> int:
        """Returns the length that is now on disk."""
        self._file.flush()
        os.fsync(self._file.fileno())
        return self._file.tell()

    def holds(self, length: int) -> bool:
        try:
            for _ in self.rows(length):
                pass
        except (ValueError, TypeError):
            return False
        return True

    def rows(self, length: int) -> Iterator[tuple[int, dict[str, float]]]:
        self._file.seek(0)
        while self._file.tell() < length:
            step, metrics = json.loads(self._file.readline())
            yield step, metrics
        if self._file.tell() != length:
            raise ValueError("a checkpoint's mark is not at the end of a row")

    def cut(self, length: int) -> None:
        self._file.truncate(length)
        self._file.seek(length)

    def close(self) -> None:
        self._file.close()
