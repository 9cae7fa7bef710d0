"""Workers on a Ray cluster."""

import importlib.util
import logging
import os
import pickle
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Concatenate, Self

from fp8gate.conf.schema import Config
from fp8gate.pipelines.runtime.home import NO_TELEMETRY, home
from fp8gate.pipelines.workers import ray_transfer
from fp8gate.pipelines.workers.local import Advance, P, T, WorkerLost, Workers, deliver, without_relays
from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge, one_line

POLL_SECONDS = 0.5
CONNECT_SECONDS = 10
ON_THE_HEAD = {"node:__internal_head__": 0.001}
Submit = Callable[[dict[str, Any], dict[str, Any]], tuple[Any, Callable[[], bytes]]]
"""From Ray's options and the arguments of `work_on_node`, to Ray's reference and a function that gives the answer."""


def open_workers(config: Config, directory: Path, log: Path) -> Workers:
    return Cluster(config, directory, log) if config.cluster.address else Workers(directory, log)


class Mailbox:
    """An actor on the head node, through which running jobs report."""

    def __init__(self) -> None:
        self._messages: dict[str, list[Any]] = defaultdict(list)

    def post(self, job: str, messages: list[Any]) -> None:
        self._messages[job] += messages

    def take(self, job: str) -> list[Any]:
        return self._messages.pop(job, [])


