"""The folders in which baselines keep their state for forks. They are large, so only the latest are kept."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from fp8gate.conf.schema import Config
from fp8gate.validation.arms import HELD_OUT_LOSS, TRAIN_LOSS, Arm, Trunk
from fp8gate.validation.digests import digest

KEPT_BYTES = 8 * 2**30
"""Of the folders that no flow is using. The eight seeds of the `commit` profile take 6 GB."""


def identity_of(baseline: Arm) -> str:
    """Where kernels are not deterministic, a baseline that is trained again is another one, with other forks."""
    curves = (baseline.curves.get(name) for name in (TRAIN_LOSS, HELD_OUT_LOSS))
    return digest([curve.values.tobytes().hex() for curve in curves if curve])[:12]


def describe(folder: Path, steps: Sequence[int], config: Config) -> Trunk:
    """For the manifest of a baseline that has just saved its states there."""
    return {"name": folder.name, "steps": list(steps), "saved_with": _saved_with(config), "files": _files(folder)}


def is_current(baseline: Arm, folder: Path, config: Config) -> bool:
    """Whether a kept baseline's states are those that it would save now, and none of their files is gone."""
    trunk = baseline.manifest["trunk"]
    return trunk.get("saved_with") in (None, _saved_with(config)) and _files(folder) >= trunk.get("files", 0)


def _files(folder: Path) -> int:
    return sum(each.is_file() for each in folder.rglob("*"))


def _saved_with(config: Config) -> str:
    return digest(list(getattr(config.engine, "save", ())))


class Trunks(ExitStack):
    """While this is entered, no other flow deletes the folders that it has handed out."""

    def __init__(self, home: Path) -> None:
        super().__init__()
        self.root = home / "trunks"
        self.callback(self._prune)

    def new(self) -> Path:
        folder = self.root / uuid.uuid4().hex
        folder.mkdir(parents=True)
        self._hold(folder)
        return folder

    def of(self, baseline: Arm, steps: set[int]) -> Path | None:
        """None unless the baseline's states at these steps are still there."""
        trunk = baseline.manifest.get("trunk")
        if not (trunk and steps <= set(trunk["steps"])):
            return None
        folder = self.root / trunk["name"]
        try:
            self._hold(folder)
            os.utime(folder)
        except FileNotFoundError:
            return None
        return folder if any(folder.iterdir()) else None

    def _hold(self, folder: Path) -> None:
        handle = os.open(folder, os.O_RDONLY)
        self.callback(os.close, handle)
        fcntl.flock(handle, fcntl.LOCK_SH)

    def _prune(self) -> None:
        kept = 0
        # Another flow may be deleting the same folders.
        with suppress(FileNotFoundError):
            for folder in sorted(self.root.iterdir(), key=lambda each: -each.stat().st_mtime):
                kept += sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
                if kept > KEPT_BYTES:
                    _delete_unless_held(folder)


def _delete_unless_held(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Renamed first, so that no flow finds a part of it.
        shutil.rmtree(folder.rename(folder.with_name(uuid.uuid4().hex)), ignore_errors=True)
    except BlockingIOError:
        return
    finally:
        os.close(handle)
