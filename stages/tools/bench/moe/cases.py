"""The grouped GEMMs that `bench moe` times, and how tokens fall on their experts. This module does not import torch."""

import itertools
import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8gate.validation.errors import CannotJudge

MODELS = {
    "deepseek-v3": (7168, 2048),
    "qwen3-235b": (4096, 1536),
    "qwen3-30b": (2048, 768),
    "mixtral-8x7b": (4096, 14336),
    "gpt-oss-20b": (2880, 2880),
}
"""The hidden size and an expert's width."""
TOP_K = {"deepseek-v3": 8, "qwen3-235b": 8, "qwen3-30b": 8, "mixtral-8x7b": 2, "gpt-oss-20b": 4}
TOKENS = tuple(128 << doublings for doublings in range(8))
ROUTINGS = ("balanced", "skewed", "recorded")
LOADS_SCHEMA = 1
LARGEST_FILE = 1 << 26


@dataclass(frozen=True, kw_only=True)
class Shape:
    """One grouped GEMM, with weights `[experts, n, k]`."""

    model: str
    experts: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.model} {self.experts}x{self.n}x{self.k}"

    def flops(self, tokens_per_expert: int) -> int:
        """Forward and backward."""
        return 6 * self.experts * tokens_per_expert * self.n * self.k


@dataclass(frozen=True, kw_only=True)
class WholeLayer(Shape):
    """Routing, both GEMMs and SwiGLU, for a hidden size `n` and experts of width `k`."""

    top_k: int

    def flops(self, tokens_per_expert: int) -> int:
        return 3 * super().flops(tokens_per_expert)


def layer_of(model: str, experts: int) -> WholeLayer:
    """A token's choices must divide the routes, so with few experts it may make fewer than in the model."""
    hidden, width = MODELS[model]
    return WholeLayer(model=f"{model} layer", experts=experts, n=hidden, k=width, top_k=math.gcd(TOP_K[model], experts))


def shapes_of(model: str, experts: int) -> list[Shape]:
    """The gate and up projections as one GEMM, then the down projection."""
    hidden, width = MODELS[model]
    return [
        Shape(model=f"{model} up", experts=experts, n=2 * width, k=hidden),
        Shape(model=f"{model} down", experts=experts, n=hidden, k=width),
    ]


def loads_for(routing: str, experts: int, recorded: Sequence[Sequence[float]] = ()) -> list[float]:
    """Each expert's load, in any unit.

    Skewed loads follow Zipf's law. A recording is cut into runs of `experts`, as expert parallelism would deal them
    out, and gives the run whose busiest expert's share is the median.
    """
    if routing == "balanced":
        return [1.0] * experts
    if routing == "skewed":
        return random.Random(0).sample([1 / rank for rank in range(1, experts + 1)], experts)
    runs = [row[at : at + experts] for row in recorded for at in range(0, len(row) - experts + 1, experts)]
    if not (busy := sorted((run for run in runs if sum(run)), key=lambda run: max(run) / sum(run))):
        raise CannotJudge(f"the recorded routing has no {experts} experts with any load; lower --experts")
    return list(busy[len(busy) // 2])


def sizes_for(loads: Sequence[float], tokens_per_expert: int) -> list[int]:
    """Whole numbers of tokens in proportion to the loads, with exactly this mean."""
    running = list(itertools.accumulate(loads))
    ends = [round(each / running[-1] * tokens_per_expert * len(loads)) for each in running]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def read_loads(file: Path) -> list[list[float]]:
    """JSON: a list of each expert's tokens or share, a list of such lists, or either under `counts`."""
    try:
        with file.open("rb") as stream:
            if len(text := stream.read(LARGEST_FILE + 1)) > LARGEST_FILE:
                raise ValueError("it is larger than 64 MiB")
        rows = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise CannotJudge(f"cannot read {file} as JSON: {getattr(error, 'strerror', None) or error}") from error
    if isinstance(rows, dict):
        if rows.get("schema", LOADS_SCHEMA) != LOADS_SCHEMA:
            raise CannotJudge(f"{file} has schema {rows['schema']!r}, and this fp8gate reads {LOADS_SCHEMA}")
        rows = rows.get("counts")
    if not (isinstance(rows, list) and rows):
        raise CannotJudge(f"{file} must hold a list of each expert's tokens, a list of those, or either under `counts`")
    rows = rows if isinstance(rows[0], list) else [rows]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list):
            raise CannotJudge(f"entry {number} of {file} is {row!r}, but the first is a list")
        for value in row:
            if type(value) not in (int, float) or not 0 <= value < 2**63:
                raise CannotJudge(f"list {number} of {file} holds {value!r} where an expert's tokens are due")
    return [[float(value) for value in row] for row in rows]
