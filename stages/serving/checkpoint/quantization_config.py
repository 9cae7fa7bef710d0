"""The `quantization_config` that vLLM and transformers read, and the names of the scales under it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8gate.conf.serving import Weights
from fp8gate.kernels.recipes import WHOLE, Recipe
from fp8gate.stages.serving.checkpoint.stacked_experts import in_model
from fp8gate.validation.errors import CannotJudge

BLOCK = 128
BLOCKS = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "block": (BLOCK, BLOCK)}
METHODS = ("fp8", "mxfp8", "compressed-tensors", "fbgemm_fp8", "modelopt", "quark")
FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
STATIC = FP8 | {"strategy": "tensor", "dynamic": False}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How a BF16 model is quantised."""

    weights: Weights
    static: bool = False
    """Whether the activations have calibrated scales. If not, each token gets its own."""
    kv_cache: bool = False

    @property
    def recipe(self) -> Recipe:
        """In OCP. A row of an input is a token."""
        rows, k = BLOCKS[self.weights]
        return Recipe(name=self.weights, block_rows=1, weight_block_rows=rows, block_k=k)

    def __str__(self) -> str:
        return f"weights per {self.weights}, {'static' if self.static else 'dynamic'} activations"


def fp8_config(ignored: list[str]) -> dict[str, Any]:
    """DeepSeek's layout, with `weight_scale_inv`. vLLM and transformers each have their own key for `ignored`."""
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": ignored,
        "modules_to_not_convert": ignored,
    }


def compressed_tensors_config(scheme: Scheme, ignored: list[str]) -> dict[str, Any]:
    """The layout with `weight_scale` and `input_scale`."""
    weights = FP8 | {"strategy": scheme.weights, "dynamic": False}
    inputs = STATIC if scheme.static else FP8 | {"strategy": "token", "dynamic": True}
    if scheme.weights == "block":
        weights["block_structure"] = [BLOCK, BLOCK]
        inputs |= {"strategy": "group", "group_size": BLOCK}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "kv_cache_scheme": STATIC if scheme.kv_cache else None,
        "ignore": ignored,
    }


def groups_of(quantization: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = quantization.get("config_groups")
    return [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []


def require_fp8(quantization: Mapping[str, Any], where: Path) -> None:
    if (method := quantization.get("quant_method", METHODS[0])) not in METHODS:
        raise CannotJudge(f"{where} is quantised with {method}, not to FP8; start from the BF16 checkpoint")
    for each in _arguments(quantization):
        if not isinstance(each, dict):
            raise CannotJudge(f"the quantization_config of {where} has {each!r} where a JSON object belongs")
        if (kind := (each.get("type", "int"), each.get("num_bits", 8))) != ("float", 8):
            raise CannotJudge(f"{where} is quantised to {kind[0]}{kind[1]} in places; only FP8 is read")


def declared_blocks(quantization: Mapping[str, Any]) -> set[tuple[int, int]]:
    found = [quantization.get("weight_block_size")]
    for group in groups_of(quantization):
        weights = group.get("weights") or {}
        found += [weights.get("block_structure"), weights.get("group_size") and [1, weights["group_size"]]]
    for each in filter(None, found):
        if not (isinstance(each, list) and len(each) == 2 and all(type(side) is int for side in each)):
            raise CannotJudge(f"the quantization_config gives {each!r} as a block; expected two whole numbers")
    return {(each[0], each[1]) for each in found if each}


def is_ignored(quantization: Mapping[str, Any], layer: str) -> bool | None:
    """Whether loaders take the layer for BF16. None where they differ, or the config does not plainly say."""
    method = quantization.get("quant_method")
    if method != "fp8" and [each.get("targets") for each in groups_of(quantization)] != [["Linear"]]:
        return None
    keys = ("ignored_layers", "modules_to_not_convert") if method == "fp8" else ("ignore",)
    entries = [str(each) for key in keys for each in quantization.get(key) or ()]
    if layer in (*entries, *map(in_model, entries)) or any(
        re.match(each[3:], layer) for each in entries if each.startswith("re:")
    ):
        return True
    # Loaders also match prefixes, suffixes, wildcards and classes, each in its own way.
    vague = (each for each in entries if not each.startswith("re:"))
    return None if any(each in layer or "*" in each or each[:1].isupper() for each in vague) else False


def _arguments(quantization: Mapping[str, Any]) -> Iterator[Any]:
    found = [group.get(key) for group in groups_of(quantization) for key in ("weights", "input_activations")]
    return (each for each in (*found, quantization.get("kv_cache_scheme")) if each is not None)
