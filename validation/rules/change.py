"""Did this commit make it worse? A recipe's gap and its layers' errors, against those of an earlier commit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fp8gate.validation.arms import Arm
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import EVALUATIONS
from fp8gate.validation.rules import parity
from fp8gate.validation.stage_names import CONVERGENCE
from fp8gate.validation.wording import some

CHANGE = "change"
LEAST_ERROR_RISE = 1.25
"""Of a GEMM's error in its best seed now, over that in its worst seed then. Seeds alone gave at most 1.21."""
LEAST_SEEDS = 3
"""With fewer, the range over the seeds says too little of the noise."""
LEAST_GAP_RISE = 0.1
"""Of the margin. A rise in the gap that is smaller than this is not worth a look, however certain."""
LAYERS_NAMED = 3

Ranges = Mapping[str, Sequence[float]]
"""By `LAYER/GEMM`, the least and the largest error over the seeds."""


def error_ranges(arms: Iterable[Arm]) -> dict[str, dict[str, list[float]]]:
    """By recipe, its `Ranges`. A seed's error is the mean over its probed steps, in a whole run of the parity check."""
    seen: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for arm in (each for each in arms if not each.request.variant):
        for name, curve in arm.curves.items():
            if name.startswith("layers/") and name.endswith("/error") and np.isfinite(curve.values).all():
                gemm = name.removeprefix("layers/").removesuffix("/error")
                seen[arm.request.precision][gemm].append(float(f"{curve.values.mean():.4g}"))
    return {
        recipe: {gemm: [min(errors), max(errors)] for gemm, errors in own.items() if len(errors) >= LEAST_SEEDS}
        for recipe, own in seen.items()
    }


@dataclass(frozen=True)
class Quality:
    """What one flow measured of one recipe."""

    gaps: Mapping[str, Mapping[int, float]]
    """By evaluation and seed."""
    errors: Ranges
    diverged: bool = False

    @classmethod
    def of(cls, recipe: str, findings: Iterable[Finding], ranges: Mapping[str, Ranges]) -> Self | None:
        own = [each for each in findings if each.subject == recipe and each.check in EVALUATIONS]
        gaps = {
            each.check: dict(zip(each.details["seeds"], each.details["gaps"], strict=True))
            for each in own
            if _are_numbers(each.details.get("gaps", ()))
        }
        diverged = any(each.status is Status.FAIL and "gaps" not in each.details for each in own)
        return cls(gaps, ranges.get(recipe, {}), diverged) if gaps or ranges.get(recipe) or diverged else None


def judge_change(
    recipe: str, now: Quality, then: Quality, margin: float, *, commit: str, run: str, other: Sequence[str] = ()
) -> Finding:
    """A rise is a warning. Whether the recipe is still good enough is for the margin to say.

    `other` names the settings in which the earlier flow differs.
    """
    rises = [_gap_rise(now.gaps[check], then.gaps[check]) for check in now.gaps if check in then.gaps]
    gap = max(rises, key=lambda each: each.lower, default=None)
    gap_rose = gap is not None and gap.lower > 0 and gap.mean > LEAST_GAP_RISE * margin
    shared = [gemm for gemm in now.errors if gemm in then.errors and then.errors[gemm][1] > 0]
    ratios = {gemm: now.errors[gemm][0] / then.errors[gemm][1] for gemm in shared}
    risen = sorted((gemm for gemm in shared if ratios[gemm] > LEAST_ERROR_RISE), key=lambda gemm: -ratios[gemm])
    details: dict[str, object] = {"commit": commit, "run": run, "other_settings": list(other)}
    parts = ["it diverged, and did not then"] * now.diverged
    if gap:
        parts.append(f"the gap {'rose' if gap_rose else 'moved'} by {gap}")
        details |= {"lower": gap.lower, "upper": gap.upper}
    if risen:
        layers = list(dict.fromkeys(gemm.rpartition("/")[0] for gemm in risen))
        part, before, after = risen[0].rpartition("/")[2], then.errors[risen[0]][1], now.errors[risen[0]][0]
        others = f", and also rose in {some(layers[1:], LAYERS_NAMED)}" if layers[1:] else ""
        parts.insert(
            0, f"the error of {layers[0]} {part} rose from at most {before:.2g} to at least {after:.2g}{others}"
        )
        details |= {"layer": layers[0], "part": part, "layers": layers}
    else:
        parts.append("no layer's error rose" if shared else "no layer's error could be compared")
    added = sorted(set(now.errors) - set(then.errors), key=lambda gemm: -now.errors[gemm][0]) if then.errors else []
    if gap_rose and added:
        layer, _, part = added[0].rpartition("/")
        parts.append(f"{layer} {part} has the largest error, {now.errors[added[0]][0]:.2g}, of the GEMMs new in FP8")
        details = {"layer": layer, "part": part} | details
    if other:
        parts.append(f"that flow had other settings: {', '.join(other)}")
    worse = gap_rose or risen or now.diverged
    status, word = (Status.WARN, "worse than") if worse else (Status.PASS, "not seen to be worse than")
    message = f"{word} at commit {commit[:10]}: {'; '.join(parts)}"
    return Finding(CONVERGENCE, CHANGE, recipe, status, message, gap.mean if gap else None, None, False, details)


def _gap_rise(now: Mapping[int, float], then: Mapping[int, float]) -> parity.Estimate:
    """Paired by seed where the flows share enough of them."""
    if len(seeds := [seed for seed in now if seed in then]) >= min(LEAST_SEEDS, len(now), len(then)):
        return parity.paired([now[seed] - then[seed] for seed in seeds])
    return parity.unpaired(list(now.values()), list(then.values()))


def _are_numbers(gaps: Sequence[float | None]) -> bool:
    """At least two, all finite. A stored report holds None for one that is not."""
    return len(gaps) > 1 and all(each is not None and math.isfinite(each) for each in gaps)
