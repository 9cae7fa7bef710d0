"""Small healthy models and optimisers with the habits that a probe might mistake for faults."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fp8gate.conf.schema import Config
from fp8gate.conf.workload import CustomConfig, OwnLayersConfig
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.training.workload import next_token_loss

WIDTH, VOCABULARY = 32, 256
STEPS = 14
"""Of a healthy model's arms: enough for a second probe and the weights' movement."""


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, super().forward(x))  # type: ignore[no-untyped-call]


class LanguageModel(nn.Module):
    def __init__(self, *blocks: nn.Module, passes: int = 1) -> None:
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(*blocks)
        self.head, self.passes = nn.Linear(WIDTH, VOCABULARY), passes

    def forward(self, tokens: Tensor) -> Any:
        x = self.embedding(tokens)
        for _ in range(self.passes):
            x = self.blocks(x)
        return {"logits": self.head(x)}


def _mlp(*middle: nn.Module, norm: nn.Module | None = None, layer: type[nn.Linear] = nn.Linear) -> nn.Module:
    inner = middle or (nn.GELU(),)
    return Residual(norm or nn.LayerNorm(WIDTH), layer(WIDTH, 2 * WIDTH), *inner, layer(2 * WIDTH, WIDTH))


class _UsesWeightTwice(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + functional.linear(functional.gelu(self.up(input=x)), self.up.weight.T)


class _Lora(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, 16, bias=False), nn.Linear(16, WIDTH, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.base(x), self.b(self.a(x)))


class _OwnNoise(nn.Module):
    """Its generator and its count of calls are in no checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.size, self.generator, self.calls = nn.Parameter(torch.ones(2 * WIDTH)), torch.Generator().manual_seed(0), 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x + self.size * torch.randn(x.shape, generator=self.generator).to(x) / (10 + self.calls)


class _GroupRMSNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.unflatten(-1, (2, -1)), (WIDTH // 2,)).flatten(-2) * self.weight + self.bias


class _ByChannel(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, 1)).view_as(x)


