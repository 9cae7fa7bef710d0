"""From BF16 to FP8, alike for a checkpoint on disk and a model in memory.

Values are cast to OCP E4M3 and then shifted, so both flavours hold the same ones and port either way without loss.
FNUZ therefore uses its range up to 224, as vLLM does, and not 240.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.scales import scale_for
from fp8gate.stages.serving.checkpoint.flavours import shift, to_flavour
from fp8gate.stages.serving.checkpoint.quantization_config import Scheme

FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("wq_a", "wkv", "wgate"),
    ("key_proj", "value_proj"),
)
"""Layers that vLLM joins into one GEMM, if they have the same parent."""
PER_TENSOR = Scheme(weights="tensor").recipe


def group_of(layer: str) -> str:
    """The same name for layers that are served as one. Experts share a grouped GEMM, but not their scales."""
    parent, _, leaf = layer.rpartition(".")
    return next((f"{parent}.{group[0]}" for group in FUSED if leaf in group), layer)


def whole_groups(selected: Iterable[str], left_out: Iterable[str]) -> list[str]:
    """vLLM refuses a fused layer that is only partly in FP8."""
    broken = set(map(group_of, left_out))
    return [name for name in selected if group_of(name) not in broken]


def shared_amaxes(amaxes: Mapping[str, float]) -> dict[str, float]:
    """A fused layer has one scale. Given several, vLLM would round the weights a second time to the largest."""
    largest: dict[str, float] = {}
    for name, value in amaxes.items():
        largest[group_of(name)] = max(value, largest.get(group_of(name), 0.0))
    return {name: largest[group_of(name)] for name in amaxes}


def quantise_weight(rows: Tensor, scheme: Scheme, flavour: str, amax: float | None) -> Quantised:
    """Whole rows of blocks. `amax` is that of the whole tensor, where it has one scale."""
    scale = None if amax is None else _scale(amax).view(1, 1)
    return to_flavour(quantise(rows, scheme.recipe, "weight", scale), flavour)


def static_descale(amax: float, flavour: str) -> float:
    """The one that just avoids clipping what calibration saw."""
    return float(_scale(amax).reciprocal()) * shift("ocp", flavour)


def _scale(amax: float) -> Tensor:
    return scale_for(torch.tensor(amax, dtype=torch.float32), PER_TENSOR, "weight")
