"""FP8 layers as a user might write them, sharing no code with fp8gate and differing from it wherever they may."""

import sys

import torch
from torch import nn
from torch.nn.functional import pad

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Gemms(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.amaxes = layer, [layer.amax(x, 0), layer.amax(weight, 1)]
        return layer.cast(x, 0, ctx.amaxes[0]) @ layer.cast(weight, 1, ctx.amaxes[1]).T

    @staticmethod
    def backward(ctx, dy):
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        amax = layer.amax(dy, 2)
        dx = layer.cast(dy, 2, amax) @ layer.cast(weight.T, 1, ctx.amaxes[1]).T
        return dx, layer.cast(dy.T, 2, amax) @ layer.cast(x.T, 0, ctx.amaxes[0]).T, None


class Tensorwise(nn.Linear):
    """Divides by a descale, where fp8gate multiplies by a scale. Roles are 0 input, 1 weight and 2 gradient."""

    formats = (E4M3, E4M3, E5M2)
    floor = 0.0

    def forward(self, x):
        return Gemms.apply(x.flatten(0, -2), self.weight, self).unflatten(0, x.shape[:-1])

    def amax(self, x, role):
        return x.detach().abs().max()

    def descale(self, amax, largest):
        return amax / largest

    def cast(self, x, role, amax):
        largest = torch.finfo(self.formats[role]).max
        descale = torch.where(amax > 0, self.descale(amax.clamp(min=self.floor), largest), 1.0)
        return (x / descale).clamp(-largest, largest).to(self.formats[role]).float() * descale


class Delayed(Tensorwise):
    """Advances in the forward pass, as Transformer Engine does."""

    length = 1024

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("history", torch.zeros(3, self.length))

    def amax(self, x, role):
        earlier, own = self.history[role].max(), super().amax(x, role)
        if self.training and own.isfinite():
            self.history[role] = torch.cat([self.history[role, 1:], own[None]])
        return earlier


class Blockwise(Tensorwise):
    formats = (E4M3, E4M3, E4M3)
    blocks = ((1, 128), (128, 128), (1, 128))

    def descale(self, amax, largest):
        return torch.exp2(torch.ceil(torch.log2(amax / largest)))

    def cast(self, x, role, amax):
        (rows, k), (height, width) = x.shape, self.blocks[role]
        tiles = pad(x, (0, -k % width, 0, -rows % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
        tiles = super().cast(tiles, role, tiles.abs().amax((1, 3), keepdim=True))
        return tiles.flatten(2).flatten(0, 1)[:rows, :k]


class Mxfp8(Blockwise):
    blocks = ((1, 32),) * 3


class Rowwise(Blockwise):
    floor = 1e-12

    def cast(self, x, role, amax):
        return Tensorwise.cast(self, x, role, x.abs().amax(1, keepdim=True))


class DeepGemm(Blockwise):
    """Blockwise with FP32 scales and a floor: right only if both are declared."""

    floor = 1e-4
    descale = Tensorwise.descale


class Floored(Tensorwise):
    floor = 1e-4


class TransposesBlocks(Blockwise):
    def cast(self, x, role, amax):
        return super().cast(x, role, amax) if x.stride(1) == 1 else super().cast(x.T, role, amax).T


class NeverForgets(Delayed):
    length = 4096


class LearnsFromEvaluation(Delayed):
    def train(self, mode=True):
        return self


class ForgetsOnResume(Delayed):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("history", self.history, persistent=False)


class Exits(Tensorwise):
    def forward(self, x):
        sys.exit(0)