class _Rounds(nn.Module):
    """Its gradient passes straight through the rounding."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2 * WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        return x + ((x * 8).round() / 8 - x).detach()


class _Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.relu().square()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return torch.mul(dy, 2 * ctx.saved_tensors[0].relu())


class _Recomputed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Any:
        def block(x: Tensor) -> Any:
            return x + self.down(_Squares.apply(self.up(x)))  # type: ignore[no-untyped-call]

        return checkpoint(block, x, use_reentrant=False)


def through_fp8(x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    """Under one scale, and back to FP32."""
    largest, amax = torch.finfo(dtype).max, x.float().abs().amax()
    scale = torch.where(amax > 0, torch.full_like(amax, largest) / amax, 1.0).clamp(max=torch.finfo(torch.float32).max)
    return (x.float() * scale).clamp(-largest, largest).to(dtype).float() / scale


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: "OwnLinear") -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        with torch.autocast(x.device.type, enabled=False):
            return through_fp8(x) @ through_fp8(weight).T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy = ctx.saved_tensors, through_fp8(dy, torch.float8_e5m2)
        return dy @ through_fp8(weight), ctx.layer.wgrad(dy.flatten(0, -2), x.flatten(0, -2)), None


class OwnLinear(nn.Linear):
    """A tensorwise FP8 layer as a team writes it."""

    in_fp8 = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.in_fp8:
            return super().forward(x)
        y: Tensor = _Products.apply(x, self.weight, self)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias

    def wgrad(self, cast_dy: Tensor, x: Tensor) -> Tensor:
        return cast_dy.T @ through_fp8(x)


def use_fp8(model: nn.Module, recipe: object) -> None:
    for module in model.modules():
        if isinstance(module, OwnLinear):
            module.in_fp8 = recipe is not None


def _tied() -> nn.Module:
    model = LanguageModel(_mlp())
    model.head.weight = model.embedding.weight
    nn.init.normal_(model.embedding.weight, std=0.1)
    return model


def _lora() -> nn.Module:
    model = LanguageModel(_Lora(), nn.GELU(), _Lora())
    model.embedding.requires_grad_(False)
    return model


def _compiled() -> nn.Module:
    model = LanguageModel(_mlp(layer=OwnLinear))
    model.blocks.compile(backend="aot_eager")
    return model


HEALTHY: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: LanguageModel(_mlp(), _mlp(nn.GELU(), nn.Dropout(0.1))),
    "penalty": lambda: LanguageModel(_mlp()),
    "tied": _tied,
    "weight-used-twice": lambda: LanguageModel(_UsesWeightTwice()),
    "called-twice": lambda: LanguageModel(_mlp(), passes=2),
    "lora": _lora,
    "in-place": lambda: LanguageModel(_mlp(nn.ReLU(inplace=True))),
    "own-noise": lambda: LanguageModel(_mlp(nn.GELU(), _OwnNoise())),
    "group-norm": lambda: LanguageModel(_mlp(norm=_GroupRMSNorm())),
    "batch-norm": lambda: LanguageModel(_mlp(norm=_ByChannel(WIDTH))),
    "straight-through": lambda: LanguageModel(_mlp(_Rounds())),
    "recomputed": lambda: LanguageModel(_Recomputed()),
    "tiny-loss": lambda: LanguageModel(_mlp()),
}
OWN_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "own": lambda: LanguageModel(_mlp(layer=OwnLinear), passes=2),
    "compiled": _compiled,
}
MODELS = HEALTHY | OWN_LAYERS


class AdamInFp8(torch.optim.AdamW):
    """Keeps the first moment, and the root of the second, in MXFP8."""

    def step(self, closure: Any = None) -> Any:
        loss = super().step(closure)
        for state in self.state.values():
            for key, power in (("exp_avg", 1), ("exp_avg_sq", 2)):
                stored = state[key].view(1, -1) ** (1 / power)
                state[key].copy_(quantise(stored, RECIPES["mxfp8"], "input").dequantise().view_as(state[key]) ** power)
        return loss


OPTIMISERS: dict[str, Callable[[Iterable[Tensor]], torch.optim.Optimizer]] = {
    "adamw": functools.partial(torch.optim.AdamW, lr=3e-3),
    "nesterov": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=1e-4),
    "amsgrad": functools.partial(torch.optim.Adam, lr=3e-3, amsgrad=True, weight_decay=1e-3),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=1e-3),
    "adam-in-fp8": functools.partial(AdamInFp8, lr=3e-3),
    "radam": functools.partial(torch.optim.RAdam, lr=3e-3),
    "adafactor": functools.partial(torch.optim.Adafactor, lr=1e-2),
}


def build_model(name: str) -> nn.Module:
    return MODELS[name]()


def build_optimiser(parameters: Iterable[Tensor], name: str) -> torch.optim.Optimizer:
    return OPTIMISERS[name](parameters)


def loss_of(model: nn.Module, tokens: Tensor, name: str) -> Tensor:
    loss = next_token_loss(model, tokens)
    if name == "penalty":
        return loss + 1e-3 * torch.stack([each.square().sum() for each in model.parameters()]).sum()
    return loss * 1e-9 if name == "tiny-loss" else loss


def with_workload(config: Config, model: str, optimiser: str) -> Config:
    """An empty name leaves the built-in part."""
    if model:
        call, loss = ({"_target_": f"{__name__}.{each}", "name": model} for each in ("build_model", "loss_of"))
        own = OwnLayersConfig(classes=(f"{__name__}.OwnLinear",), switch=f"{__name__}.use_fp8")
        config = replace(config, model=CustomConfig(kind="custom", call=call), loss=loss)
        config = replace(config, backend="auto", own_layers=own) if model in OWN_LAYERS else config
    if optimiser:
        config = replace(config, optimiser={"_target_": f"{__name__}.build_optimiser", "name": optimiser})
        config = replace(config, train=replace(config.train, steps=STEPS, sequence_length=32))
    return config
