"""Timing an implementation in turns with fp8gate's own dispatch, grouped GEMM and combine in BF16."""

import math
import statistics
import time

import torch
from torch import distributed

from fp8gate.stages.conformance.alone.layer_runner import activation_dtype
from fp8gate.stages.conformance.sharded.check import Job
from fp8gate.stages.conformance.sharded.shards import Shard, of_backend
from fp8gate.stages.training.engines.rank_group import Ranks
from fp8gate.stages.training.engines.rank_process import beat
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules import parity
from fp8gate.validation.stage_names import THROUGHPUT

WARM_UP_ROUNDS, ROUNDS, CALLS = 2, 9, 3
PASSES = {"forward": "forward", "both": "forward and backward"}

Seconds = dict[tuple[str, str], list[float]]
"""By contender and pass, one call's time in each round."""


def time_sharded(ranks: Ranks, job: Job, tokens: int, *, on_fp8_hardware: bool) -> list[Finding]:
    """With `tokens` on each rank, evenly routed. A round takes as long as its slowest rank."""
    by_rank = ranks.call(_on_rank, job, tokens)
    seconds = {key: [max(each) for each in zip(*(own[key] for own in by_rank), strict=True)] for key in by_rank[0]}
    findings = []
    for kind in (kind for who, kind in seconds if who == "target"):
        own, bf16 = (statistics.median(seconds[who, kind]) for who in ("target", "bf16"))
        ratio = parity.paired(parity.gap(seconds["bf16", kind], seconds["target", kind]))
        speedup, lower, upper = (math.exp(each / 100) for each in (ratio.mean, ratio.lower, ratio.upper))
        message = (
            f"{PASSES[kind].capitalize()}, {tokens} tokens a rank: {1000 * own:.3g} ms, {speedup:.2f} times "
            f"[{lower:.2f}, {upper:.2f}] the speed of an unfused BF16 layer ({1000 * bf16:.3g} ms)"
        )
        message += "." if on_fp8_hardware else "; this says nothing about FP8 hardware with a GPU for each rank."
        details = {"seconds": own, "bf16_seconds": bf16, "lower": lower, "upper": upper, "tokens": tokens}
        status, subject = Status.PASS if on_fp8_hardware else Status.WARN, job.subject.recipe.name
        findings.append(Finding(THROUGHPUT, f"speed_{kind}", subject, status, message, speedup, None, False, details))
    return findings


def _on_rank(job: Job, tokens: int) -> Seconds:
    layer, device, rank = job.layer, job.subject.device, distributed.get_rank()
    torch.manual_seed(job.seed // 2 + rank)
    weight = torch.randn(len(layer.held_by(rank)), layer.outputs, layer.inputs, device=device) / layer.inputs**0.5
    shards = {"target": job.implementation(job.subject, weight), "bf16": of_backend(None, job.subject, weight)}
    x = torch.randn(tokens, layer.inputs, device=device, dtype=activation_dtype(device), requires_grad=job.backward)
    gates, chosen = torch.rand(tokens, layer.experts, device=device).topk(layer.top_k)
    dy = torch.randn(tokens, layer.outputs, device=device)
    gates.requires_grad_(job.backward)

    def timed(shard: Shard, backward: bool) -> float:
        distributed.barrier()
        started = _clock(device)
        for _ in range(CALLS):
            with torch.set_grad_enabled(backward):
                y = shard(x, chosen, gates)
            if backward:
                torch.autograd.grad(y, [x, gates, *shard.weights], dy.to(y.dtype))
        return (_clock(device) - started) / CALLS

    seconds: Seconds = {(who, kind): [] for kind in list(PASSES)[: 1 + job.backward] for who in shards}
    for turn in range(WARM_UP_ROUNDS + ROUNDS):
        for who, kind in list(seconds)[:: -1 if turn % 2 else 1]:
            seconds[who, kind].append(timed(shards[who], kind == "both"))
            beat()
    return {key: rounds[WARM_UP_ROUNDS:] for key, rounds in seconds.items()}


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
