"""The FP8 forms of a served model: quantised here as `port` would, or read from an FP8 checkpoint."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.blocks import amax
from fp8gate.kernels.formats import FORMATS
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import WHOLE, Recipe
from fp8gate.stages.serving.checkpoint.activation_ranges import Calibration
from fp8gate.stages.serving.checkpoint.find_scales import Scaled, ScaledWeight, read_descales
from fp8gate.stages.serving.checkpoint.flavours import EXPONENTS_ONLY, in_flavour, shift, to_flavour
from fp8gate.stages.serving.checkpoint.quantising import quantise_weight, shared_amaxes, static_descale
from fp8gate.stages.serving.checkpoint.quantization_config import Scheme, groups_of
from fp8gate.stages.serving.checkpoint.reader import Checkpoint
from fp8gate.stages.serving.checkpoint.safetensors_io import Stored
from fp8gate.stages.serving.loading import match_names
from fp8gate.stages.serving.served_model import Dynamic, Fp8Layer, Served, Static, Variant, rounded
from fp8gate.validation.errors import CannotJudge

CACHE_SCALE = re.compile(
    r"(?P<attention>.*?)(\.attn|\.(k|v|qkv)_proj)?\.(?P<which>k|v|kv)(_scale|_cache\.scale|_proj\.output_scale)"
)


@dataclass(frozen=True, eq=False)
class Fp8Model:
    """In one flavour, on the CPU: what a checkpoint holds."""

    flavour: str
    weights: dict[str, Quantised]
    inputs: dict[str, float | Recipe | None]
    """By layer: a static descale, the recipe of a dynamic cast, or None for no cast."""
    cache: dict[str, float]
    others: dict[str, Tensor] = field(default_factory=dict)

    def variants(self, names: Sequence[str], cached: Sequence[str], device: torch.device) -> dict[str, Variant]:
        """`cached` names the model's keys and values. Without a descale of their own they get 1, as in vLLM."""
        variants = {}
        for flavour in dict.fromkeys(name.partition("_")[0] for name in names):
            factor, e4m3 = shift(self.flavour, flavour), in_flavour(FORMATS["e4m3"], flavour).name
            layers = {}
            for name, each in self.inputs.items():
                weight = to_flavour(self.weights[name], flavour)
                cast: Static | Dynamic | None = Static(each * factor, e4m3) if isinstance(each, float) else None
                if isinstance(each, Recipe):
                    cast = Dynamic(replace(each, flavour=flavour))
                layers[name] = Fp8Layer(Quantised(weight.data.to(device), weight.descale.to(device)), cast)
            cache = {name: Static(self.cache[name] * factor if name in self.cache else 1.0, e4m3) for name in cached}
            variants[flavour] = Variant(layers, {}, self.others)
            variants[f"{flavour}_kv"] = Variant(layers, cache, self.others)
        return {name: variants[name] for name in names}


def quantise_model(served: Served, layers: Sequence[str], scheme: Scheme, seen: Calibration) -> Fp8Model:
    masters = {name: served.layout.plain[name].weight for name in layers}
    amaxes = {name: float(amax(each)) for name, each in masters.items()}
    largest = shared_amaxes(amaxes) if scheme.weights == "tensor" else {}
    return Fp8Model(
        "ocp",
        {name: quantise_weight(each.cpu(), scheme, "ocp", largest.get(name)) for name, each in masters.items()},
        {name: static_descale(seen.input_amax(name), "ocp") if scheme.static else scheme.recipe for name in layers},
        {name: static_descale(value, "ocp") for name, value in seen.cache.items()},
    )


def read_model(served: Served, checkpoint: Checkpoint, scaled: Scaled, cached: Sequence[str]) -> Fp8Model:
    """Every tensor of the checkpoint is used, those outside FP8 too."""
    if checkpoint.config is not None and not checkpoint.quantization:
        raise CannotJudge(f"the config of {checkpoint.path} has no quantization_config, so loaders ignore its scales")
    aside = [*scaled.static, *scaled.zero_points, *(each.scale for each in scaled.weights.values())]
    state = served.model.state_dict(keep_vars=True)
    weights, inputs, others = {}, {}, {}
    for name, stored in match_names(served.model, checkpoint, {each.name for each in aside}).items():
        if (weight := scaled.weights.get(stored.name)) is None:
            values = rounded(stored.read()) if isinstance(state[name], nn.Parameter) else stored.read()
            if not torch.equal(values, state[name].to(values)):
                others[name] = values
        elif (layer := name.removesuffix(".weight")) in served.layout.plain:
            weights[layer] = Quantised(stored.read(), read_descales(weight.scale).float().view(weight.grid[1:]))
            inputs[layer] = _input_cast(weight, checkpoint.quantization)
        else:
            raise CannotJudge(f"{stored.name} is in FP8 but is not a plain linear layer's weight, so it cannot be run")
    return Fp8Model(scaled.flavour, weights, inputs, _cache_descales(scaled, cached), others)


def _input_cast(weight: ScaledWeight, quantization: Mapping[str, Any]) -> float | Recipe | None:
    """As vLLM reads the config."""
    declared = [group.get("input_activations") or {} for group in groups_of(quantization)]
    if any(each != declared[0] for each in declared):
        raise CannotJudge("the checkpoint's config groups cast their activations in different ways, which is not run")
    if declared and not declared[0]:
        return None
    said = quantization.get("activation_scheme")
    if declared:
        said = "dynamic" if declared[0].get("dynamic") else "static"
    if said == "static" and not weight.input_scale:
        raise CannotJudge(f"the config asks for static activations, but {weight.codes.name} has no input_scale")
    if said != "dynamic" and weight.input_scale:
        return _scalar(weight.input_scale)
    powers = weight.scale.dtype in EXPONENTS_ONLY or quantization.get("scale_fmt") == "ue8m0"
    rows = WHOLE if declared and declared[0].get("strategy") == "tensor" else 1
    return Recipe(name="served", block_rows=rows, block_k=weight.block[1], scale_rule="pow2" if powers else "exact")


def _cache_descales(scaled: Scaled, cached: Sequence[str]) -> dict[str, float]:
    descales: dict[str, float] = {}
    for stored in scaled.static if cached else ():
        if found := CACHE_SCALE.fullmatch(stored.name):
            # Both GPT-style models and vLLM call a module `attn`.
            attention = next(
                (each for each in (found["attention"], f"{found['attention']}.attn") if f"{each}.k" in cached), None
            )
            if attention is None:
                raise CannotJudge(f"the KV-cache scale {stored.name} belongs to no attention module of the model")
            descales |= {f"{attention}.{which}": _scalar(stored) for which in found["which"]}
    return descales


def _scalar(stored: Stored) -> float:
    if stored.count != 1:
        raise CannotJudge(f"{stored.name} holds {stored.count} scales; only one static scale per tensor can be run")
    return float(read_descales(stored))
