"""When the gradient that an optimiser is given counts as the sum of those that the backward passes made."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8gate.kernels.bounds import BF16_ROUNDING
from fp8gate.stages.training.probes.gemm_check import error_and_gain

GAIN = 0.01
"""How far a parameter's factor may be from the others', beyond the noise of its rounding. BF16 sums stay under it."""
FLOOR = 0.01
"""Of the terms' RMS: an error that any element may have."""
UNDERFLOW = 2.0**-14
"""Of the largest gradient of all: E4M3's least value under one scale for a whole bucket, with headroom for a sum."""
MOST_LOST = 0.5
"""Relative RMS error of a matrix's gradient that no rounding excuses. A vector's gradient may be all noise."""
OUTLIERS = 0.02
"""Share of the elements that may differ where the oracle stands in for a wgrad, since ties round either way."""
ROUND_FIGURE = 1e-4
"""Relative. A norm this near a figure of two digits has been clipped to it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Sum:
    """Samples of one parameter, flat and in FP64."""

    given: Tensor
    due: Tensor
    magnitude: Tensor
    """The sum of the terms' magnitudes, on which the rounding of a sum depends."""
    weights: Tensor
    terms: int
    from_oracle: bool
    is_matrix: bool = False
    norm: Callable[[], float]
    """Of all that the optimiser is given for this parameter."""


def wrong_sums(sums: Mapping[str, Sum], fp8: torch.dtype | None) -> dict[str, str]:
    """By parameter, what is wrong. `fp8` is the coarsest format that the gradients were seen to pass through.

    One factor is free, for means, loss scales and clipping. So are what clipping by value or by parts does, and a
    multiple of the weight, which is weight decay.
    """
    wrong = _under_one_factor(sums, fp8)
    for explain in (_clipped_by_value, _without_decay, _clipped_in_parts):
        if wrong and (explained := explain(sums)) and not _under_one_factor(explained, fp8):
            return {}
    return wrong


def _gains(sums: Mapping[str, Sum]) -> dict[str, float]:
    return {name: error_and_gain(each.given, each.due)[1] for name, each in sums.items() if each.due.any()}


def _common(gains: Mapping[str, float]) -> float:
    """Of an even count the larger middle one, since most faults lose something. No mean or scale is negative."""
    return statistics.median_high([gain for gain in gains.values() if gain > 0] or [1.0])


def _under_one_factor(sums: Mapping[str, Sum], fp8: torch.dtype | None) -> dict[str, str]:
    factor, wrong = _common(_gains(sums)), {}
    largest = max((float(each.magnitude.max()) for each in sums.values()), default=0.0)
    for name, each in sums.items():
        given, due = each.given / factor, each.due
        roundings = 2 * math.sqrt(each.terms + 1) * BF16_ROUNDING
        floor = FLOOR * float(each.magnitude.square().mean().sqrt()) + torch.finfo(torch.float32).tiny / abs(factor)
        if fp8:
            # Each term is rounded, and so is each partial sum.
            roundings += min(each.terms, 2 * math.sqrt(each.terms)) * torch.finfo(fp8).eps / 2
            floor += UNDERFLOW * largest
        bound = roundings * each.magnitude + floor
        beyond = int(((given - due).abs() > bound).sum())
        shift = abs(float((given - due) @ due)) - 2 * float((bound * due).norm())
        size = max(float(due.norm()), float(each.magnitude.norm()) / math.sqrt(each.terms))
        is_lost = bool(fp8 and each.is_matrix and size and (given - due).norm() > MOST_LOST * size)
        if (
            is_lost
            or beyond > OUTLIERS * len(due) * each.from_oracle
            or shift > (5 * GAIN if fp8 else GAIN) * float(due @ due)
        ):
            wrong[name] = _describe(given, due, beyond, each.terms)
    return wrong


def _describe(given: Tensor, due: Tensor, beyond: int, terms: int) -> str:
    if not given.any():
        return "never reaches the optimiser"
    if not due.any():
        return "is not zero for the optimiser, though the step gave it none"
    error, gain = error_and_gain(given, due)
    what = f"the sum of its {terms} parts" if terms > 1 else "what the backward pass made"
    return (
        f"is not, for the optimiser, {what}: {gain:.3g} times as large beside the other parameters', "
        f"RMS error {error:.0%}, {beyond} of {len(due)} sampled values out of bounds"
    )


def _is_round(value: float) -> bool:
    # torch adds 1e-6 to the norm that it divides by.
    return value > 0 and math.isclose(value, float(f"{value:.2g}"), rel_tol=ROUND_FIGURE, abs_tol=0)


def _clipped_by_value(sums: Mapping[str, Sum]) -> dict[str, Sum] | None:
    limit = max(float(each.given.abs().max()) for each in sums.values())
    if not limit or not (_is_round(limit) or limit == float(torch.tensor(float(f"{limit:.1g}")).bfloat16())):
        return None
    inside = {name: each.given.abs() < limit for name, each in sums.items()}
    parts = {
        name: replace(each, given=each.given * inside[name], due=each.due * inside[name]) for name, each in sums.items()
    }
    reach = limit / abs(_common(_gains(parts)))
    return {name: replace(each, due=each.due.clamp(-reach, reach)) for name, each in sums.items()}


def _without_decay(sums: Mapping[str, Sum]) -> dict[str, Sum]:
    explained = {}
    for name, each in sums.items():
        terms = torch.stack([each.due, each.weights], dim=1)
        sizes = terms.norm(dim=0).clamp(min=torch.finfo(torch.float64).tiny)
        share = torch.linalg.lstsq(terms / sizes, each.given[:, None], driver="gelsd").solution[1] / sizes[1]
        explained[name] = (
            replace(each, given=each.given - share.clamp(min=0) * each.weights) if len(terms) > 8 else each
        )
    return explained


def _clipped_in_parts(sums: Mapping[str, Sum]) -> dict[str, Sum] | None:
    """Parameters that were shrunk alike, and whose norm is then a round figure, get their factor back."""
    gains = {name: gain for name, gain in _gains(sums).items() if gain > 0}
    norms, explained, top = {name: sums[name].norm() for name in gains}, dict(sums), max(gains.values(), default=0.0)
    for name, gain in gains.items():
        alike = [other for other in gains if math.isclose(gains[other], gain, rel_tol=ROUND_FIGURE)]
        if _is_round(norms[name]) or _is_round(math.hypot(*(norms[other] for other in alike))):
            explained[name] = replace(sums[name], given=sums[name].given * top / gain)
    return explained
