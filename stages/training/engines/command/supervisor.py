"""A program that runs one command, and ends all of its processes when it exits or when standard input closes.

Standard input closes however the parent dies, `kill -9` included. This file imports nothing of fp8gate.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

import psutil

GRACE_SECONDS = 20
"""Launchers such as torchrun and `docker run` pass SIGTERM on, and need a moment for it."""
POLL_SECONDS = 0.2
NOT_STARTED = 127


def supervise(arguments: list[str]) -> int:
    """The command's exit code, or 128 plus the signal that ended it."""
    try:
        command = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot start {arguments[0]}: {error.strerror}")
        return NOT_STARTED
    # Remembered, because torchrun's ranks have sessions of their own and outlive a launcher that is killed.
    family = {psutil.Process(command.pid)}
    while command.poll() is None and not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
        family = _with_descendants(family)
    family = _with_descendants(family)
    with contextlib.suppress(OSError):
        os.killpg(command.pid, signal.SIGTERM)
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in family:
            with contextlib.suppress(psutil.Error):
                end(process)
        family = set(psutil.wait_procs(family, GRACE_SECONDS)[1])
    code = 1 if command.returncode is None else command.returncode
    return code if code >= 0 else 128 - code


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in sorted(processes, key=lambda each: each.pid):
        with contextlib.suppress(psutil.Error):
            if process not in found and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found |= {process, *process.children(recursive=True)}
    return found


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
