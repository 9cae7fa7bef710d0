"""Worker processes. All that touches torch runs in one, so a crash there ends a job and not the flow."""

import contextlib
import multiprocessing
import os
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from fp8gate.validation.errors import CannotJudge

P = ParamSpec("P")
T = TypeVar("T")
Advance = Callable[[int], None]
"""A job's first argument, which it calls with the number of steps that it has just finished."""
EXIT_SECONDS = 10
MOST_CPU_WORKERS = 8
"""Each holds its own torch, about 400 MB."""


def default_count(device: str) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_CPU_WORKERS) if device == "cpu" else 1


class Workers:
    """Each runs one job at a time on one thread, in `directory`, and writes what libraries print to `log`."""

    def __init__(self, directory: Path, log: Path) -> None:
        self.directory, self.log = directory, log
        self._all: list[_Worker] = []
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            # A worker that ends by itself frees what its libraries hold; Python would warn of a killed one's.
            for worker in self._all:
                worker.pipe.close()
            deadline = time.monotonic() + EXIT_SECONDS
            for worker in self._all:
                worker.process.join(max(0.0, deadline - time.monotonic()))
        self.close()

    def grow_to(self, count: int) -> None:
        while len(self._all) < count:
            self._idle.put(self._start())

    def call(self, advance: Advance, job: Callable[Concatenate[Advance, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a module-level function in the next free worker. Whatever goes wrong there raises `CannotJudge`."""
        worker = self._idle.get()
        try:
            worker.pipe.send((job, args, kwargs))
            while (message := worker.pipe.recv())[0] == "steps":
                advance(message[1])
        except (EOFError, OSError) as error:
            worker.process.join()
            code = worker.process.exitcode or 0
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            if not self._closed:
                self._all.remove(worker)
                worker = self._start()
            raise CannotJudge(f"a worker process {cause}; see {self.log}") from error
        finally:
            self._idle.put(worker)
        if message[0] == "error":
            raise CannotJudge(message[1])
        result: T = message[1]
        return result

    def close(self) -> None:
        self._closed = True
        for worker in list(self._all):
            worker.process.kill()
            worker.process.join()

    def _start(self) -> "_Worker":
        self._all.append(worker := _Worker(self.directory, self.log))
        return worker


class _Worker:
    def __init__(self, directory: Path, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, directory, log))
        self.process.start()
        theirs.close()


def detach(log: Path) -> None:
    """In a child process: write to the log, leave Ctrl-C to the parent, and end when it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _serve(pipe: Connection, directory: Path, log: Path) -> None:
    detach(log)
    os.chdir(directory)
    # One thread is fastest for small models side by side, and makes results independent of the core count.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(_attempt(pipe, log, *pipe.recv()))


def _attempt(pipe: Connection, log: Path, job: Callable[..., Any], args: Any, kwargs: Any) -> tuple[str, Any]:
    try:
        return "result", job(lambda steps: pipe.send(("steps", steps)), *args, **kwargs)
    except CannotJudge as error:
        return "error", str(error)
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        return "error", f"{type(error).__name__}: {first_line} (the traceback is in {log})"


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
