"""Faults in FP8 attention, which `check-attention` must catch."""

import torch
from torch import Tensor

from fp8gate.conf.schema import Config
from fp8gate.kernels.attention.emulated import EmulatedAttention
from fp8gate.kernels.blocks import amax
from fp8gate.kernels.formats import decode, encode, format_named
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.attention.check import check_attention
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding


class LosesMass(EmulatedAttention):
    """Casts the probabilities without a scale."""

    def cast(self, name: str, *tensors: Tensor) -> list[Tensor]:
        target = self.recipe.format("input")
        return [decode(encode(tensors[0], target), target)] if name == "p" else super().cast(name, *tensors)


class ForgetsDescale(EmulatedAttention):
    gradient = 0
    """Of the queries, the keys or the values."""

    def cast(self, name: str, *tensors: Tensor) -> list[Tensor]:
        values = super().cast(name, *tensors)
        if name == "dqkv":
            largest = format_named(self.recipe.format("gradient")).largest
            values[self.gradient] *= largest / max(float(amax(each)) for each in tensors)
        return values


class ForgetsKeysDescale(ForgetsDescale):
    gradient = 1


class ForgetsValuesDescale(ForgetsDescale):
    gradient = 2


class ShowsNextKey(EmulatedAttention):
    """Only at the edge of each tile of 128 queries."""

    def hidden(self, logits: Tensor) -> Tensor:
        mask = super().hidden(logits)
        mask.diagonal(1)[127::128] = False
        return mask


def checked(part: type[EmulatedAttention], config: Config, seed: int) -> list[Finding]:
    recipe = config.recipe[config.recipes[0]]
    subject = Subject(target=part.__name__, recipe=recipe, device=torch.device("cpu"), accumulations={})
    report = check_attention(part(recipe), subject, seed=seed)
    if report.errors:
        raise CannotJudge(report.errors[0])
    return report.findings


def healthy(config: Config, seed: int) -> list[Finding]:
    return checked(EmulatedAttention, config, seed)
