"""A Llama-style decoder: RMSNorm, rotary attention and SwiGLU, with an FP32 residual stream."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8gate.conf.workload import DecoderConfig
from fp8gate.kernels.hopper import mlp, rotary
from fp8gate.kernels.swiglu import swiglu_mlp

INITIAL_SD = 0.02
NORM_EPSILON = 1e-5
ROTARY_BASE = 10_000


class Decoder(nn.Module):
    """All but the blocks."""

    def __init__(self, config: DecoderConfig, vocabulary: int, block: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, config.width)
        self.blocks = nn.ModuleList(block() for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, NORM_EPSILON)
        self.head = nn.Linear(config.width, vocabulary, bias=False)
        self.head_width = config.width // config.heads
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                writes_residual = not {"out", "down"}.isdisjoint(name.split("."))
                nn.init.normal_(weight, std=INITIAL_SD / math.sqrt(2 * config.layers if writes_residual else 1))

    def embed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The first block's arguments."""
        return self.embedding(tokens), _rotation(tokens.shape[1], self.head_width, tokens.device)


class Llama(Decoder):
    def __init__(self, config: DecoderConfig, vocabulary: int) -> None:
        super().__init__(config, vocabulary, lambda: Block(config))

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits `[batch, length, vocabulary]`."""
        x, rotation = self.embed(tokens)
        for block in self.blocks:
            x = block(x, rotation)
        logits: Tensor = self.head(self.norm(x))
        return logits


class Block(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, NORM_EPSILON)
        self.attention = Attention(config)
        self.mlp_norm = nn.RMSNorm(config.width, NORM_EPSILON)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation)
        y: Tensor = x + self.mlp(self.mlp_norm(x))
        return y


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)
        self.core: nn.Module | None = None
        """Takes the place of `attend` while attention runs in FP8."""

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        q, k, v = (each.transpose(1, 2) for each in _rotated(qkv, rotation))
        attend = self.attend if self.core is None else self.core
        y: Tensor = self.out(attend(q, k, v, causal=True).transpose(1, 2).flatten(2))
        return y

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


class Mlp(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_up = nn.Linear(config.width, 2 * config.ffn_width, bias=False)
        self.down = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return swiglu_mlp(x, self.gate_up, self.down)


def _rotation(length: int, width: int, device: torch.device) -> Tensor:
    """Cosines and sines `[length, 1, width / 2, 2]`."""
    frequencies = ROTARY_BASE ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(length, device=device)[:, None, None] * frequencies
    return torch.view_as_real(torch.polar(torch.ones_like(angles), angles))


def _rotated(qkv: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
    if mlp.takes(qkv):
        return rotary.rotated(qkv, rotation)
    q, k, v = qkv.unbind(2)
    return _rotate(q, rotation), _rotate(k, rotation), v


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        # The compiler fuses no complex numbers.
        (real, imaginary), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
        turned = torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
    return turned.flatten(-2).to(x.dtype)
