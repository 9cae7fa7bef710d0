"""A config made concrete on this machine: its device, its workload and a backend for each recipe."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend, Unsupported, open_backend
from fp8gate.kernels.backends.own import Own
from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.conformance.alone.subjects import layer_of_backend
from fp8gate.stages.conformance.alone.suites import check_backend, check_layer
from fp8gate.stages.conformance.case_results import as_report
from fp8gate.stages.conformance.in_model.experts import check_experts
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.serving.stage import require_servable
from fp8gate.stages.training.arm import Sink
from fp8gate.stages.training.environment import choose_device
from fp8gate.stages.training.trainer import Trainer
from fp8gate.stages.training.workload import open_workload
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status, Verdict, failed
from fp8gate.validation.stage_names import CONFORMANCE, SERVING

T = TypeVar("T")


class Plan:
    """Raises `CannotJudge` for what cannot run."""

    engine: dict[str, Any] | None = None
    """DeepSpeed's settings, where it trains."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.device = choose_device(config.device)
        self.workload = open_workload(config, self.device)
        try:
            self.backends = {name: self.backend(config.recipe[name]) for name in config.recipes}
        except Unsupported as error:
            raise CannotJudge(str(error)) from error

    def backend(self, recipe: Recipe) -> Backend:
        if self.workload.own_layers:
            return Own(recipe, self.device, self.workload.own_layers)
        return open_backend(self.config.backend, recipe, self.device)

    def trainer(self, config: Config, *, seed: int, backend: Backend | None) -> Trainer:
        """`config` is the plan's own, or differs from it in how it trains."""
        return Trainer(config, self.workload, self.device, seed=seed, backend=backend)

    def run(self, job: Callable[..., T], sink: Sink, *args: Any) -> T:
        """Call `job(plan, sink, *args)` where the engine's trainers live."""
        return job(self, sink, *args)

    def check_conformance(self, recipe: str, seed: int, evidence: Path | None = None) -> list[Finding]:
        """The backend alone, then inside the model."""
        backend = self.backends[recipe]
        if isinstance(backend, Own):
            report = _check_own_classes(backend, seed)
        else:
            report = as_report(check_backend(backend, seed=seed, evidence=evidence))
        backend.close()
        if report.verdict is Verdict.ERROR:
            raise CannotJudge(report.errors[0])
        if report.verdict is Verdict.FAIL:
            return report.findings
        new_trainer = functools.partial(self.trainer, seed=seed, backend=backend)
        findings = report.findings + check_experts(new_trainer, self.config)
        return findings if failed(findings) else findings + self.check_model(recipe, seed, evidence)

    def check_model(self, recipe: str, seed: int, evidence: Path | None) -> list[Finding]:
        new_trainer = functools.partial(self.trainer, seed=seed, backend=self.backends[recipe])
        return check_model(new_trainer, self.config, evidence)

    def rehearse(self) -> nn.Module:
        """Build the model and compute one loss, refusing what the backends cannot take."""
        trainer, parts = self.trainer(self.config, seed=0, backend=None), self.config.train.accumulation
        layout, tokens = trainer.precision.layout, self.workload.tokens_per_step // parts
        if self.workload.data.batch_size % parts:
            raise CannotJudge(
                f"a batch of {self.workload.data.batch_size} does not divide by train.accumulation={parts}"
            )
        if narrow := [name for name, each in trainer.model.named_parameters() if each.element_size() < 4]:
            raise CannotJudge(f"the master weights must be FP32, but {narrow[0]} is not; build the model in FP32")
        for recipe, backend in self.backends.items():
            on = f"{recipe} on backend {backend.name}"
            if layout.uses_transformer_engine and backend.name != "te":
                raise CannotJudge(f"the model has Transformer Engine's layers, so it cannot run {on}")
            if self.workload.data.sequence_length and tokens % backend.multiple:
                raise CannotJudge(f"{on} needs a multiple of {backend.multiple} tokens in a micro-batch, not {tokens}")
            selected, left_out = layout.select(self.config.layers, backend.multiple)
            if not (selected or layout.fused):
                why = next((f"{name} is {why}" for name, why in left_out.items()), "see layers.include and exclude")
                raise CannotJudge(f"none of the model's {len(layout.masters)} linear layers would run {on}: {why}")
        with trainer.evaluating():
            loss = trainer.loss(trainer.micro_batches()[0])
        if not (isinstance(loss, Tensor) and loss.ndim == 0):
            raise CannotJudge(f"the loss must be a scalar tensor, got {getattr(loss, 'shape', type(loss).__name__)}")
        if SERVING in self.config.stages:
            require_servable(self.config, self.workload)
        return trainer.model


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
