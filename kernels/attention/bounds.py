"""How far a correct FP8 attention may be from the exact one, forward and backward.

Implementations differ in where they cast and in the scales that the order of their sums leads to, so no two round
alike. The bounds therefore come from the formats alone. The exact passes are run again several times with a cast at
every place where one is legal, each under a random legal scale. What those runs lose, on these very inputs, is the
noise that rounding explains. It includes cancellation, underflow, and equal values that round the same way.
"""

import math
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.bounds import BF16_ROUNDING, FLUSHED
from fp8gate.kernels.formats import Format, format_named
from fp8gate.kernels.recipes import Recipe
from fp8gate.kernels.scales import EXPONENT_BITS

RESULTS = ("output", "dq", "dk", "dv")
DRAWS = 8
"""Runs with casts. They find a whole tensor's noise to a few percent, and one row's to about a quarter."""
ROW_LIMIT = 5.0
"""Times a row's RMS noise. A row is one token of one head."""
TAIL_DRAWS = (2.0, 3.0, ROW_LIMIT) * 10
"""Runs in which the casts of queries and keys lose so many times as much, made only if a row is out of bounds.

A softmax magnifies a rare error in a logit far more than a usual one, so a sharp row's RMS noise hides its tail.
The largest factor alone would overshoot a gradient's worst case, which lies where two keys share a row.
"""
TAIL_LIMIT = 1.25
"""Times a row's worst error in those runs, which two more roundings to E5M2 may add to."""
TOTAL_LIMIT = 2.5
"""Times the whole tensor's RMS noise."""
GAIN_LIMIT = 6.0
"""Times the standard deviation of the runs' gains. Their mean departure from 1 is allowed besides."""
BF16_SLACK = 2 * BF16_ROUNDING
"""Relative, added to every limit: the result and one value on the way to it may be rounded to BF16."""
TELLING = 0.9
"""Relative RMS. Under a looser limit than this a result of zeros could pass, so a pass shows nothing."""
FP8_ERROR = 3 * BF16_ROUNDING
"""Relative RMS. BF16 attention stays under half of this, and casting the values alone gives twice as much."""
LOGITS_AT_ONCE = 1 << 20
BF16_AS_FORMAT = Format("bf16", torch.bfloat16, mantissa_bits=7, bias=64, largest=2.0**40)
"""For its precision only."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    """Attention's inputs as `[batch, heads, length, width]`. Without `do`, only the output is due."""

    q: Tensor
    k: Tensor
    v: Tensor
    do: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    """Of the logits; by default 1 / sqrt(width)."""
    exact_inputs: bool = False
    """Whether every legal cast leaves the inputs as they are."""
    transformed: bool = False
    """Whether the queries and keys may be rotated before their cast, which spreads an outlier's rounding."""
    binades: tuple[float, float] = (-2, 0)
    """Where a scale may put its tensor's amax, in powers of two from the format's largest value."""


@dataclass(frozen=True, kw_only=True)
class Agreement:
    error: float
    """RMS error over RMS value."""
    noise: float
    """What the runs with casts give for that."""
    error_limit: float
    gain: float
    """The result's projection on the exact one."""
    gain_limit: float
    row_excess: float
    """The worst row's error as a multiple of its limit."""
    worst_row: tuple[int, ...]
    """Batch entry, head and token."""
    wrong_rows: int

    @property
    def excess(self) -> float:
        return max(self.row_excess, self.error / self.error_limit, abs(self.gain - 1) / self.gain_limit)

    @property
    def ok(self) -> bool:
        return self.excess <= 1

    @property
    def telling(self) -> bool:
        return min(self.error_limit, self.gain_limit) < TELLING

    def describe(self) -> str:
        place = "batch entry {}, head {}, token {}".format(*self.worst_row)
        if math.isinf(self.row_excess):
            return f"not finite, first at {place}"
        parts = []
        if abs(self.gain - 1) > self.gain_limit:
            parts.append(f"{self.gain:.4g} times the exact result (limit {self.gain_limit:.1%} off)")
        if self.error > self.error_limit:
            parts.append(f"RMS error {self.error:.3g} of its size (limit {self.error_limit:.2g})")
        if self.wrong_rows:
            parts.append(f"{self.wrong_rows} rows out of bounds, by up to {self.row_excess:.3g} times at {place}")
        return "; ".join(parts) or f"worst error {self.excess:.2f} of its bound"


