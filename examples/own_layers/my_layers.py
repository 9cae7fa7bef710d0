"""A model that brings its own FP8 linear layer, with one scale per tensor."""

import torch
from torch import Tensor, nn


def through_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    x, largest = x.float(), torch.finfo(dtype).max
    amax = x.abs().amax()
    scale = torch.where(amax > 0, torch.full_like(amax, largest) / amax, 1.0).clamp(max=torch.finfo(torch.float32).max)
    return (x * scale).clamp(-largest, largest).to(dtype).float() / scale


class Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(
            cast_x := through_fp8(x, torch.float8_e4m3fn), cast := through_fp8(weight, torch.float8_e4m3fn)
        )
        with torch.autocast(x.device.type, enabled=False):
            return (cast_x @ cast.T).to(x.dtype)

    @staticmethod
    def backward(ctx, dy: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), dy = ctx.saved_tensors, through_fp8(dy, torch.float8_e5m2)
        return dy @ weight, dy.flatten(0, -2).T @ x.flatten(0, -2)


class MyLinear(nn.Linear):
    fp8 = False

    def forward(self, x: Tensor) -> Tensor:
        return Fp8Matmul.apply(x, self.weight) if self.fp8 else super().forward(x)


def use_fp8(model: nn.Module, recipe: object) -> None:
    """The hook: fp8gate passes a recipe to switch FP8 on, and None to switch it off."""
    for module in model.modules():
        if isinstance(module, MyLinear):
            module.fp8 = recipe is not None


def build(width: int) -> nn.Module:
    blocks = (nn.Sequential(nn.RMSNorm(width), MyLinear(width, width, bias=False), nn.GELU()) for _ in range(2))
    return nn.Sequential(nn.Embedding(256, width), *blocks, nn.Linear(width, 256))
