"""Worker processes. All that touches torch runs in one, so a crash there ends a job and not the flow."""

import contextlib
import gc
import multiprocessing
import os
import queue
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from fp8gate.pipelines.runtime.child_process import detach
from fp8gate.pipelines.runtime.home import home
from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge, describe_exit, one_line

P = ParamSpec("P")
T = TypeVar("T")
Advance = Callable[[int], None]
"""A job's first argument, which it calls with the number of steps that it has just finished."""
EXIT_SECONDS = 10
MOST_CPU_WORKERS = 8
"""Each holds its own torch, about 400 MB."""
OUT_OF_MEMORY = "the device is out of memory; stop what else uses it, or lower workers or train.batch_size"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
"""That is fastest for small models side by side, and makes results independent of the core count."""


class WorkerLost(CannotJudge):
    """A worker was ended from outside, so its job may well succeed on another."""


@dataclass(frozen=True)
class Relay:
    """A positional argument of a job. Calling it in the worker calls `function` in the flow's process."""

    function: Callable[..., object]

    def __call__(self, *message: Any) -> None:
        self.function(*message)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_count(device: str) -> int:
    return min(usable_cores(), MOST_CPU_WORKERS) if device == "cpu" else 1


def share_gpus(gpus: Sequence[str], each: int, workers: int | None) -> list[str]:
    """Every worker's `CUDA_VISIBLE_DEVICES`. More workers than there are sets of `each` GPUs take them in turn."""
    sets = [",".join(gpus[first : first + each]) for first in range(0, max(1, len(gpus) - each + 1), each)]
    return [sets[index % len(sets)] for index in range(workers or len(sets))]


class Workers:
    """Each runs one job at a time on one thread, in `directory`, and writes what libraries print to `log`."""

    sharing = 1
    """How many workers take turns on a GPU."""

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

    def spread(self, device: str, ranks: int, workers: int | None) -> int:
        """From one worker to `workers`, or to as many as fit if each job takes `ranks` devices. Returns the count."""
        if device == "cpu":
            self.grow_to(workers or max(1, default_count(device) // ranks))
        else:
            # The first worker sees every GPU, and uses the first ones.
            places = share_gpus(self.call(lambda steps: None, _visible_gpus), ranks, workers)
            self.sharing = places.count(places[0])
            for gpus in places[1:]:
                self._idle.put(self._start(gpus))
        return len(self._all)

    def call(self, advance: Advance, job: Callable[Concatenate[Advance, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a module-level function in the next free worker. Whatever goes wrong there raises `CannotJudge`."""
        worker = self._idle.get()
        try:
            worker.pipe.send((job, without_relays(args), kwargs))
            while isinstance((message := worker.pipe.recv())[0], int):
                deliver(message, advance, args)
        except Exception as error:
            # If it is a relay that failed, the worker is still in the middle of its job.
            worker.process.join(EXIT_SECONDS if isinstance(error, EOFError | ConnectionError) else 0)
            interrupted = worker.process.is_alive()
            worker.process.kill()
            worker.process.join()
            code = worker.process.exitcode or 0
            if not self._closed:
                self._all.remove(worker)
                worker = self._start(worker.gpus)
            if interrupted and not isinstance(error, EOFError):
                raise
            lost = -code in (signal.SIGKILL, signal.SIGTERM) and not self._closed
            raise (WorkerLost if lost else CannotJudge)(
                f"a worker process {describe_exit(code)}; see {self.log}"
            ) from error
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

    def _start(self, gpus: str | None = None) -> "_Worker":
        self._all.append(worker := _Worker(self.directory, self.log, gpus))
        return worker


class _Worker:
    def __init__(self, directory: Path, log: Path, gpus: str | None) -> None:
        self.gpus = gpus
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, directory, log, gpus))
        self.process.start()
        theirs.close()


def without_relays(args: Sequence[Any]) -> list[Any]:
    """The arguments as they can be sent: the class stands in for each relay."""
    return [Relay if isinstance(each, Relay) else each for each in args]


def deliver(message: tuple[int, Any], advance: Advance, args: Sequence[Any]) -> None:
    """Pass on a job's call of its own argument, counted with `advance` as the first."""
    position, content = message
    (advance, *args)[position](*content)


def attempt(
    send: Callable[[tuple[int, Any]], object], log: object, job: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[str, Any]:
    """In a worker: run a job whose arguments have been through `without_relays`."""

    def relay(position: int) -> Relay:
        return Relay(lambda *content: send((position, content)))

    try:
        live = [relay(position) if each is Relay else each for position, each in enumerate((Relay, *args))]
        return "result", job(*live, **kwargs)
    except CannotJudge as error:
        return "error", redact(str(error))
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError):
            print(redact(traceback.format_exc()), end="", file=sys.stderr, flush=True)
        # The flow's own process imports this module, and must not load torch.
        kind = type(error).__name__
        what = OUT_OF_MEMORY if kind == "OutOfMemoryError" else one_line(error)
        return "error", redact(f"{kind}: {what} (the traceback is in {log})")


def _serve(pipe: Connection, directory: Path, log: Path, gpus: str | None) -> None:
    detach(log)
    os.environ["FP8GATE_HOME"] = str(home())
    os.chdir(directory)
    os.environ.update(ONE_THREAD | ({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}))
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(attempt(pipe.send, log, *pipe.recv()))
    # The flow waits for this process, which would spend a second on collecting torch's objects.
    gc.freeze()


def _visible_gpus(advance: Advance) -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(each) for each in range(count)]
