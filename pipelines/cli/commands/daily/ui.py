"""`fp8gate ui`: MLflow's own pages, on loopback, opened on the table of results."""

import argparse
import importlib.util
import os
import socket
import sys
from pathlib import Path

from fp8gate.validation.errors import CannotJudge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=5000, help="default: 5000")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1; the pages have no login")


def run(args: argparse.Namespace) -> None:
    from fp8gate.pipelines.runtime.home import home
    from fp8gate.pipelines.tracking import results_table
    from fp8gate.pipelines.tracking.tracker import store_exists, tracking_uri
    from fp8gate.validation.credentials import redact

    if tracking_uri().startswith("http"):
        print(f"The runs are on your MLflow server: {redact(tracking_uri()).rstrip('/')}/{results_table.page()}")
        return
    if not store_exists():
        raise CannotJudge(f"{home()} holds no runs yet; start with `fp8gate run`, or set FP8GATE_HOME")
    try:
        socket.create_server((args.host, args.port)).close()
    except (OSError, OverflowError) as error:
        raise CannotJudge(f"cannot listen on {args.host}:{args.port} ({error}); choose another --port") from error
    page = f"http://{args.host}:{args.port}/{results_table.page()}"
    mlflow = importlib.util.find_spec("mlflow")
    if not (mlflow and mlflow.origin and Path(mlflow.origin).with_name("server").joinpath("js").is_dir()):
        raise CannotJudge("this MLflow has no pages; install `mlflow` in place of `mlflow-skinny`")
    print(f"Starting MLflow at {page} (Ctrl-C stops it)", flush=True)
    # In the environment, a password in the address stays out of the process list.
    settings = {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
        "MLFLOW_ARTIFACTS_DESTINATION": str(home() / "artifacts"),
        "MLFLOW_LOGGING_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    server = ["-m", "mlflow", "server", "--host", args.host, "--port", str(args.port), "--workers", "1"]
    os.execve(sys.executable, [sys.executable, *server, "--uvicorn-opts", "--log-level error"], os.environ | settings)
