"""A small byte model, which can be given layers that FP8 cannot take."""

import torch
from torch import nn

WIDTH, CONTEXT, BLOCKS = 64, 4, 4
MASSIVE = 2.0**24


class Block(nn.Module):
    """With a `sink`, the first token reaches `down` with massive activations, as attention sinks do in large models.

    BF16 computes the same either way. Under one FP8 scale, all the other tokens underflow.
    """

    def __init__(self, sink: bool) -> None:
        super().__init__()
        self.sink, self.norm = sink, nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.gelu(self.up(self.norm(x)))
        size = torch.ones(x.shape[1], 1, device=x.device, dtype=hidden.dtype)
        size[0] = MASSIVE if self.sink else 1
        return x + self.down(hidden * size) / size


class Model(nn.Module):
    """Predicts each byte from the few before it. The first `sinks` blocks have a sink."""

    def __init__(self, sinks: int = 0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH // CONTEXT)
        self.blocks = nn.Sequential(*(Block(index < sinks) for index in range(BLOCKS)))
        self.head = nn.Linear(WIDTH, 256, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        recent = nn.functional.pad(tokens, (CONTEXT - 1, 0)).unfold(1, CONTEXT, 1)
        return self.head(self.blocks(self.embedding(recent).flatten(2)))
