"""transformers stacks a mixture's experts into two tensors. Checkpoints and their scales keep each expert apart."""

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

STACKED = {"gate_up_proj", "down_proj"}
MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
TOLERANCE = 1e-2
"""Relative. Room for TF32, and far below what another activation or order of rows would change."""


def in_model(name: str) -> str:
    """The name of a checkpoint's layer or tensor in the unstacked model."""
    name = re.sub(r"(?<=\.block_sparse_moe\.experts\.)(\d+)\.(w[123])\b", lambda x: f"{x[1]}.{MIXTRAL[x[2]]}", name)
    return name.replace(".block_sparse_moe.", ".mlp.")


class Expert(nn.Module):
    def __init__(self, gate_up: Tensor, down: Tensor, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = map(_linear, (*gate_up.chunk(2), down))
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
        return y


class Unstacked(nn.ModuleList):
    def forward(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for index, expert in enumerate(self):
            token, place = torch.where(chosen == index)
            total = total.index_add(0, token, expert(x[token]) * gates[token, place, None])
        return total


@torch.no_grad()
def unstack_experts(model: nn.Module) -> None:
    """Only those that are then seen to compute the same. The rest stay stacked."""
    for name, module in list(model.named_modules()):
        own = dict(module.named_parameters())
        if own.keys() != STACKED or not callable(activation := getattr(module, "act_fn", None)):
            continue
        gate_up, down = own["gate_up_proj"], own["down_proj"]
        random, count = torch.Generator().manual_seed(0), len(down)
        x, gates = (torch.randn(count, width, generator=random).to(down) for width in (down.shape[1], 1))
        # Large, so that a clamp inside the activation shows.
        probe = (100 * x, torch.arange(count, device=down.device)[:, None], gates)
        try:
            apart = Unstacked(Expert(*each, activation) for each in zip(gate_up, down, strict=True))
            expected = module(*probe)
            same = (apart(*probe) - expected).norm() <= TOLERANCE * expected.norm()
        except (RuntimeError, TypeError):
            same = False
        if same:
            model.set_submodule(name, apart)


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach())
    return layer
