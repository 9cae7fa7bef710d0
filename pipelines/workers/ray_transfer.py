"""A job's trip to another machine and back, with its files. The two ends share no disk."""

import hashlib
import os
import pickle
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from fp8gate.pipelines.workers.local import Relay, WorkerLost, Workers
from fp8gate.validation.errors import CannotJudge

CHECKPOINTS = "checkpoints"
"""The folder under the home whose mirror outlives a job, so that the next attempt on that node can resume."""


@dataclass(frozen=True)
class PackedCall:
    call: tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]
    home: Path
    log: Path
    origin: str
    """Tells apart the flows' homes that use one node."""
    scratch: str | None
    files: dict[str, bytes]
    """By path relative to the home."""


def pack(
    job: Callable[..., Any], args: Sequence[Any], kwargs: Any, home: Path, log: Path, scratch: str | None
) -> bytes:
    inputs = [path for path in _paths([args, kwargs], home) if not path.is_relative_to(home / CHECKPOINTS)]
    files = {str(file.relative_to(home)): file.read_bytes() for path in inputs for file in _files(path)}
    origin = hashlib.sha256(f"{socket.gethostname()}:{home}".encode()).hexdigest()[:16]
    return pickle.dumps(PackedCall((job, args, kwargs), home, log, origin, scratch, files))


def run(packed: PackedCall, send: Callable[[tuple[int, Any]], object]) -> bytes:
    """On the node. The job gets a process of its own, so that its crash can be told from the loss of a worker."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fp8gate"
    lasting = Path(packed.scratch or cache).resolve() / packed.origin
    lasting.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="job-", dir=lasting) as folder:
        own, home, mirrors = Path(folder), packed.home, set()

        def mirror(value: Any) -> Any:
            if not (isinstance(value, Path) and value.is_relative_to(home)):
                return value
            root = lasting if value.is_relative_to(home / CHECKPOINTS) else own
            mirrors.add((root, path := root / value.relative_to(home)))
            return path

        def homeward(value: Any) -> Any:
            if not (type(value) is str or isinstance(value, Path)):
                return value
            text = str(value).replace(str(own / "log"), str(packed.log))
            return type(value)(text.replace(str(own), str(home)).replace(str(lasting), str(home)))

        def relay(position: int) -> Relay:
            return Relay(lambda *content: send((position, content)))

        _write(packed.files, own)
        job, (args, kwargs) = packed.call[0], _mapped(mirror, packed.call[1:])
        live = [relay(position) if each is Relay else each for position, each in enumerate(args, 1)]
        result, error, files = None, None, {}
        try:
            with Workers(Path.cwd(), own / "log") as workers:
                workers.grow_to(1)
                result = _mapped(homeward, workers.call(relay(0), job, *live, **kwargs))
        except CannotJudge as failure:
            error = (isinstance(failure, WorkerLost), f"on {socket.gethostname()}: {homeward(str(failure))}")
        for root, path in () if error else mirrors:
            for file in _files(path):
                if (name := str(file.relative_to(root))) not in packed.files:
                    files[name] = homeward(file.read_text()).encode() if file.suffix == ".json" else file.read_bytes()
            shutil.rmtree(path, ignore_errors=True)
        return pickle.dumps((result, error, files, b"".join(file.read_bytes() for file in _files(own / "log"))))


def error_in(answer: bytes) -> str | None:
    error = pickle.loads(answer)[1]
    return str(error[1]) if error else None


def unpack(answer: bytes, home: Path, log: Path) -> Any:
    """The job's result, with its files in place."""
    result, error, files, printed = pickle.loads(answer)
    with log.open("ab") as stream:
        stream.write(printed)
    if error:
        raise (WorkerLost if error[0] else CannotJudge)(error[1])
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=home) as draft:
        _write(files, Path(draft))
        _move_into(Path(draft), home)
    return result


def _move_into(source: Path, target: Path) -> None:
    """A new folder, such as an arm's, appears whole."""
    for each in list(source.iterdir()):
        try:
            each.replace(target / each.name)
        except OSError:
            if each.is_file():
                raise
            (target / each.name).mkdir(exist_ok=True)
            _move_into(each, target / each.name)


def _write(files: dict[str, bytes], root: Path) -> None:
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def _files(path: Path) -> Iterator[Path]:
    return (each for each in (path, *path.rglob("*")) if each.is_file())


def _paths(value: Any, home: Path) -> list[Path]:
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    _mapped(note, value)
    return [each for each in leaves if isinstance(each, Path) and each.is_relative_to(home)]


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with every leaf of its lists, tuples, dicts and dataclasses changed."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, each) for each in value)
    if type(value) is dict:
        return {key: _mapped(change, each) for key, each in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{each.name: _mapped(change, getattr(value, each.name)) for each in fields(value) if each.init}
        )
    return change(value)
