"""Scratch repositories for the real command, and real servers on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from unittest import mock

import psutil
import pytest

from fp8gate.pipelines.cli import main
from fp8gate.pipelines.runtime.prefect_server import await_records, connected, prefect_server

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PATIENCE_SECONDS = 1200
SMALLEST = """
device: cpu
workers: 1
stages: [conformance, convergence]
data: {kind: text, path: corpus.txt}
train: {steps: 20, batch_size: 2, learning_rate: 3.0e-3, evaluations: 1, evaluation_batches: 2}
parity: {looks: [3], margin: 3.0, least_progress: 5}
"""
SMALLEST_POLICY = """
profile: smoke
stages: [convergence]
least_steps: 20
largest_margin: 3.0
least_progress: 5
least_held_out_tokens: 256
least_probes: 2
"""


def wait_for(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def bare_environment():
    own = {key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW", "PREFECT"))}
    return own | {"DO_NOT_TRACK": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


class Project:
    wait_for = staticmethod(wait_for)

    def __init__(self, folder):
        self.folder, self.repo, self.home = folder, folder / "repo", folder / "home"
        self.report, self.policy = folder / "report.json", folder / "policy.yaml"
        self.repo.mkdir()
        (folder / "tmp").mkdir()
        self.environment = bare_environment() | {"FP8GATE_HOME": str(self.home), "TMPDIR": str(folder / "tmp")}
        self.git("init", "-q", "--initial-branch=main")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.repo, text=True).strip()

    def commit(self, config=None, *, message="change", **files):
        for name, text in (files | ({} if config is None else {"fp8gate.yaml": config})).items():
            (self.repo / name).write_text(text)
        self.git("add", ".")
        self.git("commit", "-q", "--allow-empty", f"--message={message}")
        return self.git("rev-parse", "HEAD")

    def commit_smallest(self):
        """The example with FP8 layers of its own, in a flow that is nearly all start-up."""
        shutil.copy(EXAMPLES / "own_layers" / "my_layers.py", self.repo)
        (self.repo / "corpus.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(4000)))
        self.policy.write_text(SMALLEST_POLICY)
        return self.commit((EXAMPLES / "own_layers" / "fp8gate.yaml").read_text() + SMALLEST)

    def spawn(self, *arguments, **streams):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | streams
        # Started in the background, pytest ignores Ctrl-C and its children would inherit that.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            command = [sys.executable, "-m", "fp8gate", *map(str, arguments)]
            return subprocess.Popen(command, cwd=self.repo, env=self.environment, start_new_session=True, **pipes)
        finally:
            signal.signal(signal.SIGINT, before)

    def start(self, *arguments):
        return self.spawn("run", *arguments, "--json", self.report)

    def finish(self, process, report=None):
        out, err = process.communicate(timeout=3000)
        assert "Traceback" not in out + err
        return process.returncode, out + err, json.loads((report or self.report).read_text())

    def run(self, *arguments):
        return self.finish(self.start(*arguments))

    @contextlib.contextmanager
    def here(self):
        """This process uses the project's home and store."""
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.repo)
            patch.setenv("FP8GATE_HOME", self.environment["FP8GATE_HOME"])
            patch.setenv("MLFLOW_TRACKING_URI", self.environment.get("MLFLOW_TRACKING_URI", ""))
            yield

    def main(self, *arguments):
        with self.here():
            return main(list(map(str, arguments)))

    def gate(self, *arguments):
        return self.main("gate", "--repo", self.repo, *arguments)

    def processes(self):
        """All that this project's commands started, whichever session or parent they have now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == self.environment["TMPDIR"] and process.status() != "zombie":
                    found.append(process)
        return found

    def left_behind(self):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.processes(), 60)
        return self.processes()


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    made = []

    def make():
        made.append(Project(tmp_path_factory.mktemp("project")))
        return made[-1]

    yield make
    for process in (process for project in made for process in project.processes()):
        with contextlib.suppress(psutil.Error):
            process.kill()


class MlflowServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        store = ["--backend-store-uri", f"sqlite:///{self.folder}/store.db", "--artifacts-destination", "artifacts"]
        command = [sys.executable, "-m", "mlflow", "server", *store, "--port", str(self.port), "--workers", "1"]
        environment = bare_environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with (self.folder / "server.log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        wait_for(self._answers)

    def stop(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        with contextlib.suppress(OSError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/health").status == 200


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow"))
    server.start()
    yield server
    server.stop()


class Postgres:
    """Debian keeps the server's programs off the PATH, and they refuse to run as root."""

    PASSWORD = "pa55-w0rd"

    def __init__(self, programs, folder):
        self.programs, self.folder, self.port = programs, folder, free_port()
        self.user = "postgres" if os.geteuid() == 0 else None
        self.url = f"postgresql+psycopg2://fp8gate:{self.PASSWORD}@127.0.0.1:{self.port}/postgres"
        (folder / "password").write_text(self.PASSWORD)
        if self.user:
            shutil.chown(folder, self.user)
        self._call("initdb", "-D", "data", "-U", "fp8gate", "--pwfile=password", "-A", "password", "-E", "UTF8", "-N")

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder}"
        self._call("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-t", "600", "start")

    def stop(self):
        self._call("pg_ctl", "-D", "data", "-m", "immediate", "stop")

    def _call(self, program, *arguments):
        subprocess.run([self.programs / program, *arguments], cwd=self.folder, user=self.user, check=True)


@pytest.fixture
def postgres():
    pytest.importorskip("psycopg2")
    if not (found := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
        pytest.skip("needs Debian's postgresql package")
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(found[-1].parent, Path(folder))
        server.start()
        yield server
        with contextlib.suppress(subprocess.CalledProcessError):
            server.stop()


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    """Shared, since a new database takes long to make."""
    return tmp_path_factory.mktemp("prefect")


@pytest.fixture(scope="module")
def prefect_client(prefect_home):
    """Of a real server, to which flows in this process report."""
    log = prefect_home / "log"
    with mock.patch.dict(os.environ, PREFECT_API_URL=""), prefect_server(prefect_home, log) as url:
        from prefect import get_client

        with connected(url, log), get_client(sync_client=True) as client:
            yield client
            await_records(None)


@pytest.fixture(scope="module")
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking", "--disable-gpu"]
        )
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(300_000)
        page.route(lambda url: not url.startswith(("file:", "http://127.0.0.1:")), lambda route: route.abort())
        yield page
        browser.close()
