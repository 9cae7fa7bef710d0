"""Running a flow from a command: Prefect's server is started, or joined, while the flow is prepared."""

import atexit
import gc
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import httpx

from fp8gate.pipelines.preparation import load_other_workers, prepare
from fp8gate.pipelines.runtime.garbage import rarely_collected
from fp8gate.pipelines.runtime.home import make_home, naming_a_full_disk
from fp8gate.pipelines.runtime.housekeeping import flow_log
from fp8gate.pipelines.runtime.prefect_server import await_records, connected, prefect_server, starts_slowly
from fp8gate.pipelines.target import Arguments, open_target
from fp8gate.pipelines.tracking.tracker import open_client
from fp8gate.validation.credentials import redacted
from fp8gate.validation.errors import CannotJudge, one_line
from fp8gate.validation.findings import Report


def launch(arguments: Arguments, call_flow: Callable[[dict[str, Any]], object], *, tracked: bool = False) -> Report:
    """`call_flow` imports the flow, since Prefect reads its settings on import, and calls it with these parameters.

    A `tracked` flow writes to MLflow.
    """
    # Python otherwise spends a second or two at exit on collecting Prefect's and MLflow's objects.
    atexit.register(gc.freeze)
    with rarely_collected(), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        target, home = stack.enter_context(open_target(arguments)), make_home()
        stack.enter_context(naming_a_full_disk(home))
        log = stack.enter_context(flow_log())
        has_to_wait = starts_slowly(home)
        url = stack.enter_context(prefect_server(home, log))
        preparation = stack.enter_context(prepare(target, log))
        # A new store's migration runs while Prefect's server is still starting.
        with suppress(CannotJudge):
            if tracked and not os.environ.get("MLFLOW_TRACKING_URI"):
                open_client()
        if has_to_wait:
            load_other_workers(preparation)
        stack.enter_context(connected(url, log))
        try:
            # Prefect stores the parameters. The flow's work is prepared from those with their credentials.
            call_flow(redacted(_parameters(arguments)))
        except Exception as error:
            if preparation.report is None and isinstance(error, httpx.HTTPError):
                cause = one_line(error)
                raise CannotJudge(f"Prefect's server failed ({cause}); run again: finished work is kept") from error
            if preparation.report is None:
                raise
        finally:
            with suppress(Exception):
                await_records(preparation.last_task if preparation.report else None)
        assert preparation.report
        return preparation.report


def _parameters(arguments: Arguments) -> dict[str, Any]:
    config = None if arguments.config is None else str(arguments.config)
    return {"overrides": list(arguments.overrides), "config": config, "repo": str(arguments.repo)}