class Cluster(Workers):
    """A path under fp8gate's home among a job's arguments is mirrored on the node, and its files come back."""

    def __init__(self, config: Config, directory: Path, log: Path) -> None:
        super().__init__(directory, log)
        self.config, self.settings = config, config.cluster
        if getattr(config.engine, "launcher", None):
            raise CannotJudge("engine.launcher and cluster.address would both place an arm's ranks; choose one")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Otherwise a call without a connection would start a Ray cluster on this machine.
        os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
        if not importlib.util.find_spec("prefect_ray"):
            raise CannotJudge("cluster.address needs Ray and prefect-ray; install fp8gate's `ray` extra")
        self._ray: Any = importlib.import_module("ray")

    def __enter__(self) -> Self:
        try:
            self._connect()
        except BaseException:
            self._ray.shutdown()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._ray.shutdown()

    def _connect(self) -> None:
        address, environment = str(self.settings.address), dict(self.settings.runtime_env)
        environment["env_vars"] = NO_TELEMETRY | environment.get("env_vars", {})
        if _refers_to(self.directory, asdict(self.config) | {"cluster": None}):
            environment.setdefault("working_dir", str(self.directory))
        try:
            if address != "auto":
                # Ray itself would keep trying for many minutes.
                host, _, port = address.rpartition("/")[2].rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
            self._ray.init(address, runtime_env=environment, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise CannotJudge(redact(f"cannot use the Ray cluster at {address}: {one_line(error)}")) from error
        nodes, ranks = self._nodes(), self.config.engine.ranks
        if not os.environ.get("PREFECT_API_URL") and {each["NodeManagerHostname"] for each in nodes} - {
            socket.gethostname()
        }:
            raise CannotJudge("the cluster has other machines; set PREFECT_API_URL to a server that they can reach")
        any_gpu = any(each["Resources"].get("GPU") for each in nodes)
        on_gpus = self.config.device == "cuda" or (self.config.device == "auto" and any_gpu)
        self._needs = {"CPU": ranks, "GPU": ranks * on_gpus, **self.settings.resources}
        self._mailbox = self._ray.remote(num_cpus=0, resources=ON_THE_HEAD)(Mailbox).remote()

    def grow_to(self, count: int) -> None:
        pass

    def spread(self, device: str, ranks: int, workers: int | None) -> int:
        return workers or max(1, self._places())

    def call(self, advance: Advance, job: Callable[Concatenate[Advance, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.call_through(self._submit, advance, job, args, kwargs)

    def call_through(
        self, submit: Submit, advance: Advance, job: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> T:
        """The job is cancelled on any error."""
        if self._closed:
            raise CannotJudge("the flow was stopped")
        name, errors, needs = uuid.uuid4().hex, self._ray.exceptions, dict(self._needs)
        options = {"num_cpus": needs.pop("CPU"), "num_gpus": needs.pop("GPU"), "resources": needs, "max_retries": 0}
        packed = ray_transfer.pack(job, without_relays(args), kwargs, home(), self.log, self.settings.scratch)
        try:
            reference, result = submit(options, {"packed": packed, "mailbox": self._mailbox, "name": name})
            try:
                for _ in self._waiting_for(reference):
                    for message in self._ray.get(self._mailbox.take.remote(name)):
                        deliver(message, advance, args)
                answer = result()
            except BaseException:
                self._ray.cancel(reference, force=True)
                raise
        except (
            errors.WorkerCrashedError,
            errors.NodeDiedError,
            errors.LocalRayletDiedError,
            errors.ObjectLostError,
        ) as error:
            raise WorkerLost(f"a Ray worker was lost ({type(error).__name__})") from error
        except errors.RayError as error:
            raise CannotJudge(redact(f"Ray could not run a job: {_cause(error)}")) from error
        value: T = ray_transfer.unpack(answer, home(), self.log)
        return value

    def close(self) -> None:
        self._closed = True

    def _submit(self, options: dict[str, Any], arguments: dict[str, Any]) -> tuple[Any, Callable[[], bytes]]:
        reference = self._ray.remote(**options)(work_on_node).remote(**arguments)
        return reference, lambda: self._ray.get(reference)

    def _waiting_for(self, reference: Any) -> Iterator[None]:
        """Yields now and then, and once more when the job has ended."""
        possible_at, done = time.monotonic(), False
        while not done:
            done = bool(self._ray.wait([reference], timeout=POLL_SECONDS)[0])
            if self._closed:
                raise CannotJudge("the flow was stopped")
            if done or self._places():
                possible_at = time.monotonic()
            elif time.monotonic() - possible_at > self.settings.wait:
                needs = ", ".join(f"{amount:g} {kind}" for kind, amount in self._needs.items() if amount)
                raise CannotJudge(
                    f"no node of the Ray cluster has {needs}, after cluster.wait={self.settings.wait:g} s"
                )
            yield

    def _nodes(self) -> list[dict[str, Any]]:
        return [each for each in self._ray.nodes() if each["Alive"]]

    def _places(self) -> int:
        """How many jobs the living nodes can hold at once."""
        needs = {kind: amount for kind, amount in self._needs.items() if amount}
        return sum(
            int(min(node["Resources"].get(kind, 0) / amount for kind, amount in needs.items()))
            for node in self._nodes()
        )


def work_on_node(packed: bytes, mailbox: Any, name: str) -> bytes:
    import ray

    unsent: list[Any] = []
    sent_at = time.monotonic()

    def send(*messages: Any) -> None:
        nonlocal sent_at
        unsent.extend(messages)
        if not messages or time.monotonic() - sent_at > POLL_SECONDS:
            ray.get(mailbox.post.remote(name, unsent))
            unsent.clear()
            sent_at = time.monotonic()

    answer = ray_transfer.run(pickle.loads(packed), send)
    send()
    return answer


def _refers_to(directory: Path, setting: Any) -> bool:
    """Whether the config names the user's code, or a file in this directory by a relative path."""
    if isinstance(setting, dict):
        own_code = "_target_" in setting or "switch" in setting
        return own_code or any(_refers_to(directory, each) for key, each in setting.items() if key != "kind")
    return (
        isinstance(setting, str)
        and bool(setting)
        and not os.path.isabs(setting)
        and os.path.exists(directory / setting)
    )


def _cause(error: Exception) -> str:
    """Ray's own text starts with a traceback from the node."""
    return one_line(cause) if (cause := getattr(error, "cause", None)) else str(error).strip().rpartition("\n")[2]
