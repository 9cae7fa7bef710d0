import importlib
import os
import socket
import sys
from pathlib import Path

import pytest

from fp8gate.stages.training.engines.rank_group import Ranks
from fp8gate.validation.errors import CannotJudge


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "rank_jobs")
    return importlib.import_module("plain_jobs")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_ranks_run_jobs_together_until_one_is_killed(jobs):
    heard = []
    with Ranks(2) as ranks:
        results = ranks.call(jobs.total, 10, listen=lambda *message: heard.append(message))
        assert [int(value) for value, _ in results] == [21, 21]
        assert sorted(heard) == [("from", 0), ("from", 1)]
        with pytest.raises(CannotJudge, match=r"^rank 1 of 2 was killed by SIGKILL$"):
            ranks.call(jobs.second_rank, "SIGKILL")
        for _, process in results:
            with pytest.raises(ProcessLookupError):
                os.kill(process, 0)
        with pytest.raises(CannotJudge, match="have ended"):
            ranks.call(jobs.total, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("does", "message"),
    [
        ("raise", "rank 1 of 2: KeyError: 'absent'"),
        ("sleep", "no progress for 5 s: rank 0 is in barrier .*; rank 1 is in oversleep"),
        ("SIGSTOP", "rank 1 does not answer"),
    ],
)
def test_the_error_names_the_rank_that_failed_or_hangs(jobs, does, message):
    with Ranks(2) as ranks:
        ranks.call(jobs.total, 0)
        ranks.seconds = 5
        if does == "sleep":
            ranks.call(jobs.slow_but_alive, 7)
        with pytest.raises(CannotJudge, match=message):
            ranks.call(jobs.second_rank, does)


@pytest.mark.slow
@pytest.mark.parametrize(
    "node",
    [
        "torch.distributed.run --nnodes=2",
        "deepspeed.launcher.runner --no_ssh --hostfile=hosts",
    ],
)
def test_two_nodes_of_a_launcher_on_loopback_form_one_group(jobs, monkeypatch, tmp_path, node):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    start = f'"$0" -m {node} --master_addr=127.0.0.1 --master_port={free_port()}'
    both = f'{start} --node_rank=1 "$@" & {start} --node_rank=0 "$@"; wait'
    with Ranks(2, launcher=["sh", "-c", both, sys.executable]) as ranks:
        assert [int(value) for value, _ in ranks.call(jobs.total, 1)] == [3, 3]


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        (["false"], "false exited with code 1 before the ranks had started"),
        (["no-such-launcher"], "cannot start the ranks.*no-such-launcher"),
        (["sh", "-c", 'RANK=0 WORLD_SIZE=3 "$0" -m "$2"', sys.executable], "started 3 ranks, but the run is for 2"),
    ],
)
def test_a_launcher_that_does_not_give_the_ranks_is_an_error(launcher, message):
    with pytest.raises(CannotJudge, match=message):
        Ranks(2, launcher=launcher)
