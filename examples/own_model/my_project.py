"""A small language model with an evaluation of its own."""

import torch
from torch import nn


class Mixer(nn.Module):
    """Predicts each byte from the few before it."""

    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.context = context
        self.embedding = nn.Embedding(256, width // context)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(2)
        )
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        recent = nn.functional.pad(tokens, (self.context - 1, 0)).unfold(1, self.context, 1)
        x = self.embedding(recent).flatten(2)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def keyword_probability(model: nn.Module, words: list[str]) -> float:
    """The mean probability, in percent, given to each next letter of these words."""
    device, probabilities = next(model.parameters()).device, []
    for word in words:
        # A fixed length keeps the token count a multiple of what FP8 hardware needs.
        tokens = torch.tensor([list(word.rjust(129).encode())], device=device)
        predicted = model(tokens[:, :-1]).float().softmax(-1).gather(2, tokens[:, 1:, None])
        probabilities.append(predicted.flatten()[1 - len(word) :])
    return 100 * torch.cat(probabilities).mean().item()
