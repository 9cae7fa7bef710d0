"""Prefect's tasks, each of which is one call in a worker, and the task runners that place them."""

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from prefect import State, get_client, states, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture, as_completed
from prefect.runtime import task_run
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from fp8gate.pipelines.preparation import Preparation
from fp8gate.pipelines.workers import ray_transfer
from fp8gate.pipelines.workers.local import WorkerLost
from fp8gate.pipelines.workers.ray_cluster import Cluster, work_on_node

RETRIES = 2
"""Of a call whose worker was ended from outside. A crash or a failed check is never retried: it may be the fault."""
UNCACHED: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
"""What is reused is kept in fp8gate's own formats, which can be copied and outlast Prefect's."""


@dataclass(frozen=True)
class WorkerCall:
    """A worker runs `function(advance, *arguments)`."""

    title: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Tasks(Protocol):
    """Runs calls as tasks of the flow that is running, whose task runner must be `runner`."""

    @property
    def runner(self) -> TaskRunner[Any]: ...

    def run(self, calls: Sequence[WorkerCall]) -> Iterator[tuple[WorkerCall, Callable[[], Any]]]:
        """Start them all. Gives each call as it ends, with a function that gives its result or raises its error."""


def open_tasks(preparation: Preparation, count: int) -> Tasks:
    """`count` is that of the workers."""
    workers = preparation.workers
    return RayTasks(preparation, workers, count) if isinstance(workers, Cluster) else LocalTasks(preparation, count)


@task(name="reuse", task_run_name="{title}", **UNCACHED)
def show_as_cached(title: str) -> State[None]:
    return states.Completed(name="Cached", message="An earlier flow did the same work.")


def _worker_was_lost(task: object, run: object, state: State[Any]) -> bool:
    return isinstance(state.data, WorkerLost)


@task(name="work", task_run_name="{title}", retries=RETRIES, retry_condition_fn=_worker_was_lost, **UNCACHED)
def _in_a_local_worker(title: str, attempt: Callable[[int], Any]) -> Any:
    return attempt(task_run.run_count - 1)


class LocalTasks:
    """A thread of the task runner waits for each worker process."""

    def __init__(self, preparation: Preparation, count: int) -> None:
        self._preparation = preparation
        self.runner: TaskRunner[Any] = ThreadPoolTaskRunner(max_workers=count)

    def run(self, calls: Sequence[WorkerCall]) -> Iterator[tuple[WorkerCall, Callable[[], Any]]]:
        started = {
            _in_a_local_worker.submit(each.title, functools.partial(self._attempt, each)): each for each in calls
        }
        return ((started[future], self._noted(future).result) for future in as_completed(list(started)))

    def _noted(self, future: PrefectFuture[Any]) -> PrefectFuture[Any]:
        self._preparation.last_task = future.task_run_id
        return future

    def _attempt(self, call: WorkerCall, earlier_attempts: int) -> Any:
        meter = self._preparation.meter
        try:
            return self._preparation.workers.call(meter.advance, call.function, *call.arguments)
        except WorkerLost as error:
            if earlier_attempts < RETRIES:
                meter.say(f"Note: {error}; trying again")
            raise


class FailedOnNode(Exception):
    """Makes the task fail in Prefect, and still brings back what the job printed."""

    answer: bytes


def _work_on_a_node(title: str, packed: bytes, mailbox: Any, name: str) -> bytes:
    answer = work_on_node(packed, mailbox, name)
    if cause := ray_transfer.error_in(answer):
        failure = FailedOnNode(cause)
        failure.answer = answer
        raise failure
    return answer


# The function keeps its own name, so that Ray sends it by reference.
_on_a_node = task(name="work on Ray", task_run_name="{title}", **UNCACHED)(_work_on_a_node)


class RayTasks:
    """Ray runs the tasks. A thread here passes on what each reports, and submits it again if its node is lost."""

    def __init__(self, preparation: Preparation, cluster: Cluster, count: int) -> None:
        from prefect_ray import RayTaskRunner

        self._meter, self._cluster, self._count = preparation.meter, cluster, count
        self.runner: TaskRunner[Any] = RayTaskRunner(cluster.settings.address)

    def run(self, calls: Sequence[WorkerCall]) -> Iterator[tuple[WorkerCall, Callable[[], Any]]]:
        threads = futures.ThreadPoolExecutor(self._count)
        started = {threads.submit(contextvars.copy_context().run, self._follow, each): each for each in calls}
        threads.shutdown(wait=False)
        return ((started[future], future.result) for future in futures.as_completed(started))

    def _follow(self, call: WorkerCall) -> Any:
        for _ in range(RETRIES):
            try:
                return self._attempt(call)
            except WorkerLost as error:
                self._meter.say(f"Note: {error}; trying again")
        return self._attempt(call)

    def _attempt(self, call: WorkerCall) -> Any:
        submit = functools.partial(self._submit, call.title)
        return self._cluster.call_through(submit, self._meter.advance, call.function, call.arguments, {})

    def _submit(
        self, title: str, options: dict[str, Any], arguments: dict[str, Any]
    ) -> tuple[Any, Callable[[], bytes]]:
        from prefect_ray.context import remote_options

        with remote_options(**options):
            future: Any = _on_a_node.submit(title, **arguments)

        def answer() -> bytes:
            try:
                return bytes(future.result())
            except FailedOnNode as failure:
                return failure.answer
            except Exception as error:
                # A node that is gone cannot report its own end.
                with suppress(Exception), get_client(sync_client=True) as client:
                    crashed: State[Any] = states.Crashed(message=type(error).__name__)
                    client.set_task_run_state(future.task_run_id, crashed, force=True)
                raise

        return future.wrapped_future, answer
