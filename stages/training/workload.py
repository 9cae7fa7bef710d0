"""What is trained: the model, its data, its loss and its optimiser. The training loop knows nothing else of them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.conf.schema import Config, TrainConfig
from fp8gate.conf.workload import CustomConfig, HuggingFaceConfig, MoeConfig, OwnLayersConfig
from fp8gate.kernels.backends.own import OwnLayers
from fp8gate.stages.training import import_target
from fp8gate.stages.training.data.corpus import BYTE_VOCABULARY
from fp8gate.stages.training.data.sources import Source, open_source
from fp8gate.stages.training.linear_layers import replace_conv1d
from fp8gate.stages.training.models.hugging_face import load_model
from fp8gate.stages.training.models.llama import Llama
from fp8gate.stages.training.models.moe import MoeDecoder, Output
from fp8gate.validation.errors import CannotJudge

ADAM_BETAS = (0.9, 0.95)


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: Callable[[], nn.Module]
    """Called with the random generators seeded."""
    data: Source
    loss: Callable[[nn.Module, Any], Tensor]
    optimiser: Callable[[nn.Module], torch.optim.Optimizer]
    metrics: dict[str, Callable[[nn.Module], Any]]
    own_layers: OwnLayers | None

    @property
    def tokens_per_step(self) -> int:
        """Examples, where the data is not runs of tokens."""
        return self.data.batch_size * (self.data.sequence_length or 1)


def open_workload(config: Config, device: torch.device, data: Source | None = None) -> Workload:
    data = data or open_source(config)
    return Workload(
        model=functools.partial(_build, config, data.vocabulary, device),
        data=data,
        loss=import_target.bind("loss", config.loss) if config.loss else next_token_loss,
        optimiser=functools.partial(_optimiser, config),
        metrics={name: import_target.bind(f"metrics.{name}", metric.call) for name, metric in config.metrics.items()},
        own_layers=_own_layers(config.own_layers) if config.own_layers else None,
    )


def _build(config: Config, vocabulary: int | None, device: torch.device) -> nn.Module:
    if isinstance(config.model, HuggingFaceConfig):
        return replace_conv1d(load_model(config.model, vocabulary))
    if isinstance(config.model, CustomConfig):
        model = import_target.bind("model", config.model.call)()
        if not isinstance(model, nn.Module):
            raise CannotJudge(f"model: {config.model.call['_target_']} gave {type(model).__name__}, not a torch module")
        return replace_conv1d(model)
    with device:
        if isinstance(config.model, MoeConfig):
            return MoeDecoder(config.model, vocabulary or BYTE_VOCABULARY)
        return Llama(config.model, vocabulary or BYTE_VOCABULARY)


def next_token_loss(model: nn.Module, tokens: Any) -> Tensor:
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.ndim != 2:
        raise CannotJudge("the default loss takes a batch of tokens [rows, length]; name your own under `loss`")
    output = model(tokens[:, :-1])
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    logits = logits[0] if isinstance(logits, tuple | list) else logits
    if not isinstance(logits, Tensor):
        raise CannotJudge(
            f"the default loss finds no `logits` in the model's {type(output).__name__}; name your own under `loss`"
        )
    loss = nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
    return loss + output.balancing_loss if isinstance(output, Output) and model.training else loss


def _optimiser(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    if not config.optimiser:
        return _adamw(model, config.train)
    optimiser = import_target.bind("optimiser", config.optimiser)(model.parameters())
    if not isinstance(optimiser, torch.optim.Optimizer):
        raise CannotJudge(
            f"optimiser: {config.optimiser['_target_']} gave {type(optimiser).__name__}, not an optimiser"
        )
    return optimiser


def _adamw(model: nn.Module, train: TrainConfig) -> torch.optim.Optimizer:
    """With weight decay on matrices only."""
    groups = [
        {"params": [each for each in model.parameters() if each.ndim >= 2], "weight_decay": train.weight_decay},
        {"params": [each for each in model.parameters() if each.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=train.learning_rate, betas=ADAM_BETAS, fused=True)


def _own_layers(config: OwnLayersConfig) -> OwnLayers:
    classes = tuple(import_target.load("own_layers.classes", path) for path in config.classes)
    if not all(isinstance(cls, type) and issubclass(cls, nn.Module) for cls in classes):
        raise CannotJudge("own_layers.classes must name torch module classes")
    switch = import_target.load("own_layers.switch", config.switch)
    return OwnLayers(classes=classes, switch=switch, tensor_cores=config.tensor_cores, multiple=config.multiple)
