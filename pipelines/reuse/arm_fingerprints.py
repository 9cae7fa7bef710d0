"""The fingerprint under which an arm is kept."""

from dataclasses import asdict, replace
from typing import Any

from fp8gate.conf.command import FORK_PLACEHOLDERS
from fp8gate.conf.schema import Config
from fp8gate.stages.training.kept_weights import keeps_weights
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import ARM_SCHEMA, BASELINE, Request
from fp8gate.validation.digests import digest


def inputs_of(request: Request, config: Config, setup: Setup) -> dict[str, Any]:
    """All that can change an arm. A baseline's leave out the recipes, so that they all share it."""
    engine = asdict(config.engine)
    inputs = {
        "schema": ARM_SCHEMA,
        "request": asdict(request),
        "engine": setup.engine or {key: value for key, value in engine.items() if key not in FORK_PLACEHOLDERS},
        "model": asdict(config.model),
        "workload": {key: value for key, value in asdict(config).items() if key in ("loss", "optimiser", "own_layers")},
        "data": {key: value for key, value in asdict(config.data).items() if key != "path"},
        "metrics": {name: metric.call for name, metric in config.metrics.items()},
        "workload_digest": setup.workload_digest,
        "train": asdict(replace(config.train, steps=request.steps)),
        "probes": asdict(config.probes),
        **{key: getattr(setup, key) for key in ("hardware", "versions", "variables", "code_digest", "data_digest")},
    }
    if request.fork:
        inputs["forking"] = [engine.get(key) for key in FORK_PLACEHOLDERS]
    elif request.variant:
        inputs |= config.stability.inputs_of(request.variant)
    if request.precision == BASELINE:
        return inputs
    recipe = asdict(config.recipe[request.precision])
    return inputs | {"recipe": recipe, "backend": setup.backends[request.precision], "layers": asdict(config.layers)}


def folder_name(request: Request, config: Config, setup: Setup) -> str:
    fingerprint = digest(inputs_of(request, config, setup))
    return f"{request.precision}-seed{request.seed}-{fingerprint}" + "-weights" * keeps_weights(config, request)
