"""Times rival kernels in one run. A GPU's clock follows its recent power draw, so only interleaved times compare."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]
Before = Callable[[str], object]
Timer = Callable[[Mapping[str, Call], list[str], int], list[float]]


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _nothing(name: str) -> None:
    return


def seconds_per_call(
    calls: Mapping[str, Call], device: torch.device, *, rounds: int, launches: int
) -> dict[str, float]:
    """Each contender's median over rounds. In a round each runs `launches` times, in an order that is drawn anew.

    On a GPU those launches are one CUDA graph: every kernel that a call starts is counted, and Python is not.
    """
    samples = _in_turns(_on_gpu if device.type == "cuda" else _on_cpu, calls, rounds, launches)
    return {name: statistics.median(each) for name, each in samples.items()}


def eager_samples(
    calls: Mapping[str, Call], device: torch.device, *, rounds: int, launches: int, before: Before = _nothing
) -> dict[str, list[float]]:
    """Each contender's seconds per call in each round, Python included. Warm the calls up first.

    `before` gets a contender's name ahead of each of its turns, untimed. Every process draws the same order.
    """
    timer = functools.partial(_eagerly if device.type == "cuda" else _on_cpu, before=before)
    return _in_turns(timer, calls, rounds, launches)


def _in_turns(timer: Timer, calls: Mapping[str, Call], rounds: int, launches: int) -> dict[str, list[float]]:
    shuffler = random.Random(0)
    order = [name for _ in range(rounds) for name in shuffler.sample(list(calls), len(calls))]
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name, each in zip(order, timer(calls, order, launches), strict=True):
        samples[name].append(each / launches)
    return samples


def _eagerly(calls: Mapping[str, Call], order: list[str], launches: int, before: Before) -> list[float]:
    """A turn starts on an empty queue, or a slow host could hide behind the work of the contender before it.

    Its first call is untimed, and gives the host the lead that it has in a training loop.
    """
    seconds = []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    for name in order:
        before(name)
        calls[name]()
        start.record()
        for _ in range(launches):
            calls[name]()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000)
    return seconds


def _on_cpu(calls: Mapping[str, Call], order: list[str], launches: int, before: Before = _nothing) -> list[float]:
    seconds = []
    for name in order:
        before(name)
        started = time.perf_counter()
        for _ in range(launches):
            calls[name]()
        seconds.append(time.perf_counter() - started)
    return seconds


def _on_gpu(calls: Mapping[str, Call], order: list[str], launches: int) -> list[float]:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graphs = {name: _captured(call, launches) for name, call in calls.items()}
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
        # Warms every graph, and lets the host get ahead of the GPU, so that no interval includes a wait for it.
        for graph in graphs.values():
            for _ in range(3):
                graph.replay()
        marks[0].record()
        for name, mark in zip(order, marks[1:], strict=True):
            graphs[name].replay()
            mark.record()
        torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(marks)]


def _captured(call: Call, launches: int) -> torch.cuda.CUDAGraph:
    call()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(launches):
            call()
    finally:
        graph.capture_end()
    return graph
