import os
import subprocess
import sys
import time

import psutil
import pytest

from fp8gate.stages.training.engines.command.run_program import run_command
from fp8gate.validation.errors import CannotJudge

WITH_A_DETACHED_CHILD = """
import pathlib, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path("pid.tmp").write_text(str(child.pid))
pathlib.Path("pid.tmp").rename("pid")
time.sleep(600)
"""


def run(folder, *arguments, seconds=120):
    run_command(arguments, directory=folder, environment=os.environ, log=folder / "log", seconds=seconds)
    return (folder / "log").read_text()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_password_is_not_shown_where_a_long_line_is_cut(tmp_path):
    line = f"{'.' * 270} https://me:{'SECRET' * 9}@host"
    with pytest.raises(CannotJudge, match=r"https://\*\*\*@host"):
        run(tmp_path, sys.executable, "-c", f"raise SystemExit({line!r})")


def test_arguments_reach_no_shell(tmp_path):
    assert run(tmp_path, "echo", "$HOME; `ls` *") == "$HOME; `ls` *\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sh", "-c", "echo ValueError: the cause; seq 100; exit 3"], r"(?s)code 3.*ValueError: the cause.*99\n  100$"),
        (["sh", "-c", "kill -9 $$"], "killed by SIGKILL. It printed nothing"),
        (["no-such-program"], "cannot start no-such-program"),
    ],
)
def test_a_failure_shows_the_end_of_the_output(tmp_path, arguments, message):
    with pytest.raises(CannotJudge, match=message):
        run(tmp_path, *arguments)


def test_the_time_limit_ends_the_command(tmp_path):
    with pytest.raises(CannotJudge, match=r"time limit of 0\.5 s"):
        run(tmp_path, "sleep", "600", seconds=0.5)


def test_nothing_outlives_a_killed_caller(tmp_path):
    call = (
        "import os, pathlib, sys; from fp8gate.stages.training.engines.command.run_program import run_command; "
        "run_command(sys.argv[1:], directory='.', environment=os.environ, log=pathlib.Path('log'), seconds=None)"
    )
    caller = subprocess.Popen([sys.executable, "-c", call, sys.executable, "-c", WITH_A_DETACHED_CHILD], cwd=tmp_path)
    wait_until((tmp_path / "pid").exists)
    pid = int((tmp_path / "pid").read_text())
    assert not is_gone(pid)
    caller.kill()
    caller.wait()
    wait_until(lambda: is_gone(pid))
