"""Where fp8gate keeps its state."""

import os
import re
import time
from pathlib import Path

from fp8gate.validation.errors import CannotJudge

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def home() -> Path:
    return Path(os.environ.get("FP8GATE_HOME") or ".fp8gate").expanduser().resolve()


def make_home() -> Path:
    """Create the home if need be, hidden from git so that it never makes a working tree dirty."""
    folder = home()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise CannotJudge(f"cannot keep state in {folder}: {error.strerror}; set FP8GATE_HOME") from error
    return folder


def new_log() -> Path:
    """Where one command's child processes write."""
    folder = make_home() / "logs"
    folder.mkdir(exist_ok=True)
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"


def switch_off_telemetry() -> None:
    """Call this before importing Prefect or MLflow, which report usage by default."""
    for key, value in NO_TELEMETRY.items():
        os.environ.setdefault(key, value)


def redact(text: str) -> str:
    """Text with the credentials taken out of any address in it."""
    text = re.sub(r"(://)[^\s/]*@", r"\1***@", text)
    return re.sub(r"(?i)([?&;]\w*(?:password|pwd|token|secret|key)=)[^\s&;]+", r"\1***", text)
