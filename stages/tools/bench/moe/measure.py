"""Sweeps GEMMs and whole layers over tokens per expert: each contender's error, its time, and where that goes."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.backends import Unsupported
from fp8gate.stages.throughput import time_split
from fp8gate.stages.throughput.timing import eager_samples
from fp8gate.stages.tools.bench.moe import contenders, whole_layer
from fp8gate.stages.tools.bench.moe.cases import Shape, WholeLayer, sizes_for
from fp8gate.stages.tools.bench.moe.contenders import BASELINES, LOOP, Contender, Pass
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.errors import CannotJudge

ERROR_LIMIT = 0.15
"""Of any expert's y, dx or weight gradient against BF16's. Healthy casts give 0.04 in E4M3 and 0.06 with E5M2,
and through a whole layer 0.07 and 0.09."""
ROW_ERROR_LIMIT = 0.5
"""Of any row of a single GEMM, as a share of its size or a typical row's. Healthy casts give about 0.2 at most, and a
skipped row 1. Through a whole layer, an expert with few tokens has healthy rows beyond this."""
WARM_UPS = 2
"""The first compiles and allocates, and primes delayed scales."""
FLOPS_PER_SAMPLE = 3e12
MOST_LAUNCHES = 3
"""A sample holds several passes if they are shorter than about 3 ms."""


@dataclass(frozen=True, kw_only=True)
class Case:
    shape: Shape
    routing: str
    tokens: int
    """The mean over experts."""


@dataclass(frozen=True, kw_only=True)
class Point:
    case: Case
    contender: Contender
    seconds: float
    """Forward and backward, eager, quantisation included."""
    speedup: float
    """Over the fastest BF16 contender whose results were right, in the same rounds."""
    error: float
    row_error: float = 0.0
    split: time_split.Split | None = None

    @property
    def right(self) -> bool:
        return _are_right(self.error, self.row_error)


@dataclass(kw_only=True)
class Sweep:
    shapes: Sequence[Shape]
    loads: Mapping[str, Sequence[float]]
    """By routing."""
    tokens: Sequence[int]
    candidates: Sequence[Contender]
    device: torch.device
    progress: Callable[[str], object] = lambda text: None
    refused: dict[tuple[Shape, Contender], str] = field(default_factory=dict)
    """Filled as it runs."""

    def require(self, named: Mapping[str, Sequence[str]]) -> None:
        """Raises CannotJudge unless FP8 runs on each shape, and each named `backend` and `recipe` on some shape."""
        runs: set[Contender] = set()

        def zeros(*sides: int) -> Tensor:
            return torch.zeros(sides, device=self.device, dtype=torch.bfloat16)

        for shape in self.shapes:
            weight = _kind_of(shape).weights_for(replace(shape, experts=1), zeros)
            with self._layers(shape, weight) as layers:
                if not (own := layers.keys() & self.candidates):
                    raise CannotJudge(f"no FP8 contender can run {shape}: {self.refused[shape, self.candidates[0]]}")
                runs |= own
        for key, names in named.items():
            for name in set(names) - {getattr(each, key) for each in runs}:
                first = next(each for each in self.candidates if getattr(each, key) == name)
                raise CannotJudge(self.refused[self.shapes[0], first])

    def measure(self, rounds: int) -> list[Point]:
        timed = [point for case, passes in self._cases("timing") for point in self._time(case, passes, rounds)]
        # The profiler slows the host for good, so it waits until all timings are taken.
        points = []
        for case, passes in self._cases("profiling"):
            for point in (each for each in timed if each.case == case):
                if point.contender.recipe != BASELINE or point.speedup == 1:
                    run = passes[point.contender].run
                    run()
                    split = time_split.split_of(time_split.kernel_seconds(run, self.device, 1), point.seconds)
                    point = replace(point, split=split)
                points.append(point)
        return points

    @contextlib.contextmanager
    def _layers(self, shape: Shape, weight: Any) -> Iterator[dict[Contender, Callable[[Any], Pass]]]:
        with contextlib.ExitStack() as stack:
            layers = {}
            for contender in (*BASELINES, *self.candidates):
                try:
                    layers[contender] = stack.enter_context(_kind_of(shape).opened(contender, weight))
                except Unsupported as error:
                    self.refused[shape, contender] = str(error)
            yield layers

    def _cases(self, doing: str) -> Iterator[tuple[Case, dict[Contender, Pass]]]:
        generator = torch.Generator(self.device).manual_seed(0)

        def draw(*sides: int) -> Tensor:
            return torch.randn(sides, device=self.device, dtype=torch.bfloat16, generator=generator)

        for shape in self.shapes:
            weight = _kind_of(shape).weights_for(shape, draw)
            with self._layers(shape, weight) as layers:
                for routing, loads in self.loads.items():
                    for tokens in self.tokens:
                        self.progress(f"{doing} {shape}, {routing}, {tokens} tokens per expert")
                        batch = _kind_of(shape).batch_for(shape, sizes_for(loads, tokens), draw)
                        passes = {contender: layer(batch) for contender, layer in layers.items()}
                        yield Case(shape=shape, routing=routing, tokens=tokens), passes
                        passes.clear()

    def _time(self, case: Case, passes: Mapping[Contender, Pass], rounds: int) -> Iterator[Point]:
        errors = _errors(passes, by_row=not isinstance(case.shape, WholeLayer))
        launches = int(FLOPS_PER_SAMPLE / case.shape.flops(case.tokens)) if self.device.type == "cuda" else 1
        calls = {str(contender): each.run for contender, each in passes.items()}
        # A training step wakes autograd's thread once, not once for each layer.
        with torch.autograd.set_multithreading_enabled(False):
            samples = eager_samples(calls, self.device, rounds=rounds, launches=min(max(launches, 1), MOST_LAUNCHES))
        seconds = {contender: statistics.median(samples[str(contender)]) for contender in passes}
        fastest = min(seconds[each] for each in passes if each.recipe == BASELINE and _are_right(*errors[each]))
        for contender, own in seconds.items():
            error, by_row = errors[contender]
            yield Point(
                case=case, contender=contender, seconds=own, speedup=fastest / own, error=error, row_error=by_row
            )


def _kind_of(shape: Shape) -> Any:
    """The module with its `weights_for`, `batch_for` and `opened`."""
    return whole_layer if isinstance(shape, WholeLayer) else contenders


def _are_right(error: float, row_error: float) -> bool:
    return error <= ERROR_LIMIT and row_error <= ROW_ERROR_LIMIT


def _errors(passes: Mapping[Contender, Pass], *, by_row: bool) -> dict[Contender, list[float]]:
    """The worst tensor's against the plain loop, and the worst row's if `by_row`. NaN if any is."""

    def by_expert(each: Pass) -> list[Tensor]:
        for _ in range(WARM_UPS - 1):
            each.run()
        return each.parts(each.run())

    def row_norms(x: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)
        return norms

    def both(got: Tensor, wanted: Tensor) -> Tensor:
        errors, sizes = row_norms(got - wanted), row_norms(wanted)
        worst_row = (errors / sizes.clamp(min=sizes.square().mean().sqrt())).max()
        return torch.stack([errors.norm() / sizes.norm(), worst_row * by_row])

    expected = by_expert(passes[LOOP])
    return {
        contender: torch.stack([*map(both, by_expert(each), expected)]).amax(0).tolist()
        for contender, each in passes.items()
    }
