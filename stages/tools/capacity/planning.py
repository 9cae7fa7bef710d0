"""Chooses the measurements that fit a job, and judges its projection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fp8gate.stages.tools.bench.step.cases import BACKEND_OF, Contender
from fp8gate.stages.tools.capacity.job import BlockWork, PlannedTraining
from fp8gate.stages.tools.capacity.measurements import Block, Measurements
from fp8gate.stages.tools.capacity.projection import Part, peak_memory, step_time, total
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status

FARTHEST = 8
"""Times the measured block's GEMM FLOPs, either way. The projections that were checked lie within this."""
ERROR = 0.15
"""Of a projection on one GPU, as far as it was checked."""
GIB = 2**30


@dataclass(frozen=True)
class Projection:
    block: Block
    time: list[Part]
    memory: list[Part]

    @property
    def seconds(self) -> float:
        return total(self.time)


def project(
    job: PlannedTraining, found: Measurements, recipe: str, backend: str | None = None, mode: str | None = None
) -> Projection:
    """From each matching contender's block nearest in size, the fastest contender's."""
    if len(cards := sorted({each.hardware for each in found.blocks} | {each.hardware for each in found.experts})) > 1:
        raise CannotJudge(f"the measurements come from {' and '.join(cards)}; choose one with --hardware")
    blocks = [
        each
        for each in found.blocks
        if each.point.recipe == recipe and backend in (None, each.point.backend) and mode in (None, each.point.mode)
    ]
    if not blocks:
        wanted = " ".join(filter(None, (backend, recipe, mode)))
        held = ", ".join(dict.fromkeys(str(each.point.contender) for each in found.blocks)) or "none"
        raise CannotJudge(f"no block was measured for {wanted} (there are: {held}); run `fp8gate bench step`")
    nearest: dict[Contender, Block] = {}
    for block in sorted(blocks, key=lambda each: _distance(job, each)):
        nearest.setdefault(block.point.contender, block)
    projections = []
    for block in nearest.values():
        library = BACKEND_OF.get(block.point.backend)
        experts = [e for e in found.experts if e.recipe == recipe and (recipe == BASELINE or e.backend == library)]
        if experts or job.shape.experts == 1:
            projections.append(Projection(block, step_time(job, block, experts), peak_memory(job, block)))
    if not projections:
        raise CannotJudge(f"no experts were measured for {recipe} on the blocks' backends; run `fp8gate bench moe`")
    return min(projections, key=lambda each: each.seconds)


def judge(
    job: PlannedTraining, projection: Projection, budget: float | None, device_bytes: float | None
) -> list[Finding]:
    """`budget` is in tokens."""
    block, seconds, peak = projection.block, projection.seconds, total(projection.memory)
    subject = str(block.point.contender)
    details = {"tokens_per_second": job.tokens_per_step / seconds}
    message = f"{1000 * seconds:,.0f} ms a step, {details['tokens_per_second']:,.0f} tokens/s"
    if budget:
        hours = math.ceil(budget / job.tokens_per_step) * seconds / 3600
        details |= {"hours": hours, "gpu_hours": hours * job.gpus}
        message += f"; {budget:.3g} tokens take {hours:,.1f} hours, {details['gpu_hours']:,.1f} GPU-hours"
    findings = [Finding("plan", "time", subject, Status.PASS, message, seconds, details=details)]
    findings.append(_judge_memory(subject, peak, device_bytes or block.device_bytes))
    if doubts := _doubts(job, block):
        findings.append(Finding("plan", "basis", subject, Status.WARN, "; ".join(doubts)))
    return findings


def _judge_memory(subject: str, peak: float, limit: float | None) -> Finding:
    message = f"peak {peak / GIB:,.1f} GiB a GPU"
    if limit is None:
        return Finding("plan", "memory", subject, Status.WARN, f"{message}; --memory would say whether it fits", peak)
    status, message = Status.PASS, f"{message} of {limit / GIB:,.1f}"
    if peak > limit:
        status = Status.FAIL
        message += ": it does not fit; lower --batch, or use --recompute, or --zero over more --gpus"
    elif peak * (1 + ERROR) > limit:
        status, message = Status.INCONCLUSIVE, f"{message}: within the projection's error of {ERROR:.0%}, so try it"
    return Finding("plan", "memory", subject, status, message, peak, float(limit))


def _doubts(job: PlannedTraining, block: Block) -> Sequence[str]:
    unchecked = {
        "several GPUs": job.gpus > 1,
        "experts": job.shape.experts > 1,
        "recompute": job.recompute,
        "accumulation": job.accumulation > 1,
    }
    listed = ", ".join(name for name, used in unchecked.items() if used)
    apart = math.exp(_distance(job, block))
    doubts = {
        f"measured on {block.hardware} without FP8 hardware, so this says nothing of a GPU run": (
            block.point.emulated or block.device_bytes is None
        ),
        f"the nearest measured block is {apart:,.0f} times apart in FLOPs: run `fp8gate bench step` on this shape": (
            apart > FARTHEST
        ),
        f"the model has not been checked against runs with {listed}": bool(listed),
    }
    return [text for text, holds in doubts.items() if holds]


def _distance(job: PlannedTraining, block: Block) -> float:
    return abs(math.log(BlockWork(job.shape, job.batch, job.sequence).gemm_flops / block.work.gemm_flops))
