"""The inputs that an attention function is given.

Most hold only powers of two, which every format, block and scale rule casts exactly. That leaves the bounds with
the roundings inside the function alone. A function that multiplies, centres or rotates its inputs before it casts them
rounds those too, so it is given the same cases with their values spread out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8gate.kernels.attention.bounds import Problem
from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.conformance.sample_tensors import in_bf16, round_up, stream

WIDTH = 64
"""Its square root is a power of two, so scaling the queries beforehand is exact too."""
LONG = 2048
"""Keys. An even share of so many is 2^-11, which E4M3 turns to zero unless it is scaled."""
GRADIENT_SIZE = 2.0**-10
ORDINARY = "ordinary values"
STALE_BINADES = (-8.0, 0.0)
"""A delayed scale still suits the largest amax of all the earlier cases."""


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    problem: Problem
    need: str = "core"


def cases(recipe: Recipe, multiple: int, seed: int, *, transformed: bool = False) -> Iterator[Case]:
    for case in _cases(recipe, multiple, seed, transformed):
        problem = replace(case.problem, transformed=transformed)
        yield replace(case, problem=replace(problem, binades=STALE_BINADES) if recipe.history else problem)


def _cases(recipe: Recipe, multiple: int, seed: int, spread: bool) -> Iterator[Case]:
    random, mantissas = stream(seed, "attention"), stream(seed, "mantissas")

    def powers(*shape: int, signed: bool = True) -> Tensor:
        sizes = 2.0 ** -torch.randint(3, shape, generator=random)
        sizes = in_bf16(sizes * 2 ** (torch.rand(shape, generator=mantissas) - 0.5)) if spread else sizes
        return sizes * (torch.randint(2, shape, generator=random) * 2 - 1) if signed else sizes

    def plain(batch: int, heads: int, kv_heads: int, length: int, *, causal: bool = False, keys: int = 0) -> Problem:
        """Each tensor has another size, so that one's descale cannot stand in for another's."""
        length, keys = round_up(length, multiple), round_up(keys or length, multiple)
        q, do = (powers(batch, heads, length, WIDTH) * size for size in (4, GRADIENT_SIZE))
        k, v = (powers(batch, kv_heads, keys, WIDTH) * size for size in (0.5, 2))
        return Problem(q=q, k=k, v=v, do=do, causal=causal, exact_inputs=not spread)

    def with_mass(problem: Problem) -> Problem:
        """Values of one sign make the output as large as the probabilities' sum.

        Each column has another share of zeros, so that the outputs differ and do not all round the same way.
        """
        kept = torch.rand(problem.v.shape, generator=random) > torch.linspace(0, 0.6, WIDTH)
        return replace(problem, v=problem.v.abs() * kept)

    def normal(width: int, *, causal: bool) -> Problem:
        q, k, v, do = in_bf16(torch.randn(4, 2, 2, round_up(256, multiple), width, generator=random))
        return Problem(q=q, k=k, v=v, do=do * GRADIENT_SIZE, causal=causal)

    yield Case("short rows", plain(2, 2, 2, 128))
    yield Case("a causal mask", plain(2, 2, 2, 256, causal=True))
    yield Case("the keys on either side of the mask's edge", _needles(plain(1, 2, 2, 512, causal=True)))
    yield Case("one key for each query", _needles(plain(1, 1, 1, 512)))
    yield Case("grouped heads", plain(2, 4, 2, 128))
    yield Case("one head of keys for all, causal", plain(1, 3, 1, 128, causal=True))
    yield Case("long rows", with_mass(plain(1, 1, 1, LONG)))
    yield Case("a sink at the first key", _sink(with_mass(plain(1, 1, 1, LONG, causal=True)), 0))
    yield Case("a sink at the last key", _sink(with_mass(plain(1, 1, 1, LONG // 2)), -1))
    yield Case("logits near 128", _shifted(plain(1, 2, 2, 128), 32, 32))
    yield Case("logits near -128, beside hidden ones near 128", _stepped(plain(1, 2, 2, 128, causal=True)))
    yield Case("batch entries, heads and tokens of different sizes", _uneven(plain(2, 2, 2, 256)))
    if not recipe.history:
        some = plain(1, 2, 2, 128)
        yield Case("large values and tiny gradients", replace(some, v=some.v * 2**9, do=_do(some) * 2.0**-16))
        yield Case("large gradients", replace(some, do=_do(some) * 2.0**20))
    yield Case("a ragged length", _shifted(plain(1, 2, 2, 200), 8, -8), "extra")
    yield Case("a ragged length, causal", _needles(plain(1, 2, 2, 333, causal=True)), "extra")
    yield Case("tensors that are stored token by token", _by_token(plain(1, 2, 2, 128)), "extra")
    yield Case("more keys than queries", with_mass(plain(1, 1, 1, 128, keys=4 * LONG)), "optional")
    # These come last, since a delayed scale that has seen them no longer keeps powers of two as they are.
    yield Case(ORDINARY, normal(WIDTH, causal=False))
    yield Case(f"{ORDINARY}, causal", normal(WIDTH, causal=True))
    yield Case("heads of width 128", normal(2 * WIDTH, causal=False), "extra")


def with_nan(multiple: int) -> Problem:
    q, k, v = torch.ones(3, 1, 1, round_up(128, multiple), WIDTH)
    q[0, 0, 3, 5] = math.nan
    return Problem(q=q, k=k, v=v)


def _do(problem: Problem) -> Tensor:
    assert problem.do is not None
    return problem.do


def _needles(problem: Problem) -> Problem:
    """Each query seeks its own key and the next, so a key that is wrongly hidden or shown changes a whole row."""
    keys = problem.k.sign()
    return replace(problem, q=keys + keys.roll(-1, 2), k=keys)


def _sink(problem: Problem, key: int) -> Problem:
    """One key with a logit of 8 and a small value. Each other key gets under 2^-10 of its weight."""
    q, k, v = problem.q / 2, problem.k.clone(), problem.v.clone()
    q[..., 0], k[..., 0], k[:, :, key] = 8, 0, 0
    k[:, :, key, 0], v[:, :, key] = 8, v[:, :, key] / 16
    return replace(problem, q=q, k=k, v=v)


def _uneven(problem: Problem) -> Problem:
    """So that no descale of a batch entry, a head or a tile can stand in for another's."""

    def shrunk(x: Tensor, *, reverse: bool = False) -> Tensor:
        entries, heads, tokens = torch.meshgrid(*map(torch.arange, x.shape[:3]), indexing="ij")
        sizes = 2.0 ** -(entries + heads + 4 * tokens // x.shape[2])
        return x * (sizes.flip(2) if reverse else sizes)[..., None]

    q, k = 2 * shrunk(problem.q), 2 * shrunk(problem.k)
    return replace(problem, q=q, k=k, v=shrunk(problem.v, reverse=True), do=shrunk(_do(problem), reverse=True))


def _by_token(problem: Problem) -> Problem:
    """As views of a projection's output are."""
    tensors = (problem.q, problem.k, problem.v, _do(problem))
    q, k, v, do = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in tensors)
    return replace(problem, q=q, k=k, v=v, do=do)


def _stepped(problem: Problem) -> Problem:
    """Early queries lose all of their keys to a maximum that starts at zero or counts hidden keys, or a weak mask."""
    problem = _shifted(problem, 32, -32)
    problem.k[:, :, problem.k.shape[2] * 3 // 4 + 1 :, 0] = 32
    return problem


def _shifted(problem: Problem, query: float, key: float) -> Problem:
    """Every logit moves by the same amount. Upwards an exponential overflows; downwards padding outweighs the keys."""
    q, k = problem.q.clone(), problem.k.clone()
    q[..., 0], k[..., 0] = query, key
    return replace(problem, q=q, k=k)
