"""What `bench step` times: a Llama-style block without rotary embeddings, or a whole decoder of such blocks."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8gate.conf.decoder import Decoder
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.swiglu import swiglu_mlp
from fp8gate.stages.training.models.llama import INITIAL_SD, NORM_EPSILON

WRITE_RESIDUAL = ("out.weight", "down.weight", "proj.weight", "fc2_weight")
"""In `Block` and in te.TransformerLayer."""


class Block(nn.Module):
    def __init__(self, shape: Decoder) -> None:
        super().__init__()
        self.heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.fuses_swiglu = False
        self.attention_norm, self.mlp_norm = Norm(shape.width), Norm(shape.width)
        self.qkv, self.out = _linear(shape.width, shape.qkv_width), _linear(shape.width, shape.width)
        self.gate_up, self.down = _linear(shape.width, 2 * shape.ffn_width), _linear(shape.ffn_width, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        by_head = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(self.heads), -1))
        q, k, v = (each.transpose(1, 2) for each in by_head.split(self.heads, dim=2))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        stream: Tensor = x + self.out(attended.transpose(1, 2).flatten(2))
        if self.fuses_swiglu:
            return stream + swiglu_mlp(self.mlp_norm(stream), self.gate_up, self.down)
        gate, up = self.gate_up(self.mlp_norm(stream)).chunk(2, dim=-1)
        y: Tensor = stream + self.down(functional.silu(gate) * up)
        return y


class Norm(nn.Module):
    """RMSNorm in its input's type, with FP32 sums. Autocast would widen the whole residual stream."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return functional.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), NORM_EPSILON)


class Whole(nn.Module):
    """From tokens to their summed loss. A mean's gradients would vanish in delayed scaling's unprimed first steps."""

    def __init__(self, shape: Decoder, block: Callable[[Decoder], nn.Module], activations: torch.dtype) -> None:
        super().__init__()
        self.activations = activations
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.Sequential(*(block(shape) for _ in range(shape.layers)))
        self.norm, self.head = Norm(shape.width), _linear(shape.width, shape.vocabulary)
        # As in Llama. Otherwise rounding errors grow from layer to layer, and hide whether the gradients are right.
        for name, weight in self.blocks.named_parameters():
            if name.endswith(WRITE_RESIDUAL):
                nn.init.normal_(weight, std=INITIAL_SD / math.sqrt(2 * shape.layers))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.embedding(tokens[:, :-1]).to(self.activations))
        return loss_of(self.head(self.norm(x)).float().flatten(0, 1), tokens[:, 1:].flatten())


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits, targets, reduction="sum")


def updater(parameters: list[nn.Parameter]) -> Callable[[], None]:
    """Clipping and fused AdamW, at a rate of zero so that every contender meets the same weights."""
    optimiser = torch.optim.AdamW(parameters, lr=0.0, fused=True)

    def update() -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()

    return update


def transformer_engine_block(shape: Decoder) -> nn.Module:
    """The same arithmetic in Transformer Engine's own fused modules."""
    from transformer_engine.pytorch import TransformerLayer

    def initialise(weight: Tensor) -> None:
        nn.init.normal_(weight, std=INITIAL_SD)

    layer: nn.Module = TransformerLayer(
        shape.width,
        shape.ffn_width,
        shape.heads,
        num_gqa_groups=shape.kv_heads,
        layernorm_epsilon=NORM_EPSILON,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method=initialise,
        output_layer_init_method=initialise,
        self_attn_mask_type="causal",
        fuse_qkv_params=True,
        bias=False,
        activation="swiglu",
        normalization="RMSNorm",
        attn_input_format="bshd",
    )
    return layer


def twin(model: nn.Module, backend: Backend | None, *, fuses_swiglu: bool, compiled: bool) -> nn.Module:
    """Another model over the very same parameters, with the backend's layers in each `Block`."""
    other = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    for block in (each for each in list(other.modules()) if isinstance(each, Block)):
        block.fuses_swiglu = fuses_swiglu
        for name, master in list(block.named_children()):
            if backend and isinstance(master, nn.Linear):
                block.set_submodule(name, backend.linear(master))
        if compiled:
            block.compile(fullgraph=True, dynamic=False)
    return other


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=INITIAL_SD)
    return layer
