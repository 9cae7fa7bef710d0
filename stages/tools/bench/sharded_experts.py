"""Timing an implementation in turns with fp8gate's own dispatch, grouped GEMM and combine in BF16."""

import functools
import statistics
from dataclasses import replace

import torch
from torch import distributed

from fp8gate.stages.conformance.alone.layer_runner import activation_dtype
from fp8gate.stages.conformance.sharded.check import ShardedCheck
from fp8gate.stages.conformance.sharded.shards import Shard, of_backend
from fp8gate.stages.throughput.timing import eager_samples
from fp8gate.stages.training.engines.rank_group import Ranks
from fp8gate.stages.training.engines.rank_process import beat
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.speed import judge_speed, log_speedup

WARM_UP_ROUNDS, ROUNDS, CALLS = 2, 9, 3
PASSES = {"forward": "forward", "both": "forward and backward"}

Seconds = dict[str, list[float]]
"""By contender and pass, as in `bf16 forward`, one call's time in each round."""


def time_sharded(ranks: Ranks, job: ShardedCheck, tokens: int, *, on_fp8_hardware: bool) -> list[Finding]:
    """With `tokens` on each rank, evenly routed. A round takes as long as its slowest rank."""
    by_rank = ranks.call(_on_rank, job, tokens)
    seconds = {key: [max(each) for each in zip(*(own[key] for own in by_rank), strict=True)] for key in by_rank[0]}
    findings = []
    for kind in list(PASSES)[: 1 + job.backward]:
        own, bf16 = (seconds[f"{who} {kind}"] for who in ("target", "bf16"))
        rates = {"step_seconds": statistics.median(own)}
        speed = judge_speed(job.subject.recipe.name, log_speedup(bf16, own), rates, False, None, None)
        details = {"seconds": statistics.median(own), "bf16_seconds": statistics.median(bf16), "tokens": tokens}
        bounds = {key: speed.details[key] for key in ("lower", "upper")}
        message = (
            f"{PASSES[kind].capitalize()}, {tokens} tokens a rank, against an unfused BF16 layer "
            f"({1000 * details['bf16_seconds']:.3g} ms): {speed.message}"
        )
        if not on_fp8_hardware:
            speed = replace(speed, status=Status.WARN)
            message += "; this says nothing about FP8 hardware with a GPU for each rank"
        findings.append(
            replace(speed, check=f"speed_{kind}", message=message, required=False, details=bounds | details)
        )
    return findings


def _on_rank(job: ShardedCheck, tokens: int) -> Seconds:
    layer, device, rank = job.layer, job.subject.device, distributed.get_rank()
    torch.manual_seed(job.seed // 2 + rank)
    weight = torch.randn(len(layer.held_by(rank)), layer.outputs, layer.inputs, device=device) / layer.inputs**0.5
    shards = {"target": job.implementation(job.subject, weight), "bf16": of_backend(None, job.subject, weight)}
    x = torch.randn(tokens, layer.inputs, device=device, dtype=activation_dtype(device), requires_grad=job.backward)
    gates, chosen = torch.rand(tokens, layer.experts, device=device).topk(layer.top_k)
    dy = torch.randn(tokens, layer.outputs, device=device)
    gates.requires_grad_(job.backward)

    def call(shard: Shard, backward: bool) -> None:
        with torch.set_grad_enabled(backward):
            y = shard(x, chosen, gates)
        if backward:
            torch.autograd.grad(y, [x, gates, *shard.weights], dy.to(y.dtype))

    def start_together(name: str) -> None:
        beat()
        distributed.barrier()

    calls = {
        f"{who} {kind}": functools.partial(call, shard, kind == "both")
        for kind in list(PASSES)[: 1 + job.backward]
        for who, shard in shards.items()
    }
    seconds = eager_samples(calls, device, rounds=WARM_UP_ROUNDS + ROUNDS, launches=CALLS, before=start_together)
    return {key: rounds[WARM_UP_ROUNDS:] for key, rounds in seconds.items()}