@torch.no_grad()
def measure(results: Mapping[str, Tensor], problem: Problem, recipe: Recipe) -> dict[str, Agreement]:
    """Hold each of the `RESULTS` that is given to the exact attention. The inputs must be finite."""
    with torch.autocast(problem.q.device.type, enabled=False):
        exact = exact_results(problem)
        squares: dict[str, list[Tensor]] = {name: [] for name in results}
        shifts: dict[str, list[float]] = {name: [] for name in results}
        for draw in range(DRAWS):
            rounded = _passes(problem, torch.float32, _Casts(problem, recipe, draw))
            for name in results:
                squares[name].append((rounded[name] - exact[name]).square().sum(-1))
                shifts[name].append(_gain(rounded[name], exact[name]) - 1)
        noises = {name: torch.stack(each).mean(0).sqrt() for name, each in squares.items()}
        tails = {name: torch.zeros_like(each) for name, each in noises.items()}

        def agreements() -> dict[str, Agreement]:
            return {
                name: _agreement(got.to(exact[name]), exact[name], noises[name], tails[name], shifts[name])
                for name, got in results.items()
            }

        if problem.exact_inputs or not any(each.wrong_rows for each in agreements().values()):
            return agreements()
        for draw, factor in enumerate(TAIL_DRAWS, DRAWS):
            rounded = _passes(problem, torch.float32, _Casts(problem, recipe, draw, magnify=factor))
            tails = {name: each.maximum((rounded[name] - exact[name]).norm(dim=-1)) for name, each in tails.items()}
        return agreements()


def exact_results(problem: Problem) -> dict[str, Tensor]:
    """In float64."""
    return _passes(problem, torch.float64, None)


def _agreement(got: Tensor, exact: Tensor, noise: Tensor, tail: Tensor, shifts: list[float]) -> Agreement:
    sizes, errors = exact.norm(dim=-1), (got - exact).norm(dim=-1).nan_to_num(math.inf, math.inf)
    # A row that cancels to nothing still carries the roundings of sums as large as its neighbours'.
    limits = (
        (TAIL_LIMIT * tail).maximum(ROW_LIMIT * noise) + BF16_SLACK * (sizes + sizes.mean(-1, keepdim=True)) + FLUSHED
    )
    ratios, size = errors / limits, float(sizes.norm()) or FLUSHED
    return Agreement(
        error=float(errors.norm()) / size,
        noise=float(noise.norm()) / size,
        error_limit=TOTAL_LIMIT * float(noise.norm()) / size + BF16_SLACK,
        gain=_gain(got.nan_to_num(0.0, 0.0, 0.0), exact),
        gain_limit=abs(statistics.fmean(shifts)) + GAIN_LIMIT * statistics.stdev(shifts) + BF16_SLACK,
        row_excess=float(ratios.max()),
        worst_row=tuple(int(index) for index in torch.unravel_index(ratios.argmax(), ratios.shape)),
        wrong_rows=int((ratios > 1).sum()),
    )


def _gain(value: Tensor, exact: Tensor) -> float:
    energy = float(exact.square().sum())
    return float((value * exact).sum()) / energy if energy else 1.0


