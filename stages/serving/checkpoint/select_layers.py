"""Which tensors of a BF16 checkpoint are the weights of linear layers that servers run in FP8."""

import importlib.util
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from fp8gate.stages.serving.checkpoint.quantising import whole_groups
from fp8gate.stages.serving.checkpoint.reader import Checkpoint
from fp8gate.validation.errors import CannotJudge

WIDE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
HEAD = "lm_head"
STAY_WIDE = (
    *("*head", "output", "score", "classifier"),
    *("*embed*", "*_emb", "emb", "*wte", "*wpe", "shared", "*relative_attention_bias"),
    *("*router*", "*.gate", "*expert_gate", "*norm*"),
    *("*vision*", "*visual*", "*audio_tower*", "*projector*"),
    *("*.eh_proj", "*.mtp_linear_proj*", "*.mtp_layers.*.input_proj"),
)
"""Output heads, embeddings, routers, encoders of other media, and multi-token prediction's inputs, which vLLM cannot
load in FP8."""


@dataclass(frozen=True)
class Selection:
    layers: list[str]
    ignored: list[str]
    """The layers that a loader must not take for FP8."""


def select_layers(checkpoint: Checkpoint, exclude: Sequence[str] = ()) -> Selection:
    """By name, and by the class of each module where transformers knows the model."""
    wide = {name: each for name, each in checkpoint.tensors.items() if each.dtype in WIDE and each.count}
    matrices = [
        name.removesuffix(".weight") for name, each in wide.items() if name.endswith(".weight") and len(each.shape) == 2
    ]
    for pattern in exclude:
        if not any(fnmatchcase(name, pattern) for name in matrices):
            like = f", such as {matrices[-1]}" if matrices else ""
            raise CannotJudge(f"--exclude {pattern} matches no layer; patterns match whole names{like}")
    modules, head = _modules(checkpoint)
    if (checkpoint.config or {}).get("model_type") in ("gpt2", "openai-gpt", "imagegpt"):
        raise CannotJudge(
            f"{checkpoint.path} keeps its weights transposed in Conv1D layers, which transformers cannot load in FP8"
        )
    left_out = {
        name
        for name in matrices
        if any(fnmatchcase(name, pattern) for pattern in (*STAY_WIDE, *exclude))
        or name == head
        or (name in modules and not isinstance(modules[name], nn.Linear))
    }
    layers = whole_groups((name for name in matrices if name not in left_out), left_out)
    if not layers:
        raise CannotJudge(f"{checkpoint.path} has nothing to quantise: no matrix NAME.weight that is not excluded")
    stacked = [name.rpartition(".")[0] for name, each in wide.items() if len(each.shape) == 3 and "experts" in name]
    # A head that is tied to the embedding is not in the checkpoint.
    return Selection(layers, sorted({*matrices, *stacked, head} - set(layers)))


def _modules(checkpoint: Checkpoint) -> tuple[dict[str, nn.Module], str]:
    """The model's modules without their weights, also as its base model names them, and the name of its head."""
    if not (checkpoint.config and "model_type" in checkpoint.config and importlib.util.find_spec("transformers")):
        return {}, HEAD
    transformers = importlib.import_module("transformers")
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            config = transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False)
            named = getattr(transformers, config.architectures[0]) if config.architectures else None
            model = named(config) if named else transformers.AutoModelForCausalLM.from_config(config)
    except Exception:
        # Its own code, or an architecture newer than transformers: the names must do.
        return {}, HEAD
    head = next((name for name, each in model.named_modules() if each is model.get_output_embeddings()), HEAD)
    return dict(model.base_model.named_modules()) | dict(model.named_modules()), head
