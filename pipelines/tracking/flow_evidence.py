"""What a flow records of itself for the gate."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import pairwise

from fp8gate.conf.command import CommandConfig
from fp8gate.conf.schema import Config
from fp8gate.conf.workload import CustomConfig, HuggingFaceConfig
from fp8gate.kernels.recipes import RECIPES, Recipe
from fp8gate.pipelines.reuse import fingerprints
from fp8gate.pipelines.runtime.git import Revision
from fp8gate.stages.convergence.design import uses_forks
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, Arm, Request
from fp8gate.validation.credentials import redact
from fp8gate.validation.digests import digest
from fp8gate.validation.findings import Finding
from fp8gate.validation.gate.evidence import Evidence

LONGEST_NAME = 120
RECORDED_BASELINES = 32
"""Seeds whose baseline's loss goes into the evidence, which must fit into one MLflow tag."""


def planned(config: Config, setup: Setup, revision: Revision, config_file: str | None = None) -> Evidence:
    """What is known before any work."""
    parity, steps = config.parity, config.train.steps
    warmup = config.train.bf16_steps if getattr(config.engine, "has_warmup", True) else 0
    # Whatever own_layers.tensor_cores says.
    on_a_cpu = config.engine.built_in_loop and setup.hardware["device"] == "cpu"
    forks = list(parity.forks) if uses_forks(config) else []
    return Evidence(
        profile=config.profile,
        commit=revision.commit,
        tree=revision.tree,
        dirty=revision.dirty,
        folder=revision.folder,
        config_file=config_file,
        model=describe_model(config),
        attested=config.engine.built_in_loop,
        margin=parity.margin,
        least_progress=parity.least_progress,
        held_out_tokens=setup.held_out_tokens,
        held_out_examples=setup.held_out_examples,
        fp8_step_share=round(1 - warmup / steps, 4),
        probes=_probes(warmup + 1, steps, config.probes.interval),
        altered={name: fields for name in config.recipes if (fields := _departures(config.recipe[name]))},
        steps=steps,
        long_steps=config.stability.long_steps,
        pairs=parity.planned_looks[0],
        forks=forks,
        parameters=setup.parameters,
        backends=setup.backends,
        emulated=list(config.recipes if on_a_cpu else setup.emulated),
        engine=config.engine.kind,
        versions=setup.versions,
        hardware=setup.hardware,
        data_digest=setup.data_digest,
        workload=fingerprints.of_workload(config, setup),
        fingerprint=fingerprints.of_flow(config, setup),
        trials=fingerprints.of_trials(config, setup),
        asked=digest([parity.planned_seeds, parity.planned_looks, parity.margin, *forks]),
        seeds=list(parity.planned_seeds),
        looks=list(parity.planned_looks),
    )


def describe_model(config: Config) -> str:
    if isinstance(config.engine, CommandConfig):
        command = config.engine.command
        line = command if isinstance(command, str) else " ".join(map(str, command or ()))
        return f"the trainer `{textwrap.shorten(redact(line), LONGEST_NAME, placeholder=' ...')}`"
    if isinstance(config.model, CustomConfig):
        return f"the model {config.model.call['_target_'][:LONGEST_NAME]}"
    if isinstance(config.model, HuggingFaceConfig):
        return f"the Hugging Face model {str(config.model.name)[-LONGEST_NAME:]}"
    return f"fp8gate's built-in {config.model.kind} model, not one of yours"


def _probes(first: int, last: int, interval: int) -> int:
    """How many evenly spaced probes would leave the same longest gap, so that two side by side count as one."""
    regular = range(interval * (first // interval + 1), last, interval)
    longest = max(later - earlier for earlier, later in pairwise([first, *regular[:2]] if regular else [first, last]))
    longest = max(longest, last - regular[-1]) if regular else longest
    return 1 + round((last - first) / max(longest, 1))


def _departures(recipe: Recipe) -> list[str]:
    """The fields that differ from the standard recipe of the same name. The flavour is the run's."""
    standard = asdict(replace(RECIPES.get(recipe.name.lower(), recipe), name=recipe.name, flavour=recipe.flavour))
    return [key for key, value in asdict(recipe).items() if value != standard[key]]


def observed(setup: Setup, evidence: Evidence, arms: Iterable[Arm]) -> tuple[Setup, Evidence]:
    """Both, with what `attach` saw in place of what the survey could not."""
    arms = list(arms)
    seen = [each for each in arms if each.manifest.get("attached")]
    if not seen:
        return setup, evidence if evidence.attested else replace(evidence, probes=None)
    candidates = [each for each in seen if each.request.precision != BASELINE]
    first = (candidates or seen)[0].manifest
    setup = replace(
        setup,
        hardware=first["hardware"],
        versions=first["versions"],
        parameters=min(each.manifest["parameters"] for each in seen),
        backends=setup.backends | {each.request.precision: each.manifest["backend"] or "none" for each in candidates},
        emulated=tuple(sorted({each.request.precision for each in candidates if each.manifest["emulated"]})),
    )
    alike = all(each.manifest["versions"] == setup.versions for each in seen)
    return setup, replace(
        evidence,
        attested=alike and all(each.manifest["attested"] for each in arms),
        hardware=setup.hardware,
        versions=setup.versions,
        parameters=setup.parameters,
        backends=setup.backends,
        emulated=list(setup.emulated),
    )


def baseline_losses(arms: Mapping[Request, Arm], steps: int, findings: Sequence[Finding]) -> list[float]:
    """Of the seeds that parity was judged on, so none if the baseline was unsound."""
    judged = [each.details.get("seeds", ()) for each in findings if each.check == "parity"]
    baselines = (arms[Request(BASELINE, seed, steps)] for seed in max(judged, key=len, default=()))
    return [float(f"{arm.final(HELD_OUT_LOSS):.8g}") for arm in baselines][:RECORDED_BASELINES]
