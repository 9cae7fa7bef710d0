"""One rank: a process that joins its group, then runs the jobs that `ranks.Ranks` sends it."""

import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from fp8gate.validation.errors import CannotJudge, one_line

INVITATION = "PYTHON_FP8GATE_RANKS"
"""Holds `KEY@HOST:PORT`. DeepSpeed's launcher passes on the variables whose names start with PYTHON."""
WHERE = b"where"
BEAT_SECONDS = 0.5
COLLECTIVE_SECONDS = 7 * 24 * 3600
"""In effect none: the process that started the ranks times them, and can say which one hangs."""

_line: Connection | None = None
_sending = threading.Lock()
_last_beat = 0.0


def tell(*message: Any) -> None:
    """Inside a job: hand these arguments to the caller's `listen`."""
    _send("message", message)


def beat() -> None:
    """Inside a job: show that it makes progress. Outside a rank this does nothing."""
    global _last_beat
    if _line and time.monotonic() - _last_beat > BEAT_SECONDS:
        _last_beat = time.monotonic()
        _send("beat", None)


def send_at_once(line: Connection) -> None:
    """Without this, TCP holds a small message back for up to 40 ms."""
    with socket.socket(fileno=os.dup(line.fileno())) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def serve() -> None:
    global _line
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    key, _, address = os.environ.pop(INVITATION).partition("@")
    host, _, port = address.rpartition(":")
    _line = Client((host, int(port)), authkey=key.encode())
    send_at_once(_line)
    _send("hello", (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(_line, jobs), daemon=True).start()
    while True:
        order = jobs.get()
        try:
            job, args = pickle.loads(order)
            _send("result", job(*args))
        except CannotJudge as error:
            _send("error", str(error))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            _send("error", f"{type(error).__name__}: {one_line(error)}")


def join(device: str, collectives: str, rendezvous: str) -> None:
    """Every rank's first job."""
    import torch
    from torch import distributed

    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    distributed.init_process_group(
        collectives,
        rendezvous,
        timedelta(seconds=COLLECTIVE_SECONDS),
        world_size=int(os.environ["WORLD_SIZE"]),
        rank=int(os.environ["RANK"]),
    )


def _send(kind: str, content: Any) -> None:
    assert _line, "only a job that runs on ranks can send messages"
    # Not `Connection.send`, under which torch would pass tensors through this node's shared memory.
    message = pickle.dumps((kind, content))
    with _sending:
        _line.send_bytes(message)


def _receive(line: Connection, jobs: "queue.SimpleQueue[bytes]") -> None:
    """A rank ends as soon as its line does, whatever it is waiting for."""
    try:
        while True:
            if (order := line.recv_bytes()) == WHERE:
                _send("where", _whereabouts())
            else:
                jobs.put(order)
    finally:
        sys.stdout.flush()
        os._exit(0)


def _whereabouts() -> str:
    frame = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])[-1]
    return f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"
