"""What a flow finds on this machine, and the fingerprint under which an arm is kept."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from fp8gate.conf.schema import Config
from fp8gate.stages.training.kept_weights import keeps_weights
from fp8gate.validation.arms import ARM_SCHEMA, BASELINE, Request


@dataclass(frozen=True, kw_only=True)
class Setup:
    hardware: dict[str, str]
    versions: dict[str, str]
    variables: dict[str, str]
    code_digest: str
    data_digest: str
    workload_digest: str | None
    """Of the user's code and initial weights; None if the workload is built in."""
    parameters: int
    epochs: float | None
    """How often the longest arm goes through the training data."""
    backends: dict[str, str]
    """By recipe, the backend that runs it."""
    emulated: tuple[str, ...]
    """The recipes that run without FP8 hardware."""
    engine: dict[str, Any] | None = None
    """DeepSpeed's settings, with the user's file read in."""

    def backend_label(self, recipe: str) -> str:
        name = self.backends[recipe]
        return f"{name} (emulated)" if recipe in self.emulated and name != "emulated" else name


def inputs_of(request: Request, config: Config, setup: Setup) -> dict[str, Any]:
    """All that can change an arm. A baseline's leave out the recipes, so that they all share it."""
    inputs = {
        "schema": ARM_SCHEMA,
        "request": asdict(request),
        "engine": setup.engine or asdict(config.engine),
        "model": asdict(config.model),
        "workload": {key: value for key, value in asdict(config).items() if key in ("loss", "optimiser", "own_layers")},
        "data": {key: value for key, value in asdict(config.data).items() if key != "path"},
        "metrics": {name: metric.call for name, metric in config.metrics.items()},
        "workload_digest": setup.workload_digest,
        "train": asdict(replace(config.train, steps=request.steps)),
        "probes": asdict(config.probes),
        **{key: getattr(setup, key) for key in ("hardware", "versions", "variables", "code_digest", "data_digest")},
    }
    if request.variant:
        inputs |= config.stability.inputs_of(request.variant)
    if request.precision == BASELINE:
        return inputs
    recipe = asdict(config.recipe[request.precision])
    return inputs | {"recipe": recipe, "backend": setup.backends[request.precision], "layers": asdict(config.layers)}


def folder_name(request: Request, config: Config, setup: Setup) -> str:
    fingerprint = hashlib.sha256(json.dumps(inputs_of(request, config, setup), sort_keys=True).encode()).hexdigest()
    return f"{request.precision}-seed{request.seed}-{fingerprint[:24]}" + "-weights" * keeps_weights(config, request)
