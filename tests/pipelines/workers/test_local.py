import multiprocessing

import pytest

from fp8gate.pipelines.workers.local import Workers, attempt
from fp8gate.validation.errors import CannotJudge

JOBS = """
import os, signal, sys

def count(advance, steps):
    print("a library's noise", flush=True)
    advance(steps)
    return os.getcwd()

def crash(advance):
    raise KeyError("absent")

def leave(advance):
    sys.exit(0)

def die(advance):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_whatever_ends_a_job_is_an_error_and_the_next_job_runs(tmp_path, monkeypatch, capfd):
    (tmp_path / "some_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    import some_jobs

    steps = []
    with Workers(tmp_path, tmp_path / "log") as workers:
        workers.grow_to(1)
        for job, message in [("crash", "KeyError: 'absent'"), ("leave", "SystemExit"), ("die", "killed by SIGKILL")]:
            with pytest.raises(CannotJudge, match=message):
                workers.call(steps.append, getattr(some_jobs, job))
        assert workers.call(steps.append, some_jobs.count, 7) == str(tmp_path)
    assert steps == [7]
    assert multiprocessing.active_children() == []
    assert "noise" in (tmp_path / "log").read_text()
    assert capfd.readouterr() == ("", "")


def test_a_full_device_is_reported_with_its_cure_and_the_rest_is_logged(capsys):
    import torch

    def fill(advance):
        raise torch.OutOfMemoryError("CUDA out of memory. Process 827 has 7.77 GiB memory in use.")

    kind, message = attempt(print, "the.log", fill, (), {})
    assert (kind, "lower workers" in message, "the.log" in message, "827" in message) == ("error", True, True, False)
    assert "Process 827" in capsys.readouterr().err
