"""What a flow records of itself for the gate."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fp8gate.conf.schema import Config
from fp8gate.pipelines.reuse import fingerprints
from fp8gate.pipelines.runtime.git import Revision
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, Arm, Request
from fp8gate.validation.digests import digest
from fp8gate.validation.findings import Finding
from fp8gate.validation.gate.evidence import Evidence

RECORDED_BASELINES = 32
"""Seeds whose baseline's loss goes into the evidence, which must fit into one MLflow tag."""


def planned(config: Config, setup: Setup, revision: Revision) -> Evidence:
    """What is known before any work."""
    parity = config.parity
    return Evidence(
        profile=config.profile,
        commit=revision.commit,
        tree=revision.tree,
        dirty=revision.dirty,
        attested=config.engine.built_in_loop,
        margin=parity.margin,
        least_progress=parity.least_progress,
        steps=config.train.steps,
        long_steps=config.stability.long_steps,
        pairs=parity.planned_looks[0],
        parameters=setup.parameters,
        backends=setup.backends,
        emulated=list(setup.emulated),
        engine=config.engine.kind,
        versions=setup.versions,
        hardware=setup.hardware,
        data_digest=setup.data_digest,
        workload=fingerprints.of_workload(config, setup),
        fingerprint=fingerprints.of_flow(config, setup),
        trials=fingerprints.of_trials(config, setup),
        asked=digest([parity.planned_seeds, parity.planned_looks, parity.margin]),
        seeds=list(parity.planned_seeds),
        looks=list(parity.planned_looks),
    )


def observed(setup: Setup, evidence: Evidence, arms: Iterable[Arm]) -> tuple[Setup, Evidence]:
    """Both, with what `attach` saw in place of what the survey could not."""
    arms = list(arms)
    seen = [each for each in arms if each.manifest.get("attached")]
    if not seen:
        return setup, evidence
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
