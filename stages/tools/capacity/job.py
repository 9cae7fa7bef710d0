"""The run to be projected, and the work in its blocks."""

from dataclasses import dataclass

from fp8gate.conf.decoder import Decoder
from fp8gate.validation.errors import CannotJudge

BF16, FP32 = 2, 4
"""Bytes."""


@dataclass(frozen=True, kw_only=True)
class PlannedTraining:
    """Training over FP32 masters with AdamW, as `bench step --whole` runs it on one GPU."""

    shape: Decoder
    batch: int
    sequence: int
    accumulation: int = 1
    recompute: bool = False
    gpus: int = 1
    expert_parallel: int = 1
    """How many GPUs share one copy of the experts. All GPUs are data parallel."""
    zero: int = 0
    """From 1 the optimiser's state is sharded, from 2 the gradients too, and at 3 the weights."""
    link_bytes_per_second: float | None = None
    """What one GPU can send."""
    overlap: float = 0.0
    """The share of the communication that hides behind computation."""

    def __post_init__(self) -> None:
        if self.gpus > 1 and self.link_bytes_per_second is None:
            raise CannotJudge("more than one GPU needs --link, the GB/s that each can send to the others")
        if self.gpus % self.expert_parallel or self.shape.experts % self.expert_parallel:
            counts = f"the {self.gpus} GPUs and the {self.shape.experts} experts"
            raise CannotJudge(f"--expert-parallel {self.expert_parallel} must divide both {counts}")
        if not 0 <= self.overlap <= 1:
            raise CannotJudge(f"--overlap must be between 0 and 1, got {self.overlap}")

    @property
    def tokens(self) -> int:
        """In one GPU's micro-batch."""
        return self.batch * self.sequence

    @property
    def tokens_per_step(self) -> int:
        return self.tokens * self.accumulation * self.gpus

    @property
    def tokens_per_expert(self) -> float:
        """Under balanced routing."""
        return self.tokens * self.shape.top_k * self.expert_parallel / self.shape.experts

    @property
    def block_weights(self) -> int:
        """Of one block, those that a GPU computes with."""
        return self.shape.attention_weights + self.shape.experts // self.expert_parallel * self.shape.mlp_weights

    def replicas(self) -> list[tuple[int, int]]:
        """A GPU's parameters outside the experts and inside them, each with how many GPUs hold the same ones."""
        shape = self.shape
        outside = shape.layers * shape.attention_weights + 2 * shape.vocabulary * shape.width
        inside = shape.layers * (self.block_weights - shape.attention_weights)
        return [(outside, self.gpus), (inside, self.gpus // self.expert_parallel)]

    def held(self, stage: int) -> float:
        """How many parameters' worth a GPU holds of what this stage of ZeRO shards."""
        return sum(count / (copies if self.zero >= stage else 1) for count, copies in self.replicas())


@dataclass(frozen=True)
class BlockWork:
    """One block's forward and backward pass over a micro-batch. Each figure scales one part of a measured block."""

    shape: Decoder
    batch: int
    sequence: int

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence

    @property
    def projection_flops(self) -> int:
        """Of attention's linear layers."""
        return 6 * self.tokens * self.shape.attention_weights

    @property
    def mlp_flops(self) -> int:
        return 6 * self.tokens * self.shape.top_k * self.shape.mlp_weights

    @property
    def gemm_flops(self) -> int:
        return self.projection_flops + self.mlp_flops

    @property
    def attention_flops(self) -> int:
        """Causal, with the scores computed again in the backward pass."""
        return 7 * self.tokens * self.sequence * self.shape.width

    @property
    def elementwise_values(self) -> int:
        """Read and written by the norms, the residual sums, the joining of gradients, and SwiGLU."""
        shape = self.shape
        return self.tokens * (22 * shape.width + 2 * shape.qkv_width + 8 * shape.top_k * shape.ffn_width)

    def cast_values(self, *, mlp: bool = True) -> int:
        """Every linear layer's input, weight and output gradient."""
        shape = self.shape
        values = self.tokens * (3 * shape.width + shape.qkv_width) + shape.attention_weights
        return values + mlp * (self.tokens * (2 * shape.width + 3 * shape.ffn_width) + shape.mlp_weights)

    def saved_bytes(self, *, fp8: bool, compiled: bool) -> int:
        """Activations kept for the backward pass. An FP8 layer keeps its input in one byte."""
        shape, hidden = self.shape, self.shape.top_k * self.shape.ffn_width
        routed = shape.top_k * shape.width
        # The norms' inputs, attention's operands and result, and SwiGLU's operands, with its SiLU in eager mode.
        wide = 3 * shape.width + shape.qkv_width + (2 if compiled else 3) * hidden + routed * (shape.experts > 1)
        inputs = shape.width + routed + hidden
        return self.tokens * (BF16 * wide + (inputs + shape.width if fp8 else BF16 * inputs))
