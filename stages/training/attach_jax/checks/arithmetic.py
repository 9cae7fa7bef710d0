"""One sampled cast or GEMM against the oracle."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.bounds import BF16_ROUNDING, Agreement, measure
from fp8gate.kernels.formats import format_named
from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.training.attach_jax.checks.recipes import JaxRecipe, mistaken_format
from fp8gate.stages.training.attach_jax.program.casts import Cast
from fp8gate.stages.training.attach_jax.program.dataflow import FORMATS
from fp8gate.stages.training.attach_jax.replay.samples import Sample
from fp8gate.stages.training.probes.gemm_check import Operand, error_and_gain, ranges_of
from fp8gate.stages.training.probes.taps.cast_check import miscast

AMAX_FLOOR = 1e-4
"""The highest that a library uses. Under it, a scale need not fill the format."""
MX_CLIPPING = 8 / 7
"""What the OCP rule for a power-of-two scale lets a block exceed the format by."""
MX_BLOCK = 32
TELLING = 2.0**-10
"""A sample whose largest value is under this share of the amax says nothing about how much signal the cast keeps."""


@dataclass(frozen=True)
class CastReading:
    problem: str | None
    error: float
    gain: float
    """Both are of the dequantised sample against its source."""
    ranges: dict[str, float]


def read_cast(cast: Cast, sample: Sample, declared: JaxRecipe) -> CastReading | None:
    """None if the tensor is not finite before the cast."""
    amax = float(np.max(sample["amax"]))
    if not math.isfinite(amax):
        return None
    source = _floats(sample["source"]).reshape(1, -1)
    descale = _floats(np.broadcast_to(sample["descale"], sample["source"].shape)).reshape(1, -1)
    some = Operand(slice(None), source, _quantised(sample["codes"].reshape(1, -1), descale))
    assert some.cast
    problem = _scale_problem(cast, sample, declared) or miscast(some, may_clip=True, derived=True)
    if cast.state and not cast.saturates:
        problem = "is not clamped to its format, so a value above the history's amax becomes NaN or infinite"
    elif sample["spoilt"]:
        problem = problem or "has finite values that the cast turns into NaN or infinity"
    telling = source.abs().max() >= TELLING * amax
    error, gain = error_and_gain(some.cast.dequantise(), source) if telling else (0.0, 1.0)
    return CastReading(problem, error, gain, ranges_of(cast.role, source, some) | {f"{cast.role}/amax": amax})


def _scale_problem(cast: Cast, sample: Sample, declared: JaxRecipe) -> str | None:
    descale = np.asarray(sample["used" if cast.state else "descale"])
    if not (np.isfinite(descale) & (descale > 0)).all():
        return f"is cast with a descale of {descale[~(np.isfinite(descale) & (descale > 0))].flat[0]:g}"
    if cast.state:
        return None
    largest, play = format_named(cast.format).largest, 1 + (declared.scale_roundings + 1) * BF16_ROUNDING
    is_pow2 = bool((np.frexp(descale)[0] == 0.5).all())
    top, widest = float(sample["top"]), float(sample["widest"])
    cause = "" if is_pow2 or len(cast.roots.amaxes) > 1 else mistaken_format(widest, cast.format, play)
    if not top <= largest * play * (MX_CLIPPING if is_pow2 and cast.block == MX_BLOCK else 1):
        return f"is scaled to {top:.4g}, so the cast clips it at {largest:g}{cause}"
    # A scale that is rounded down to a power of two fills over half of the format.
    if sample["amax"] > AMAX_FLOOR and (cause or widest * play < largest / 2):
        return f"is scaled to {widest:.4g} at most, where its amax calls for {largest:g}{cause}"
    return None


def agreement_of(sample: Sample, declared: JaxRecipe, accumulation: Accumulation, devices: int) -> Agreement | None:
    """The worst over the sampled batches, for the candidate result that fits best. None if an operand is not finite."""
    outcomes = []
    for results in sample["results"]:
        found = []
        for batch, result in enumerate(results):
            a, b = (_operand(sample, name, batch) for name in "ab")
            if (agreement := _measure(_floats(result), a, b, declared, accumulation, devices)) is None:
                return None
            found.append(agreement)
        outcomes.append(max(found, key=lambda each: (not each.ok, each.excess)))
        if outcomes[-1].ok:
            return outcomes[-1]
    return min(outcomes, key=lambda each: each.error)


def _measure(
    result: Tensor, a: Quantised, b: Quantised, declared: JaxRecipe, accumulation: Accumulation, devices: int
) -> Agreement | None:
    left, right = a.dequantise(torch.float64), b.dequantise(torch.float64)
    if not (left.sum() + right.sum()).isfinite():
        return None
    exact = left @ right.T
    noise = declared.operand_roundings * (left.square() @ right.square().T).sqrt()
    if devices > 1:
        # Each device may round its own part of K, and the sum over devices is rounded at each step.
        parts = zip(left.tensor_split(devices, 1), right.tensor_split(devices, 1), strict=True)
        noise += math.sqrt(devices) * sum((one @ other.T).abs() for one, other in parts)
    # The product and each dequantised operand are rounded too, but not all one way.
    noise = BF16_ROUNDING * (noise + 2 * exact.abs())
    steady = declared.descale_roundings * BF16_ROUNDING * exact.abs()
    agreement = measure(result, a, b, accumulation, steady + noise)
    # `measure` takes all slack to lean one way, which would let the gain be off by several percent.
    weighted, energy = exact.abs() * noise, float(exact.square().sum())
    cancelling = float(weighted.sum() - weighted.norm() / 2) / energy if energy else 0.0
    return replace(agreement, gain_limit=max(agreement.gain_limit - cancelling, BF16_ROUNDING))


def _operand(sample: Sample, name: str, batch: int) -> Quantised:
    descales = sample[f"{name}_descale"]
    return _quantised(sample[name][batch], _floats(descales[batch % len(descales)]))


def _quantised(codes: Any, descale: Tensor) -> Quantised:
    data = torch.from_numpy(codes.view(np.uint8).copy())
    return Quantised(data.view(format_named(FORMATS[str(codes.dtype)]).dtype), descale)


def _floats(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, np.float32))
