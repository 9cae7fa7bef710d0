"""A small diffusion transformer that learns to denoise 16 x 16 pictures of blobs."""

import math

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

SIDE, PATCH = 16, 4


def pictures(count: int, held_out: int) -> tuple[TensorDataset, TensorDataset]:
    """Two Gaussian blobs each, with values from -1 to 1."""
    random = torch.Generator().manual_seed(0)
    centres = SIDE * torch.rand(count + held_out, 2, 1, 2, generator=random)
    radii = 1.5 + 2 * torch.rand(count + held_out, 2, 1, generator=random)
    grid = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
    blobs = torch.exp(-(grid - centres).square().sum(-1) / (2 * radii**2)).amax(1)
    images = 2 * blobs.view(-1, 1, SIDE, SIDE) - 1
    return TensorDataset(images[:count]), TensorDataset(images[count:])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Denoiser(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.patch_embedding = nn.Linear(PATCH**2, width)
        self.time_embedding = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))
        self.position = nn.Parameter(0.2 * torch.randn((SIDE // PATCH) ** 2, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, PATCH**2)

    def forward(self, noisy: Tensor, time: Tensor) -> Tensor:
        patches = nn.functional.unfold(noisy, PATCH, stride=PATCH).mT
        x = self.patch_embedding(patches) + self.position + self.time_embedding(time.view(-1, 1, 1))
        for block in self.blocks:
            x = block(x)
        return nn.functional.fold(self.head(x).mT.float(), SIDE, PATCH, stride=PATCH)


def noise_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    """fp8gate seeds torch before each step, so both arms of a pair draw the same times and noise."""
    (images,) = batch
    time, noise = torch.rand(len(images), device=images.device), torch.randn_like(images)
    angle = (time * math.pi / 2).view(-1, 1, 1, 1)
    return nn.functional.mse_loss(model(angle.cos() * images + angle.sin() * noise, time), noise)
