"""A recipe's conformance under fp8gate's own loop: its backend alone, then inside the model."""

import functools
from dataclasses import replace
from pathlib import Path

from fp8gate.kernels.backends.own import Own
from fp8gate.stages.conformance.alone.subjects import layer_of_backend
from fp8gate.stages.conformance.alone.suites import check_backend, check_layer
from fp8gate.stages.conformance.case_results import as_report
from fp8gate.stages.conformance.in_model.experts import check_experts
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.validation.arms import Sink
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status, Verdict, failed
from fp8gate.validation.stage_names import CONFORMANCE


def check_conformance(engine: LocalEngine, recipe: str, seed: int, saved_cases: Path | None = None) -> list[Finding]:
    """The first part that fails ends it. Failing inputs are saved in `saved_cases`."""
    backend = engine.backends[recipe]
    if isinstance(backend, Own):
        report = _check_own_classes(backend, seed)
    else:
        report = as_report(check_backend(backend, seed=seed, evidence=saved_cases))
    backend.close()
    if report.verdict is Verdict.ERROR:
        raise CannotJudge(report.errors[0])
    if report.verdict is Verdict.FAIL:
        return report.findings
    new_trainer = functools.partial(engine.trainer, seed=seed, backend=backend)
    findings = report.findings + check_experts(new_trainer, engine.config)
    if failed(findings):
        return findings
    return findings + engine.run(check_in_model, lambda step, metrics: None, recipe, seed, saved_cases)


def check_in_model(engine: LocalEngine, sink: Sink, recipe: str, seed: int, saved_cases: Path | None) -> list[Finding]:
    """A job for `LocalEngine.run`."""
    new_trainer = functools.partial(engine.trainer, seed=seed, backend=engine.backends[recipe])
    return check_model(new_trainer, engine.config, saved_cases)


def _check_own_classes(backend: Own, seed: int) -> Report:
    """What `check-linear` does, for each class that can be built alone."""
    whole, recipe = Report([]), backend.recipe
    for cls in backend.layers.classes:
        try:
            backend.build(cls, backend.multiple, backend.multiple)
        except TypeError as error:
            message = f"{cls.__name__} is checked inside the model only: it cannot be built alone ({error})"
            whole.findings.append(Finding(CONFORMANCE, "class", recipe.name, Status.WARN, message))
            continue
        build = functools.partial(backend.build, cls)
        subject = replace(layer_of_backend(backend), target=f"{cls.__module__}:{cls.__qualname__}", build=build)
        report = check_layer(replace(subject, built_in=False, delayed_state=lambda layer: {}), seed=seed)
        whole.findings.extend(report.findings)
        whole.errors.extend(report.errors)
    return whole
