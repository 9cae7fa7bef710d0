"""A job's step time and memory, part by part, each with what it rests on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fp8gate.stages.tools.capacity.job import BF16, FP32, BlockWork, PlannedTraining
from fp8gate.stages.tools.capacity.measurements import Block, Experts
from fp8gate.validation.arms import BASELINE

MEASURED, SCALED, MODELLED = "measured", "measured rate", "modelled"
"""This very shape was timed; a rate timed on another shape, times this one's work; or a formula."""
RECOMPUTED = 1 / 3
"""The forward pass's share of a block's work."""
TWO_READS = ("tensorwise", "rowwise")


@dataclass(frozen=True)
class Part:
    name: str
    amount: float
    """Seconds of a step, or bytes on a GPU."""
    basis: str


def step_time(job: PlannedTraining, block: Block, experts: Sequence[Experts] = ()) -> list[Part]:
    """`experts` are those of the block's backend and recipe. A model with experts needs at least one."""
    shape, work, then = job.shape, BlockWork(job.shape, job.batch, job.sequence), block.work
    fp8, routed, rates = block.point.recipe != BASELINE, shape.experts > 1, block.rates
    passes = job.accumulation * shape.layers * (1 + RECOMPUTED * job.recompute)
    same = then == replace(work, shape=replace(shape, layers=then.shape.layers, vocabulary=then.shape.vocabulary))
    basis = MODELLED if job.recompute else MEASURED if same else SCALED

    def scaled(name: str, seconds: float, now: int, before: int) -> Part:
        return Part(name, passes * seconds * now / before, basis)

    elementwise = min(block.own["other"], block.baseline["other"])
    casts, dense_flops = block.own["other"] - elementwise, work.projection_flops if routed else work.gemm_flops
    parts = [
        scaled("linear GEMMs", block.own["gemm"], dense_flops, then.gemm_flops),
        scaled("attention", block.own["attention"], work.attention_flops, then.attention_flops),
        scaled("norms and activations", elementwise, work.elementwise_values, then.elementwise_values),
        scaled("quantisation", casts, work.cast_values(mlp=not routed), then.cast_values()),
    ]
    if routed:
        rate = expert_rate(experts, job.tokens_per_expert, shape.mlp_weights / 2)
        # Rows are gathered for their experts and summed afterwards, in both passes.
        moved = 4 * job.tokens * (1 + shape.top_k) * shape.width * BF16
        parts.append(Part("experts, with their quantisation", passes * work.mlp_flops / rate, SCALED))
        parts.append(Part("routing", passes * moved / rates.copied_bytes_per_second, MODELLED))
    # Unlike the measured block's, these weights are FP32: their gradients are widened, and their casts read more.
    narrowing = (FP32 - BF16) * (1 + (block.point.recipe in TWO_READS)) if fp8 else FP32 + BF16
    head = shape.vocabulary * shape.width
    moved = shape.layers * job.block_weights * (narrowing + BF16 + FP32) + head * (2 * (BF16 + FP32) + FP32)
    added = 3 * FP32 * job.held(stage=2) * (job.accumulation - 1)
    masters = (job.accumulation * moved + added) / rates.copied_bytes_per_second
    logits = job.accumulation * job.tokens * shape.vocabulary
    parts += [
        Part("FP32 masters", masters, MODELLED),
        Part("head, in BF16", 6 * logits * shape.width * block.baseline["gemm"] / then.gemm_flops, SCALED),
        Part("loss", logits / rates.logits_per_second, SCALED),
        Part("clipping and AdamW", job.held(stage=1) / rates.updated_parameters_per_second, SCALED),
    ]
    busy = sum(each.amount for each in parts)
    parts.append(Part("waiting for the host", max(0.0, passes * block.point.host_seconds - busy), MODELLED))
    return [each for each in parts + _communication(job) if each.amount]


