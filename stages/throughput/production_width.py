"""The built-in model at the width of a production model. At its own, a step is mostly Python, and FP8 cannot pay."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8gate.conf.decoder import DECODERS, Decoder
from fp8gate.conf.schema import Config
from fp8gate.conf.workload import LlamaConfig, MoeConfig
from fp8gate.stages.training.data.corpus import BYTE_VOCABULARY
from fp8gate.stages.training.data.sources import Source

USUAL = "llama3-8b"
SEQUENCES = 4
"""On each rank, each as long as the model is wide: for Llama-3-8B, the 4 x 4096 tokens that `bench step` times."""


def shape_to_time(config: Config, *, on_fp8_hardware: bool) -> Decoder | None:
    """None if the model is timed as it is."""
    name, model = config.throughput.model, config.model
    if name != "auto":
        return DECODERS.get(name)
    if not isinstance(model, LlamaConfig | MoeConfig) or config.loss or not on_fp8_hardware:
        return None
    return DECODERS[USUAL] if model.width < DECODERS[USUAL].width else None


def widened(config: Config, shape: Decoder) -> Config:
    """One layer, since each costs the same. A token's experts are together as wide as the shape's MLP."""
    model = config.model
    assert isinstance(model, LlamaConfig | MoeConfig)
    ffn_width = shape.ffn_width * shape.top_k
    if isinstance(model, MoeConfig):
        ffn_width = max(128, ffn_width // model.top_k // 128 * 128)
    return replace(
        config,
        model=replace(model, layers=1, width=shape.width, heads=shape.heads, ffn_width=ffn_width),
        train=replace(
            config.train, batch_size=SEQUENCES * config.engine.ranks, sequence_length=shape.width, accumulation=1
        ),
    )


def describe(config: Config) -> str:
    """Of a config that `widened` gave."""
    model, train = config.model, config.train
    assert isinstance(model, LlamaConfig | MoeConfig)
    experts = f" in each of {model.experts} experts" if isinstance(model, MoeConfig) else ""
    tokens = f"{train.batch_size} x {train.sequence_length} tokens"
    return f"one layer of width {model.width}, FFN {model.ffn_width}{experts}, {tokens}"


@dataclass(frozen=True)
class RandomBytes:
    """The user's data may be too short for such a batch, and its vocabulary would outweigh one layer."""

    rows: int
    length: int

    def train(self, seed: int, step: int) -> Tensor:
        return torch.randint(BYTE_VOCABULARY, (self.rows, self.length + 1))

    def held_out(self) -> Iterable[Tensor]:
        return ()


def random_source(config: Config) -> Source:
    rows, length = config.train.batch_size, config.train.sequence_length
    return Source(batches=RandomBytes(rows, length), batch_size=rows, digest="random", sequence_length=length)
