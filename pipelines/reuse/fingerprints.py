"""When two flows, or two of their jobs, count as the same. An arm's own fingerprint is in `arm_fingerprints`."""

import platform
from dataclasses import asdict
from typing import Any

from fp8gate.conf.schema import Config
from fp8gate.pipelines.reuse.arm_fingerprints import inputs_of
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import BASELINE, Request
from fp8gate.validation.digests import digest


def of_flow(config: Config, setup: Setup) -> str:
    return digest([asdict(config) | {"workers": None, "cluster": None}, asdict(setup)])


def of_workload(config: Config, setup: Setup) -> str:
    """Baselines of one workload should end alike, whichever code trained them."""
    inputs = _arm(BASELINE, config, setup)
    kept = ("engine", "model", "workload", "data", "train", "data_digest")
    return digest([{key: inputs[key] for key in kept}, setup.hardware["device"]])


def of_trials(config: Config, setup: Setup) -> dict[str, str]:
    """By precision. Probes change no bit of a run, so their settings start no new trial."""
    return {name: digest(_arm(name, config, setup) | {"probes": None}) for name in (BASELINE, *config.recipes)}


def of_job(name: str, recipes: list[str], config: Config, setup: Setup) -> str:
    """All settings count but those known not to matter, so that a new setting cannot leave a result stale."""
    settings = asdict(config) | dict.fromkeys(("profile", "stages", "workers", "cluster", "recipes"))
    settings |= {"parity": config.parity.planned_seeds[0], "recipe": [asdict(config.recipe[each]) for each in recipes]}
    found = asdict(setup) | {"backends": [setup.backend_label(each) for each in recipes], "emulated": None}
    # Two machines with the same card need not be as fast, or as sound.
    return digest([name, settings, found, platform.node()])


def _arm(precision: str, config: Config, setup: Setup) -> dict[str, Any]:
    return inputs_of(Request(precision, 0, config.train.steps), config, setup)
