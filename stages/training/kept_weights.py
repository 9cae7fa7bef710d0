"""The weights that an arm keeps for the serving stage. The flow's own process reads this, so torch is not imported."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fp8gate.conf.workload import HuggingFaceConfig
from fp8gate.validation.arms import BASELINE, Request
from fp8gate.validation.stage_names import SERVING, TRAINING_STAGES

if TYPE_CHECKING:
    from fp8gate.conf.schema import Config

WEIGHTS_FILE = "weights.safetensors"


def serves_trained(config: "Config") -> bool:
    """False for a given checkpoint, and for a pretrained model that no other stage trains."""
    if SERVING not in config.stages or config.serving.checkpoint:
        return False
    pretrained = isinstance(config.model, HuggingFaceConfig) and config.model.pretrained
    return not pretrained or not TRAINING_STAGES.isdisjoint(config.stages)


def served_arm(config: "Config", recipe: str) -> Request:
    return Request(recipe, config.parity.planned_seeds[0], config.train.steps)


def keeps_weights(config: "Config", request: Request) -> bool:
    return serves_trained(config) and request.precision != BASELINE and request == served_arm(config, request.precision)


def save_weights(state: Mapping[str, Any], folder: Path) -> None:
    """`state` is the whole model's state dict, read while it runs in BF16."""
    from safetensors.torch import save_file
    from torch import Tensor

    # Tied weights are stored under each of their names, so each needs memory of its own.
    tensors = {
        name: each.detach().to("cpu", copy=True).contiguous()
        for name, each in state.items()
        if isinstance(each, Tensor)
    }
    save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
