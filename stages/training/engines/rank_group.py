"""A group of ranks that run jobs together, and end with a clear error when one of them dies or hangs."""

import contextlib
import os
import pickle
import queue
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any, Self, TypeVar

from fp8gate.stages.training.engines import rank_process
from fp8gate.validation.errors import CannotJudge, describe_exit

T = TypeVar("T")
Event = tuple[int, str, Any]
"""A rank, the kind of its message, and the content."""

SILENCE_SECONDS = 900.0
STARTUP_SECONDS = 600.0
"""The least that is allowed for starting, whatever the limit on silence."""
GRACE_SECONDS = 2.0
"""When one rank fails, the others' collectives fail too. This long is spent finding out which came first."""
MOST_UNREAD = 1000
RANK_MODULE = "fp8gate.stages.rank"


class Ranks:
    """`count` processes with torch's default process group set up, on this machine or started by `launcher`.

    `launcher` is a command such as torchrun's, to which `--module NAME` is added; its ranks call back to `address`.
    A job that shows no progress for `seconds` has hung. After any error the group is closed.
    """

    def __init__(
        self,
        count: int,
        device: str = "cpu",
        *,
        seconds: float = SILENCE_SECONDS,
        collectives: str | None = None,
        launcher: Sequence[str] = (),
        address: str = "127.0.0.1",
        log: Path | None = None,
    ) -> None:
        self.count, self.closed, self.seconds = count, False, max(seconds, STARTUP_SECONDS)
        self._events: queue.Queue[Event] = queue.Queue(MOST_UNREAD)
        self._lines: dict[int, Connection] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._launcher, self._folder = launcher, tempfile.TemporaryDirectory(prefix="fp8gate-ranks-")
        with self._closing_on_failure():
            self._start(address, log)
            rendezvous = "env://" if launcher else f"file://{self._folder.name}/store"
            self.call(rank_process.join, device, collectives or ("nccl" if device == "cuda" else "gloo"), rendezvous)
        self.seconds = seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, job: Callable[..., T], *args: Any, listen: Callable[..., object] = lambda *_: None) -> list[T]:
        """Run a module-level function on every rank, and return the results by rank. `listen` hears `tell`."""
        results: dict[int, T] = {}
        with self._closing_on_failure():
            self._order(pickle.dumps((job, args)))
            while len(results) < self.count:
                try:
                    number, kind, content = event = self._events.get(timeout=self.seconds)
                except queue.Empty:
                    raise CannotJudge(self._hang(set(results))) from None
                if kind == "result":
                    results[number] = content
                elif kind == "message":
                    listen(*content)
                elif kind in ("error", "gone"):
                    raise CannotJudge(self._failure([event, *self._stragglers()]))
        return [results[number] for number in range(self.count)]

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        for line in self._lines.values():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(line.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        for process in self._processes:
            # A launcher gets time to stop what it started on other nodes.
            for ending in (signal.SIGTERM, signal.SIGKILL) if self._launcher else (signal.SIGKILL,):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, ending)
                    process.wait(5 * GRACE_SECONDS)
        self._folder.cleanup()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        if self.closed:
            raise CannotJudge("the ranks have ended")
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _start(self, address: str, log: Path | None) -> None:
        key = secrets.token_hex(32)
        try:
            with socket.create_server((address, 0), backlog=self.count) as listener:
                self._spawn(f"{key}@{address}:{listener.getsockname()[1]}", log)
                self._admit(listener, key.encode())
        except OSError as error:
            raise CannotJudge(f"cannot start the ranks from {address}: {error}") from error

    def _spawn(self, invitation: str, log: Path | None) -> None:
        shared = {**os.environ, rank_process.INVITATION: invitation, "OMP_NUM_THREADS": "1"}
        shared["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        command, environments = [*self._launcher, "--module", RANK_MODULE], [shared]
        if not self._launcher:
            loopback = socket.if_indextoname(1)
            shared = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | shared
            shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(self.count))
            command = [sys.executable, "-m", RANK_MODULE]
            environments = [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(each)) for each in range(self.count)]
        with log.open("ab") if log else contextlib.nullcontext() as output:
            for environment in environments:
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                self._processes.append(subprocess.Popen(command, env=environment, start_new_session=True, **streams))

    def _admit(self, listener: socket.socket, key: bytes) -> None:
        listener.settimeout(0.05)
        deadline = time.monotonic() + self.seconds
        while len(self._lines) < self.count:
            with contextlib.suppress(TimeoutError):
                line = Connection(listener.accept()[0].detach())
                threading.Thread(target=self._read, args=(line, key), daemon=True).start()
            if not self._events.empty():
                raise CannotJudge(self._failure([self._events.get()]))
            if ended := [process for process in self._processes if process.poll() is not None]:
                who = self._launcher[0] if self._launcher else f"rank {self._processes.index(ended[0])}"
                raise CannotJudge(f"{who} {describe_exit(ended[0].returncode)} before the ranks had started")
            if time.monotonic() > deadline:
                raise CannotJudge(f"only {len(self._lines)} of {self.count} ranks started in {self.seconds:g} s")

    def _read(self, line: Connection, key: bytes) -> None:
        try:
            deliver_challenge(line, key)
            answer_challenge(line, key)
            number, count = pickle.loads(line.recv_bytes())[1]
        except (AuthenticationError, AssertionError, EOFError, OSError):
            return
        rank_process.send_at_once(line)
        if count != self.count:
            self._events.put((number, "error", f"the launcher started {count} ranks, but the run is for {self.count}"))
            return
        self._lines[number] = line
        try:
            while True:
                self._events.put((number, *pickle.loads(line.recv_bytes())))
        except (EOFError, OSError):
            self._events.put((number, "gone", None))

    def _order(self, order: bytes) -> None:
        for line in self._lines.values():
            with contextlib.suppress(OSError):  # Its reader reports a rank that is gone.
                line.send_bytes(order)

    def _stragglers(self) -> list[Event]:
        events, deadline = [], time.monotonic() + GRACE_SECONDS
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                events.append(self._events.get(timeout=left))
        return events

    def _failure(self, events: list[Event]) -> str:
        for number, kind, _ in events:
            if kind == "gone":
                code = None if self._launcher else self._processes[number].poll()
                return f"rank {number} of {self.count} {'died' if code is None else describe_exit(code)}"
        return f"rank {events[0][0]} of {self.count}: {events[0][2]}"

    def _hang(self, finished: set[int]) -> str:
        self._order(rank_process.WHERE)
        places = {number: f"is in {place}" for number, kind, place in self._stragglers() if kind == "where"}
        by_state: dict[str, list[int]] = {}
        for number in range(self.count):
            state = "has finished" if number in finished else places.get(number, "does not answer")
            by_state.setdefault(state, []).append(number)
        rarest_first = sorted(by_state.items(), key=lambda each: len(each[1]))
        states = [f"rank {each[0]}{f' (and {len(each) - 1} more)' * (len(each) > 1)} {at}" for at, each in rarest_first]
        return f"the ranks hang, with no progress for {self.seconds:g} s: {'; '.join(states)}"
