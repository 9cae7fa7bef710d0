"""`fp8gate serve`: a flow for each commit, every night and on request."""

import argparse
import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fp8gate.validation.errors import CannotJudge

if TYPE_CHECKING:
    from fp8gate.pipelines.per_commit.dispatcher import Dispatcher

STEP_SECONDS = 2.0
GPU_SET = re.compile(r"[\w-]+(,[\w-]+)*", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Judging a commit runs its code: watch only branches whose authors may use this machine."
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every flow; profile= is for each commit's only")
    add("--config", type=Path, metavar="FILE", help="settings (default: each commit's fp8gate.yaml)")
    add("--repo", type=Path, default=Path(), metavar="DIR", help="the repository (default: here)")
    add("--branch", metavar="NAME", help="to watch (default: the current one); one such as origin/main is fetched")
    add("--interval", type=float, default=30, metavar="SECONDS", help="between looks at the branch (default: 30)")
    add("--nightly", default="0 2 * * *", metavar="CRON", help="in UTC, or `never` (default: '%(default)s')")
    add("--gpus", action="append", metavar="N,N", help="one flow's GPUs; repeat it to run flows side by side")
    add("--work-pool", metavar="NAME", help="let the workers of this Prefect work pool run the flows")
    add("--name", help="of the flow in Prefect (default: fp8gate-, then the repository's folder)")
    add("--host", default="127.0.0.1", help="unless PREFECT_API_URL is set (default: 127.0.0.1); there is no login")
    add("--port", type=int, default=4200, help="default: 4200; 0 takes a free one")


def run(args: argparse.Namespace) -> None:
    from filelock import FileLock, Timeout

    from fp8gate.pipelines.per_commit.flow_process import for_many_commits
    from fp8gate.pipelines.per_commit.queue import Branch
    from fp8gate.pipelines.runtime.home import make_home, new_log
    from fp8gate.pipelines.runtime.prefect_server import connected, prefect_server
    from fp8gate.pipelines.runtime.terminal import console, plain
    from fp8gate.pipelines.tracking.tracker import open_client
    from fp8gate.validation.credentials import scrubbed

    def say(line: str) -> None:
        console().print(plain(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}"))

    settings = for_many_commits(args.overrides, args.config, args.repo)
    branch, gpus, name = Branch(settings.repo, args.branch), _gpu_sets(args.gpus or ()), _name(args)
    _require_sense(args, settings.value("profile"))
    claims = make_home() / "serve" / name
    claims.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(claims / "lock", blocking=False))
        except Timeout:
            raise CannotJudge(f"{name} is already being served from this home; stop that, or give --name") from None
        for stop in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, stop, signal.signal(stop, signal.default_int_handler))
        log = stack.enter_context(scrubbed(new_log()))
        url = stack.enter_context(prefect_server(make_home(), log, (args.host, args.port)))
        # Imported only now, after the settings that Prefect reads on import.
        from prefect import get_client

        from fp8gate.pipelines.per_commit.deployments import deploy, schedule_of
        from fp8gate.pipelines.per_commit.dispatcher import Dispatcher

        nightly = None if args.nightly == "never" else schedule_of(args.nightly)
        open_client()
        stack.enter_context(connected(url, log))
        client = stack.enter_context(get_client(sync_client=True))
        dispatcher = Dispatcher(
            client=client,
            kinds=deploy(client, name, branch.name, nightly, settings, args.work_pool),
            branch=branch,
            arguments=settings,
            slots=[] if args.work_pool else [{"PREFECT_API_URL": url} | each for each in gpus],
            claims=claims,
            say=say,
        )
        say(f"Serving {name} at {url}, watching {branch.name}. Ctrl-C stops it.")
        try:
            _loop(dispatcher, args.interval, None if os.environ.get("PREFECT_API_URL") else log)
        except KeyboardInterrupt:
            say("Stopping. Flows that were running go on at the next start.")
        finally:
            dispatcher.stop()
            # Else the next start does it.
            with contextlib.suppress(Exception):
                dispatcher.requeue_orphans()


def _loop(dispatcher: "Dispatcher", interval: float, own_servers_log: Path | None) -> None:
    import httpx

    troubles: dict[str, str] = {}

    def attempt(doing: str, action: Callable[[], None]) -> None:
        """A remote or a server that is away is waited for, and told of once."""
        try:
            action()
            troubles.pop(doing, None)
        except (CannotJudge, OSError, httpx.HTTPError) as error:
            if own_servers_log and isinstance(error, httpx.ConnectError):
                raise CannotJudge(f"the Prefect server has stopped; see {own_servers_log}") from error
            if troubles.get(doing) != str(error):
                troubles[doing] = str(error)
                dispatcher.say(f"Cannot {doing}, and will keep trying: {error}")

    watched = -math.inf
    while True:
        if time.monotonic() - watched >= interval:
            watched = time.monotonic()
            attempt(f"watch {dispatcher.branch.name}", dispatcher.watch)
        attempt("work through the queue", dispatcher.step)
        time.sleep(min(STEP_SECONDS, interval))


def _gpu_sets(given: Sequence[str]) -> list[dict[str, str]]:
    if wrong := [each for each in given if not GPU_SET.fullmatch(each)]:
        raise CannotJudge(f"--gpus takes GPUs as CUDA_VISIBLE_DEVICES does, such as 0,1; got {wrong[0]!r}")
    gpus = [gpu for each in given for gpu in each.split(",")]
    if twice := [gpu for gpu in gpus if gpus.count(gpu) > 1]:
        raise CannotJudge(f"--gpus names GPU {twice[0]} twice, and one GPU takes one job")
    return [{"CUDA_VISIBLE_DEVICES": each} for each in given] or [{}]


def _name(args: argparse.Namespace) -> str:
    if args.name is None:
        return "fp8gate-" + re.sub(r"[^\w.-]", "-", args.repo.resolve().name.removesuffix(".git"), flags=re.ASCII)
    if not re.fullmatch(r"\w[\w.-]{0,99}", args.name, re.ASCII):
        raise CannotJudge(f"--name takes letters, digits, _, . and -, got {args.name!r}")
    return str(args.name)


def _require_sense(args: argparse.Namespace, profile: str | None) -> None:
    from fp8gate.pipelines.settings import options, read_yaml

    if not 0.1 <= args.interval <= 86400:
        raise CannotJudge(f"--interval must be from 0.1 to 86400 seconds, got {args.interval:g}")
    if profile is not None and profile not in options("profile"):
        raise CannotJudge(f"unknown profile {profile!r}; choose from {', '.join(options('profile'))}")
    if args.work_pool and args.gpus:
        raise CannotJudge("a work pool's workers choose their own GPUs; leave out --gpus")
    if args.config:
        read_yaml(args.config)