def _communication(job: PlannedTraining) -> list[Part]:
    """Ring collectives at the link's full rate, with no latency."""
    if job.link_bytes_per_second is None:
        return []
    away = sum(count * (copies - 1) / copies for count, copies in job.replicas())
    # FP32 gradients are scattered, after every micro-batch if they are sharded. Then either they or the new weights
    # are gathered; sharded weights are instead gathered in BF16 for every forward and backward pass.
    scattered = FP32 * away * (job.accumulation if job.zero >= 2 else 1)
    gathered = 2 * BF16 * away * job.accumulation if job.zero == 3 else FP32 * away
    rows = job.accumulation * job.shape.layers * job.tokens * job.shape.top_k * (1 - 1 / job.expert_parallel)
    exchanged = (6 if job.recompute else 4) * rows * job.shape.width * BF16
    exposed = (1 - job.overlap) / job.link_bytes_per_second
    return [
        Part("data-parallel communication", (scattered + gathered) * exposed, MODELLED),
        Part("expert-parallel communication", exchanged * exposed, MODELLED),
    ]


def expert_rate(experts: Sequence[Experts], tokens: float, weights: float) -> float:
    """FLOP/s of the measured expert nearest in size, interpolated over the logarithm of its tokens."""
    size = min((each.weights for each in experts), key=lambda each: abs(math.log(each / weights)))
    # Sorted so that the fastest of several BF16 kernels stands.
    curve = dict(sorted((each.tokens, each.flops_per_second) for each in experts if each.weights == size))
    below, above = [each for each in curve if each <= tokens], [each for each in curve if each > tokens]
    if not below:
        # So few tokens cost as much as reading the weights, or launching the kernels.
        return curve[above[0]] * tokens / above[0]
    if not above:
        return curve[below[-1]]
    along = math.log(tokens / below[-1]) / math.log(above[0] / below[-1])
    return (1 - along) * curve[below[-1]] + along * curve[above[0]]


def peak_memory(job: PlannedTraining, block: Block) -> list[Part]:
    """What one GPU holds in tensors at the fullest of three moments."""
    shape, point = job.shape, block.point
    fp8, compiled = point.recipe != BASELINE, point.mode == "compiled"
    saved: float = BlockWork(shape, job.batch, job.sequence).saved_bytes(fp8=fp8, compiled=compiled)
    basis = MODELLED
    if point.saved_bytes:
        # A block's measure counts its output, which stands for its input, and in FP8 the copy of its weights.
        measured = point.saved_bytes - fp8 * block.work.shape.block_weights
        saved, basis = saved * measured / block.work.saved_bytes(fp8=fp8, compiled=compiled), SCALED
    copies = job.block_weights * (1 if fp8 else BF16)
    head, stream = shape.vocabulary * shape.width, job.tokens * shape.width * BF16
    whole_blocks = 1 if job.recompute else shape.layers
    activations = Part("activations", whole_blocks * saved + job.recompute * shape.layers * stream, basis)
    cast_weights = Part("cast weights", (1 if job.zero == 3 else whole_blocks) * copies, MODELLED)
    gradients = FP32 * job.held(stage=2)
    earlier = gradients if job.accumulation > 1 else 0.0
    passing = Part("one block's backward pass", 4 * BF16 * job.tokens * shape.top_k * shape.ffn_width, MODELLED)
    widening = Part("a weight gradient in BF16", BF16 * 2 * shape.width * shape.ffn_width, MODELLED)
    # The log-probabilities, their gradient and that of the logits are all FP32.
    loss = Part("logits", 3 * FP32 * job.tokens * shape.vocabulary + BF16 * head + 2 * stream, MODELLED)
    moments = [
        [activations, cast_weights, loss, Part("gradients", earlier, MODELLED)],
        [activations, cast_weights, passing, widening, Part("gradients", max(earlier, FP32 * head), MODELLED)],
        [Part("activations", saved / 2, basis), widening, Part("gradients", gradients, MODELLED)],
    ]
    parts = [
        Part("FP32 weights", FP32 * job.held(stage=3), MODELLED),
        Part("AdamW's state", 2 * FP32 * job.held(stage=1), MODELLED),
        Part("gathered weights", 2 * BF16 * max(job.block_weights, head) * (job.zero == 3 and job.gpus > 1), MODELLED),
        *max(moments, key=total),
    ]
    return [each for each in parts if each.amount]


def total(parts: Sequence[Part]) -> float:
    return sum(each.amount for each in parts)
