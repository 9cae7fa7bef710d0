"""The Llama-style decoder with a mixture of experts in the place of each MLP."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8gate.conf.workload import MoeConfig
from fp8gate.kernels.expert_mlp import expert_mlp
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.routing import Routes, routes_of
from fp8gate.stages.training.models.llama import NORM_EPSILON, Attention, Decoder


class Output(NamedTuple):
    logits: Tensor
    balancing_loss: Tensor
    """With its weight applied. Training adds it to the loss, and evaluation does not."""


class RouterChoice(NamedTuple):
    """Each is `[batch, length, ...]`."""

    probabilities: Tensor
    """Over all experts."""
    chosen: Tensor
    gates: Tensor
    """The chosen experts' weights in the sum."""


class MoeDecoder(Decoder):
    def __init__(self, config: MoeConfig, vocabulary: int) -> None:
        super().__init__(config, vocabulary, lambda: MoeBlock(config))
        self.balancing_weight = config.balancing_weight

    def forward(self, tokens: Tensor) -> Output:
        x, rotation = self.embed(tokens)
        imbalances = []
        for block in self.blocks:
            x, imbalance = block(x, rotation)
            imbalances.append(imbalance)
        return Output(self.head(self.norm(x)), self.balancing_weight * torch.stack(imbalances).mean())


class MoeBlock(nn.Module):
    def __init__(self, config: MoeConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, NORM_EPSILON)
        self.attention = Attention(config)
        self.mlp_norm = nn.RMSNorm(config.width, NORM_EPSILON)
        self.mlp = Mixture(config)

    def forward(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.attention(self.attention_norm(x), rotation)
        y, imbalance = self.mlp(self.mlp_norm(x))
        return x + y, imbalance


class Mixture(nn.Module):
    """No token is dropped: an expert takes all that choose it."""

    def __init__(self, config: MoeConfig) -> None:
        super().__init__()
        self.router = Router(config)
        self.gate_up = Experts.of(config.experts, config.width, 2 * config.ffn_width)
        self.down = Experts.of(config.experts, config.ffn_width, config.width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        choice: RouterChoice = self.router(x)
        routes, gates = self.routes(choice.chosen.flatten(0, 1)), choice.gates.flatten(0, 1)
        return expert_mlp(x.flatten(0, 1), routes, gates, self.gate_up, self.down).view_as(x), imbalance_of(choice)

    def routes(self, chosen: Tensor) -> Routes:
        return routes_of(chosen, len(self.down))


class Router(nn.Module):
    """In FP32 whatever the run's precision. It is no `nn.Linear`, so no pattern can put it into FP8."""

    def __init__(self, config: MoeConfig) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.weight = nn.Parameter(torch.zeros(config.experts, config.width))

    def forward(self, x: Tensor) -> RouterChoice:
        with torch.autocast(x.device.type, enabled=False):
            probabilities = self.logits(x).softmax(-1)
        chosen = probabilities.detach().topk(self.top_k).indices
        gates = (probabilities[..., None, :] * one_hot(chosen, probabilities.shape[-1])).sum(-1)
        # A lone gate that was scaled to 1 would give the router no gradient.
        return RouterChoice(probabilities, chosen, gates / gates.sum(-1, keepdim=True) if self.top_k > 1 else gates)

    def logits(self, x: Tensor) -> Tensor:
        return functional.linear(x.float(), self.weight.float())


def one_hot(chosen: Tensor, experts: int) -> Tensor:
    return chosen[..., None] == torch.arange(experts, device=chosen.device)


def imbalance_of(choice: RouterChoice) -> Tensor:
    """Each expert's share of the routes times its mean probability, scaled to 1 for an even load.

    It is taken per sequence, so it does not depend on how a batch is split into micro-batches or over ranks.
    """
    experts = choice.probabilities.shape[-1]
    shares = one_hot(choice.chosen, experts).float().mean((1, 2))
    return experts * (shares * choice.probabilities.mean(1)).sum(-1).mean()
