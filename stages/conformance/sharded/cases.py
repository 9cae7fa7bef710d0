"""The routings that are tried, and their data. Every rank draws all of it alike, so none of it is sent."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.conformance import definition
from fp8gate.stages.conformance.alone.layer_script import off_ties
from fp8gate.stages.conformance.sample_tensors import draw, in_bf16, round_up, stream

CALLS = 40
"""Of the repeated case. A fault in one call of twenty escapes two ranks' 80 calls once in 60 checks."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    ranks: int
    experts: int
    top_k: int
    inputs: int
    outputs: int

    def held_by(self, rank: int) -> range:
        count = self.experts // self.ranks
        return range(rank * count, (rank + 1) * count)


@dataclass(frozen=True)
class Case:
    name: str
    tokens: tuple[int, ...]
    """By rank."""
    routing: str = "even"
    need: str = "core"
    mode: str = "forward"
    """`forward`, `inference` (without gradients), `nan` or `backward`."""
    calls: int = 1


@dataclass(frozen=True, eq=False)
class Batch:
    """All ranks' tokens, rank after rank, on the CPU."""

    x: Tensor
    chosen: Tensor
    gates: Tensor
    dy: Tensor


def cases(layer: Layer, multiple: int, *, backward: bool) -> Iterator[Case]:
    def by_rank(*tokens: int) -> tuple[int, ...]:
        return tuple(round_up(tokens[rank % len(tokens)], multiple) for rank in range(layer.ranks))

    alike = by_rank(128)
    # Idle experts follow busy ones of the same shapes, whose buffers may be used again.
    routings = [
        Case("even routing", alike),
        Case("skewed routing", by_rank(256), "skewed"),
        Case("idle experts", alike, "every other"),
        Case("all tokens to the last rank", alike, "last"),
        Case("uneven batches", by_rank(200, 37, 129), "skewed", "extra"),
        Case("one token a rank", by_rank(1), need="extra"),
        Case("a rank without tokens", (0, *alike[1:]), need="extra"),
    ]
    yield from routings
    yield Case("without gradients", alike, mode="inference")
    yield Case("a NaN in a token", alike, need="extra", mode="nan")
    if backward:
        yield from (replace(each, name=f"{each.name}, backward", mode="backward") for each in routings)
    yield Case("repeated calls", alike, "skewed", mode="backward" if backward else "forward", calls=CALLS)


def batch_of(case: Case, layer: Layer, recipe: Recipe, seed: int) -> Batch:
    """The backward pass gets signed powers of two, which every cast keeps.

    So it does not matter in which order an expert gets its tokens, nor on which side of a cast a gate is applied.
    """
    random, tokens = stream(seed, case.name), sum(case.tokens)
    chosen = _choose(case.routing, tokens, layer, random)
    # Ranks differ in magnitude, so a scale from the wrong rank shows.
    ranks = torch.arange(layer.ranks).repeat_interleave(torch.tensor(case.tokens))[:, None] % 3
    dy = _powers_of_two((tokens, layer.outputs), random)
    if case.mode == "backward":
        x = _powers_of_two((tokens, layer.inputs), random) * torch.tensor([1, 4, 0.25])[ranks]
        return Batch(x, chosen, _powers_of_two((tokens, layer.top_k), random).abs(), dy)
    x = in_bf16(draw("varied", max(tokens, 1), layer.inputs, random)[:tokens] * torch.tensor([1, 5.3, 0.19])[ranks])
    for rows in ((chosen == expert).any(1) for expert in range(layer.experts) if recipe.scale_rule == "exact"):
        if rows.any():
            x[rows] = x[rows].masked_fill(definition.near_ties(x[rows], recipe, "input"), 0.0)
    if case.mode == "nan":
        x[-1, 3 % layer.inputs] = math.nan
    return Batch(x, chosen, in_bf16(torch.rand(chosen.shape, generator=random) * 0.8 + 0.2), dy)


def weight_of(case: Case, layer: Layer, recipe: Recipe, seed: int, expert: int) -> Tensor:
    random = stream(seed, f"{case.name}, expert {expert}")
    weight = in_bf16(draw("varied", layer.outputs, layer.inputs, random) * (0.05, 0.11, 0.07)[expert % 3])
    return off_ties(weight, recipe, "weight", None) if recipe.scale_rule == "exact" else weight


def _choose(routing: str, tokens: int, layer: Layer, random: torch.Generator) -> Tensor:
    """Distinct experts for each token, in no order."""
    numbers = torch.arange(layer.experts)
    liking = {
        "even": torch.zeros(layer.experts),
        "skewed": -2 * torch.randperm(layer.experts, generator=random).log1p(),
        "every other": -100.0 * (numbers % 2 == 0),
        "last": -100.0 * (numbers < layer.held_by(layer.ranks - 1).start),
    }[routing]
    noise = -torch.empty(tokens, layer.experts).exponential_(generator=random).log()
    return (liking + noise).topk(layer.top_k).indices


def _powers_of_two(shape: tuple[int, int], random: torch.Generator) -> Tensor:
    signs = 2.0 * torch.randint(2, shape, generator=random) - 1
    return signs * 0.5 ** torch.randint(4, shape, generator=random)
