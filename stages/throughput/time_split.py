"""Where a step's time goes, from torch's profiler, and what keeps FP8 from paying."""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from fp8gate.validation.rules.speed import UNKNOWN

PEAK_RATIO = 2
"""FP8 tensor cores have twice BF16's peak rate, on NVIDIA's cards and on AMD's."""
CREDIBLE_RATIO = 2.5
"""Well beyond that, a profile lost kernels, or another process on the GPU stretched some."""
KINDS = {
    # The compiler names its elementwise kernels after their neighbours too.
    "other": r"^triton_(poi|red|per)",
    "attention": r"sdpa|flash|fmha|attention|attn|cudnn::fusion",
    "gemm": r"gemm|nvjet|cutlass|xmma|cublas|splitk|^cijk|^triton_tem|^aten::(add|b|_scaled_|_grouped_)?mm$",
}
"""Patterns on a kernel's name, in the order in which they are tried. On a CPU the names are those of operators."""
GAPS = "(no kernel)"


@dataclass(frozen=True, kw_only=True)
class Split:
    """Seconds of one step."""

    gemm: float
    attention: float
    other: float
    """Quantisation, norms, activations, the loss and the optimiser."""
    idle: float
    """The device waits for the host."""

    @property
    def total(self) -> float:
        return self.gemm + self.attention + self.other + self.idle

    def quantisation(self, baseline: "Split") -> float:
        """What FP8 adds to the other kernels' time. A cast that is fused into another kernel has no time of its own."""
        return max(0.0, self.other - baseline.other)


def kernel_seconds(step: Callable[[], object], device: torch.device, steps: int) -> dict[str, float]:
    """By name, per step, with GAPS; empty if the device cannot be seen. It slows the host, so take timings first."""
    on_gpu = device.type == "cuda"
    # Some releases announce every start and stop on stderr.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]
    with warnings.catch_warnings(action="ignore"), profile(activities=activities) as profiler:
        for _ in range(steps):
            step()
        if on_gpu:
            torch.cuda.synchronize(device)
    events = [each for each in profiler.events() or () if not each.is_user_annotation]
    if on_gpu:
        kernels = (each for each in events if each.device_type.name == "CUDA")
        spent = without_overlap((each.time_range.start, each.time_range.end, each.name) for each in kernels)
    else:
        spent = [(each.name, each.self_cpu_time_total) for each in events]
    seconds: dict[str, float] = {}
    for name, microseconds in spent:
        seconds[name] = seconds.get(name, 0.0) + microseconds / 1e6 / steps
    return seconds


def without_overlap(spans: Iterable[tuple[float, float, str]]) -> list[tuple[str, float]]:
    """A kernel may be launched early and wait for the one before it. That time is the earlier kernel's."""
    ordered = sorted(spans)
    spent, busy_until = [], ordered[0][0] if ordered else 0.0
    for start, end, name in ordered:
        spent += [(GAPS, max(0.0, start - busy_until)), (name, max(0.0, end - max(start, busy_until)))]
        busy_until = max(busy_until, end)
    return spent


def split_of(kernels: dict[str, float], seconds: float) -> Split | None:
    """`seconds` is the step's time without the profiler. None if no GEMM was seen.

    A profile is short, so a GPU runs it at a higher clock than it can sustain. Time that neither the profile's kernels
    nor its gaps account for goes to the GEMMs and attention, which follow the clock.
    """
    by_kind = dict.fromkeys(KINDS, 0.0)
    for name in kernels.keys() - {GAPS}:
        kind = next((kind for kind, pattern in KINDS.items() if re.search(pattern, name, re.IGNORECASE)), "other")
        by_kind[kind] += kernels[name]
    if not by_kind["gemm"]:
        return None
    spare = seconds - sum(by_kind.values())
    idle = max(0.0, min(spare, kernels.get(GAPS, spare)))
    stretched = ("gemm", "attention") if spare > 0 else tuple(KINDS)
    factor = 1 + (spare - idle) / sum(by_kind[kind] for kind in stretched)
    return Split(**by_kind | {kind: factor * by_kind[kind] for kind in stretched}, idle=idle)


def explain(baseline: Split, candidate: Split, fp8_share: float = 1.0) -> tuple[str, str]:
    """The main reason why the candidate is short of twice the baseline's speed, and a clause with its figures.

    `fp8_share` is the part of the GEMM time that was converted. The shortfall divides into the three causes.
    UNKNOWN if the two profiles cannot both be right.
    """
    converted = fp8_share * baseline.gemm
    in_fp8 = candidate.gemm - (baseline.gemm - converted)
    if not 0 < converted <= CREDIBLE_RATIO * in_fp8:
        return UNKNOWN
    waiting, casts = max(0.0, candidate.idle - baseline.idle), candidate.quantisation(baseline)
    shortfalls = {
        "small GEMMs": in_fp8 - converted / PEAK_RATIO + waiting,
        "quantisation": casts,
        "time outside the GEMMs": (baseline.total - converted) * (1 - 1 / PEAK_RATIO),
    }
    figures = (
        f"the converted GEMMs fill {converted / baseline.total:.0%} of BF16's step and run {converted / in_fp8:.2f} "
        f"times as fast in FP8, quantisation takes {casts / candidate.total:.0%} of FP8's step, and the device waits "
        f"for the host for {candidate.idle / candidate.total:.0%} of it"
    )
    return max(shortfalls, key=shortfalls.__getitem__), figures
