"""From a path to runs: one file, some of the runs in a file, or a folder of logs."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import tensorboard
from fp8gate.validation.logs.formats import RUN_SEPARATOR, finish, read_file
from fp8gate.validation.logs.log import Log, NotALog, Note, listing
from fp8gate.validation.logs.recording import Recording
from fp8gate.validation.logs.source import open_source

# A folder of a hundred runs with their checkpoints stays far below both.
MOST_FOLDER_ENTRIES = 50_000
MOST_FOLDER_DEPTH = 16
LOG_SUFFIXES = frozenset({"", ".log", ".out", ".err", ".txt", ".csv", ".tsv", ".dat", ".json", ".jsonl", ".ndjson"})
_NEVER_LOGS = re.compile(r"\.|readme|licen[cs]e|notes|requirements|manifest|merges|vocab|tokenizer", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(r"(?:loss[_-])?(train|training|val|valid|validation|eval|test)", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r"checkpoint-\d+")
_TRAINER_STATE = "trainer_state.json"


def read_runs(path: Path | str, also: Collection[str] = ()) -> list[Log]:
    """Every run in a file or under a folder, in natural order. `FILE#PATTERN` picks runs of a file by name.

    Losses are always read; `also` names further series. Raises `CannotJudge` if there is no run.
    """
    if os.path.isdir(path):
        return _read_folder(Path(path), also)
    file, pattern = str(path), "*"
    for mark in re.finditer(RUN_SEPARATOR, file):
        if not os.path.exists(path) and os.path.isfile(str(path)[: mark.start()]):
            file, pattern = str(path)[: mark.start()], str(path)[mark.end() :]
    runs = read_file(Path(file), also)
    chosen = [pattern] if pattern in runs else sorted((run for run in runs if fnmatchcase(run, pattern)), key=_natural)
    if not chosen:
        raise CannotJudge(f"{file} has no run that matches {pattern!r}; its runs are {listing(runs)}")
    return [runs[run] for run in chosen]


def read_log(path: Path | str, also: Collection[str] = ()) -> Log:
    """The one run in a file or folder, as `read_runs` finds it."""
    runs = read_runs(path, also)
    if len(runs) > 1:
        raise CannotJudge(f"{path} holds {len(runs)} runs; name one of {listing(run.name for run in runs)}")
    return runs[0]


def _natural(name: object) -> list[tuple[int, str]]:
    """Sorts `run_2` before `run_10`."""
    return [(len(part) if part.isdecimal() else 0, part) for part in re.split(r"(\d+)", str(name))]


def _suffix(path: Path) -> str:
    return Path(re.sub(r"(\.\d+)*(\.gz)?$", "", path.name.lower())).suffix


def _read_folder(folder: Path, also: Collection[str]) -> list[Log]:
    events: dict[Path, list[Path]] = defaultdict(list)
    logs: list[Log] = []
    read: list[Path] = []
    skipped: list[Path] = []
    for path in _files(folder):
        if "tfevents" in path.name:
            in_split = path.parent != folder and _SPLIT_FOLDER.fullmatch(path.parent.name)
            events[path.parent.parent if in_split else path.parent].append(path)
        elif _suffix(path) in LOG_SUFFIXES and not _NEVER_LOGS.match(path.name):
            try:
                logs += read_file(path, also).values()
                read.append(path)
            except NotALog:
                skipped.append(path)
    # A run that crashed before its first step leaves a log like the others, and no seed may be dropped.
    kinds = {_suffix(path) for path in read} - {".json", ""} | {path.name for path in read}
    crashed = [path for path in skipped if _suffix(path) in kinds or path.name in kinds]
    for run, paths in events.items():
        try:
            logs += _read_events(run, paths, also)
        except NotALog:
            crashed.append(run)
    if not logs:
        raise CannotJudge(f"{folder}: no file in this folder holds a step and a loss")
    logs.sort(key=lambda log: _natural(log.name))
    notes = []
    if crashed:
        message = f"no loss was found in {listing(map(str, crashed))}; if that is no crashed run, name the logs instead"
        notes.append(Note(message, blocks=True))
    if others := [str(path) for path in skipped if path not in crashed and _suffix(path) != ".json"]:
        notes.append(Note(f"left out {listing(others)}, in which no loss was found"))
    return [replace(logs[0], notes=(*logs[0].notes, *notes)), *logs[1:]]


def _read_events(run: Path, paths: list[Path], also: Collection[str]) -> Collection[Log]:
    """The event files of one folder are one run, restarted; their names sort by time."""
    recording = Recording(tensorboard.FORMAT, also)
    for path in paths:
        with open_source(path) as source:
            tensorboard.read(source.blocks(), recording, also, "" if path.parent == run else f"{path.parent.name}/")
    return finish({"": recording}, str(run), also).values()


def _files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise CannotJudge(f"{error.filename}: {error.strerror}")

    found, entries = [], 0
    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        entries += len(folders) + len(files)
        if entries > MOST_FOLDER_ENTRIES or len(Path(root).relative_to(folder).parts) > MOST_FOLDER_DEPTH:
            limits = f"{MOST_FOLDER_ENTRIES:,} entries or {MOST_FOLDER_DEPTH} levels"
            raise CannotJudge(f"{folder} has more than the limit of {limits}; name the logs instead")
        # Each Hugging Face checkpoint repeats the run's history so far.
        checkpoints = sorted(filter(_CHECKPOINT_FOLDER.fullmatch, folders), key=_natural)
        stale = checkpoints if _TRAINER_STATE in files else checkpoints[:-1]
        folders[:] = [name for name in folders if not name.startswith(".") and name not in stale]
        found += [Path(root, name) for name in files]
    # A broken link stays, to be reported; pipes and sockets go.
    return sorted((path for path in found if path.is_file() or not path.exists()), key=_natural)
