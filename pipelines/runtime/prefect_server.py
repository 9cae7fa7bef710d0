"""The Prefect server that a flow reports to: the user's, or a temporary one on loopback."""

import logging
import multiprocessing
import os
import signal
import socket
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from uuid import UUID

from fp8gate.pipelines.runtime.child_process import detach
from fp8gate.pipelines.runtime.garbage import rarely_collected
from fp8gate.pipelines.runtime.home import first_start, switch_off_telemetry
from fp8gate.pipelines.runtime.terminal import console, plain
from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge

STARTUP_SECONDS = 300
"""A first start migrates the database, which takes 15 s on an idle machine and far longer on a busy one."""
RECORDING_SECONDS = 20
DATABASE = Path("prefect", "prefect.db")
QUIET = {"PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL", "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false"}


@contextmanager
def prefect_server(home: Path, log: Path, address: tuple[str, int] | None = None) -> Iterator[str]:
    """Yields the API's address at once; `connected` waits for it. Enter this before Prefect is imported.

    With a host and port, the server is a whole one: it has pages, schedules and automations.
    """
    switch_off_telemetry()
    for key, value in QUIET.items():
        os.environ.setdefault(key, value)
    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        # The flows' logs go to the server, and the terminal has fp8gate's own lines.
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if url := os.environ.get("PREFECT_API_URL"):
        yield url
        return
    if profile := _profile_with_a_server():
        note = f"Note: Prefect's profile {profile} is not used; to report to its server, set PREFECT_API_URL"
        console(stderr=True).print(plain(note))
    os.environ["PREFECT_HOME"] = str(home / "prefect")
    (home / "prefect").mkdir(exist_ok=True)
    try:
        listener = socket.create_server(address or ("127.0.0.1", 0))
    except (OSError, OverflowError) as error:
        raise CannotJudge(f"Prefect cannot listen there ({error}); choose another --host or --port") from error
    with listener:
        host, port = listener.getsockname()
        host = "127.0.0.1" if host == "0.0.0.0" else host
        origin = f"http://{host}:{port}"
        arguments = (listener, home, log, origin if address else None)
        server = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        server.start()
    os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), host]))
    try:
        yield f"{origin}/api"
    finally:
        # SQLite commits are atomic, and `await_records` has seen the last of them.
        server.kill()
        server.join()


def starts_slowly(home: Path) -> bool:
    """Whether the server that is about to be started has its database to make."""
    return not os.environ.get("PREFECT_API_URL") and not (home / DATABASE).exists()


@contextmanager
def connected(url: str, log: Path) -> Iterator[None]:
    import httpx
    from prefect import get_client
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}):
        try:
            with get_client(sync_client=True, httpx_settings={"timeout": STARTUP_SECONDS}) as client:
                client.hello()
        except httpx.HTTPError as error:
            where = "check PREFECT_API_URL" if os.environ.get("PREFECT_API_URL") else f"see {log}"
            raise CannotJudge(redact(f"the Prefect server at {url} does not answer ({error}); {where}")) from error
        yield


def await_records(last_task: UUID | None) -> None:
    """Logs and task states reach the server in the background, and in order. They are lost if it is stopped first."""
    from prefect import get_client
    from prefect.events.worker import EventsWorker
    from prefect.exceptions import ObjectNotFound
    from prefect.logging.handlers import APILogWorker

    # This logger of Prefect's ignores its settings, and reports each slow drain.
    logging.getLogger(EventsWorker.__name__).setLevel(logging.ERROR)
    for worker in (EventsWorker, APILogWorker):
        worker.drain_all(timeout=RECORDING_SECONDS)
    deadline = time.monotonic() + RECORDING_SECONDS
    with get_client(sync_client=True) as client:
        while last_task and time.monotonic() < deadline:
            with suppress(ObjectNotFound):
                if (state := client.read_task_run(last_task).state) and state.is_final():
                    return
            time.sleep(0.05)


def _profile_with_a_server() -> str | None:
    """The active one, as after `prefect cloud login`."""
    file = Path(os.environ.get("PREFECT_HOME") or "~/.prefect", "profiles.toml").expanduser()
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = tomllib.loads(file.read_text(encoding="utf-8"))
        name = os.environ.get("PREFECT_PROFILE") or stored["active"]
        return str(name) if stored["profiles"][name]["PREFECT_API_URL"] else None
    return None


def _let_writers_queue() -> None:
    """SQLite refuses a transaction that reads and then writes, if another wrote in between.

    Prefect starts a subflow in such a one, while the stage before it is still being recorded, and its client then
    sleeps for two seconds. A transaction that takes the write lock at once waits only for its turn.
    """
    from sqlalchemy import Engine, event

    def lock_at_once(_: object, __: object, statement: str, parameters: object, *___: object) -> tuple[str, object]:
        return "BEGIN IMMEDIATE" if statement == "BEGIN DEFERRED" else statement, parameters

    event.listen(Engine, "before_cursor_execute", lock_at_once, retval=True)


@rarely_collected()
def _serve(listener: socket.socket, home: Path, log: Path, origin: str | None) -> None:
    """A temporary server has no `origin`."""
    detach(log)
    # A flow that is told to stop still has its last states to send. It then ends this process itself.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ.update(PREFECT_SERVER_UI_ENABLED=str(bool(origin)), PREFECT_SERVER_LOGGING_LEVEL="ERROR")
    # By default any web page in the user's browser could call the API.
    os.environ.setdefault("PREFECT_SERVER_CORS_ALLOWED_ORIGINS", origin or "")
    os.environ.setdefault("PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT", "false")
    os.environ.setdefault("PREFECT_SERVER_UI_API_URL", "/api")
    os.environ.setdefault("PREFECT_SERVER_UI_STATIC_DIRECTORY", str(home / "prefect" / "pages"))
    if not origin:
        # No flow here uses blocks or automations. The memo would tell a later whole server that blocks are registered.
        for key in ("REGISTER_BLOCKS_ON_START", "MEMOIZE_BLOCK_AUTO_REGISTRATION", "SERVICES_TRIGGERS_ENABLED"):
            os.environ.setdefault(f"PREFECT_SERVER_{key}", "false")
        _let_writers_queue()
    import asyncio

    import uvicorn
    from prefect.server.api.server import create_app

    async def serve() -> None:
        server = uvicorn.Server(
            uvicorn.Config(create_app(ephemeral=not origin, final=True), log_level="error", lifespan="on")
        )
        vars(server)["capture_signals"] = nullcontext
        with first_start(home / DATABASE):
            serving = asyncio.create_task(server.serve([listener]))
            while not (server.started or serving.done()):
                await asyncio.sleep(0.05)
            if not server.started:
                raise SystemExit(1)
        await serving

    asyncio.run(serve())
