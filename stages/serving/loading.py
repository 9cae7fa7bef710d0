"""Putting a checkpoint's tensors into a model, with none left over and none missing."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from fp8gate.stages.serving.checkpoint.find_scales import NOT_SCALES, find_scales
from fp8gate.stages.serving.checkpoint.reader import CONFIG, Checkpoint
from fp8gate.stages.serving.checkpoint.safetensors_io import Stored
from fp8gate.stages.serving.checkpoint.stacked_experts import in_model, unstack_experts
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.report.diff import flatten

UNUSED = ("._extra_state", ".rotary_emb.inv_freq", "_zero_point", *NOT_SCALES)
"""What checkpoints hold that no model needs from them."""
NO_EFFECT = (
    "quantization_config",
    "compression_config",
    "dtype",
    "use_cache",
    "architectures",
    "_version",
    "_token_id",
)
"""Endings of the keys of a Hugging Face config that cannot change the logits."""


def match_names(model: nn.Module, checkpoint: Checkpoint, aside: Collection[str] = ()) -> dict[str, Stored]:
    """The checkpoint's tensors by the model's names for them."""
    _require_same_config(model, checkpoint)
    state = {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    prefix, matched = getattr(model, "base_model_prefix", ""), {}
    advice = "`model` must be the one that it was saved from"
    for name, stored in checkpoint.tensors.items():
        own = next((each for each in (name, in_model(name)) if each in state), f"{prefix}.{name}")
        if name in aside or (own not in state and name.endswith(UNUSED)):
            continue
        if own not in state:
            raise CannotJudge(f"{checkpoint.path} holds {name}, which the model lacks; {advice}")
        if stored.shape != state[own].shape:
            shapes = f"{list(stored.shape)} in {checkpoint.path} and {list(state[own].shape)} in the model"
            raise CannotJudge(f"{name} is {shapes}; {advice}")
        matched[own] = stored
    covered = {id(state[name]) for name in matched}
    if missing := next((name for name, each in state.items() if id(each) not in covered), None):
        raise CannotJudge(f"{checkpoint.path} lacks {missing}; {advice}")
    return matched


@torch.no_grad()
def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    if find_scales(checkpoint):
        raise CannotJudge(f"{checkpoint.path} is in FP8, but the baseline must be BF16")
    if not any(name.endswith("experts.down_proj") for name in checkpoint.tensors):
        unstack_experts(model)
    state = model.state_dict()
    for name, stored in match_names(model, checkpoint).items():
        state[name].copy_(stored.read())


def _require_same_config(model: nn.Module, checkpoint: Checkpoint) -> None:
    """A server builds the model from the checkpoint's config, so a change there would go unjudged."""
    own = getattr(model, "config", None)
    if checkpoint.config is None or own is None or not hasattr(own, "get_text_config"):
        return
    both = own.to_dict(), type(own).from_dict(dict(checkpoint.config)).to_dict()
    shared = {key for key in both[0].keys() & both[1].keys() if not key.endswith(NO_EFFECT)}
    ours, theirs = (dict(flatten({key: each[key] for key in shared})) for each in both)
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key) and "._" not in f".{key}" and not key.endswith(NO_EFFECT):
            values = f"{theirs.get(key)!r} in {checkpoint.path / CONFIG} but {ours.get(key)!r} in the model"
            raise CannotJudge(f"{key} is {values}")
