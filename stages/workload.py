"""What is trained: the model, its data, its loss and its optimiser. The training loop knows nothing else of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fp8gate.conf.schema import Config, TrainConfig
from fp8gate.stages.data.corpus import python_corpus, text_corpus
from fp8gate.stages.data.windows import Windows
from fp8gate.stages.models.llama import Llama

ADAM_BETAS = (0.9, 0.95)


class Batches(Protocol):
    """A batch is a tensor, or tuples, lists and dicts of tensors, with one example per row."""

    def train(self, seed: int, step: int) -> Any: ...

    def held_out(self) -> Iterable[Any]: ...


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: Callable[[], nn.Module]
    """Called with torch's generators seeded."""
    batches: Batches
    loss: Callable[[nn.Module, Any], Tensor]
    optimiser: Callable[[nn.Module], torch.optim.Optimizer]
    tokens_per_step: int
    data_digest: str
    training_tokens: int | None
    """How many the data holds, if that is known."""


def open_workload(config: Config, device: torch.device) -> Workload:
    train = config.train
    tokens_per_step = train.batch_size * train.sequence_length
    if config.data.path:
        corpus = text_corpus(Path(config.data.path))
    else:
        corpus = python_corpus(tokens_per_step * max(train.steps, config.stability.long_steps))

    def model() -> nn.Module:
        with device:
            return Llama(config.model, corpus.vocabulary)

    return Workload(
        model=model,
        batches=Windows(corpus, train),
        loss=next_token_loss,
        optimiser=lambda model: adamw(model, train),
        tokens_per_step=tokens_per_step,
        data_digest=corpus.digest,
        training_tokens=len(corpus.train),
    )


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1])
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def adamw(model: nn.Module, train: TrainConfig) -> torch.optim.Optimizer:
    """With weight decay on matrices only."""
    groups = [
        {"params": [each for each in model.parameters() if each.ndim >= 2], "weight_decay": train.weight_decay},
        {"params": [each for each in model.parameters() if each.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=train.learning_rate, betas=ADAM_BETAS, fused=True)