class _Casts:
    """One run's casts. Each place keeps its random factor from one group of rows to the next."""

    def __init__(self, problem: Problem, recipe: Recipe, draw: int, magnify: float = 1.0) -> None:
        self.problem, self.recipe, self.draw, self.magnify = problem, recipe, draw, magnify
        self.signs = torch.Generator().manual_seed(draw)

    def __call__(self, place: str, x: Tensor, role: str | None, largest: float | None = None) -> Tensor:
        """`role` names the format, and None is BF16. The scale suits `largest`, by default the tensor's amax."""
        target = format_named(self.recipe.format(role)) if role else BF16_AS_FORMAT
        largest = max(_amax(x) if largest is None else largest, self.recipe.amax_floor, 2.0**-80)
        # Probabilities have a known bound, so nothing pushes their scale further down than a power of two does.
        low, high = (-2, 0) if place == "p" or not role else self.problem.binades
        binade = random.Random(f"{place} {self.draw}").uniform(low - self.recipe.margin, high)
        scale = target.largest / largest * 2**binade
        scaled = (x * scale).clamp_(-target.largest, target.largest)
        # Adding a number so large that FP32 keeps only the format's last place rounds to nearest.
        leading = (scaled.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
        large = leading.clamp_(min=2.0**target.least_normal_exponent).mul_(1.5 * 2.0 ** (23 - target.mantissa_bits))
        return scaled.add_(large).sub_(large).div_(scale)

    def queries_and_keys(self, q: Tensor, k: Tensor, largest: float) -> tuple[Tensor, Tensor]:
        """Every other run casts them along other axes, if the function may."""
        axes = None
        if self.problem.transformed and self.draw % 2:
            axes = torch.linalg.qr(torch.randn(q.shape[-1], q.shape[-1], generator=self.signs, device="cpu")).Q.to(q)

        def cast(place: str, x: Tensor) -> Tensor:
            rounded = self(place, x, "input", largest) if axes is None else self(place, x @ axes, "input") @ axes.T
            return x.lerp(rounded, self.magnify)

        return cast("q", q), cast("k", k)

    def scatter(self, terms: Tensor) -> Tensor:
        """The typical size of these terms' sum, with a random sign. So few runs could miss a single sum's tail."""
        signs = torch.randint(2, (*terms.shape[:-1], 1), generator=self.signs, device="cpu").to(terms) * 2 - 1
        return signs * terms.double().square().sum(-1, keepdim=True).sqrt().float()


def _amax(*tensors: Tensor) -> float:
    return max(float(each.abs().max()) for each in tensors)


def _passes(problem: Problem, dtype: torch.dtype, casts: _Casts | None) -> dict[str, Tensor]:
    cast: Callable[..., Tensor] = casts or (lambda place, x, *_: x)
    q, k, v = (each.detach().to(dtype) for each in (problem.q, problem.k, problem.v))
    do = given = None if problem.do is None else problem.do.detach().to(dtype)
    if casts and not problem.exact_inputs:
        shared = _amax(q, k, v)
        (q, k), v = casts.queries_and_keys(q, k, shared), cast("v", v, "input", shared)
        do = None if do is None else cast("do", do, "gradient")
    heads, scale = (k.shape[1], -1), problem.scale or q.shape[-1] ** -0.5
    q, k, v, do = q.unflatten(1, heads), k.unsqueeze(2), v.unsqueeze(2), None if do is None else do.unflatten(1, heads)
    outputs, dqs, dk, dv = [], [], torch.zeros_like(k), torch.zeros_like(v)
    rows = max(1, LOGITS_AT_ONCE // (q.shape[:3].numel() * k.shape[3]))
    for first in range(0, q.shape[3], rows):
        some, seen = slice(first, first + rows), slice(first + rows if problem.causal else None)
        queries, keys, values = q[..., some, :], k[..., seen, :], v[..., seen, :]
        logits = cast("s", queries @ keys.mT * scale, None)
        if problem.causal:
            logits.masked_fill_(logits.new_ones(logits.shape[-2:], dtype=torch.bool).triu(first + 1), -math.inf)
        p = cast("p", logits.softmax(-1), "input", 1.0)
        outputs.append(output := cast("o", uncast := p @ values, "input", _amax(v)))
        if do is None or given is None:
            continue
        gradient = do[..., some, :]
        mean = (gradient * output).sum(-1, keepdim=True)
        if casts:
            # This sum may take the output, and its gradient, from before their casts or after.
            lost = given.unflatten(1, heads)[..., some, :] - gradient
            mean = mean + casts.scatter(torch.cat([gradient * (output - uncast), lost * output], -1))
        ds = cast("ds", p * (cast("dp", gradient @ values.mT, "gradient") - mean), "gradient")
        dqs.append(ds @ keys * scale)
        dk[..., seen, :] += (ds.mT @ queries).sum(2, keepdim=True) * scale
        dv[..., seen, :] += (p.mT @ gradient).sum(2, keepdim=True)
    results = {"output": torch.cat(outputs, 3).flatten(1, 2)}
    if do is not None:
        gradients = {"dq": torch.cat(dqs, 3).flatten(1, 2), "dk": dk.squeeze(2), "dv": dv.squeeze(2)}
        results |= {name: cast(name, each, "gradient", _amax(*gradients.values())) for name, each in gradients.items()}
    return results
