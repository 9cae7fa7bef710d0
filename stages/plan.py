"""A config made concrete on this machine: its device, its workload and a backend for each recipe."""

import functools
from pathlib import Path

from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend, Unsupported, open_backend
from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.conformance import as_report, check_backend
from fp8gate.stages.environment import choose_device
from fp8gate.stages.invariants import check_model
from fp8gate.stages.precision import is_selected
from fp8gate.stages.trainer import Trainer
from fp8gate.stages.workload import open_workload
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Verdict


class Plan:
    """Raises `CannotJudge` for what cannot run."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.device = choose_device(config.device)
        try:
            self.backends = {name: self.backend(config.recipe[name]) for name in config.recipes}
        except Unsupported as error:
            raise CannotJudge(str(error)) from error
        self.workload = open_workload(config, self.device)

    def backend(self, recipe: Recipe) -> Backend:
        return open_backend(self.config.backend, recipe, self.device)

    def trainer(self, config: Config, *, seed: int, backend: Backend | None) -> Trainer:
        """`config` is the plan's own, or differs from it in how it trains."""
        return Trainer(config, self.workload, self.device, seed=seed, backend=backend)

    def check_conformance(self, recipe: str, seed: int, evidence: Path | None = None) -> list[Finding]:
        """The backend alone, then inside the model."""
        backend = self.backends[recipe]
        report = as_report(check_backend(backend, seed=seed, evidence=evidence))
        backend.close()
        if report.verdict is Verdict.ERROR:
            raise CannotJudge(report.errors[0])
        if report.verdict is Verdict.FAIL:
            return report.findings
        new_trainer = functools.partial(self.trainer, seed=seed, backend=backend)
        return report.findings + check_model(new_trainer, self.config, evidence)

    def count_parameters(self) -> int:
        """Builds the model, and refuses one whose layers the backends cannot take."""
        trainer = self.trainer(self.config, seed=0, backend=None)
        masters = trainer.precision.masters
        selected = {name: layer for name, layer in masters.items() if is_selected(name, self.config.layers)}
        if not selected:
            raise CannotJudge(f"layers.include and layers.exclude select none of {', '.join(list(masters)[:6])}")
        tokens = self.workload.tokens_per_step // self.config.train.accumulation
        for recipe, backend in self.backends.items():
            needs = f"{recipe} on backend {backend.name} needs multiples of {backend.multiple}"
            if tokens % backend.multiple:
                raise CannotJudge(f"{needs}, but a micro-batch has {tokens} tokens; change train.batch_size")
            for name, layer in selected.items():
                if any(width % backend.multiple for width in layer.weight.shape):
                    raise CannotJudge(f"{needs}, but {name} is {list(layer.weight.shape)}; add it to layers.exclude")
        return sum(each.numel() for each in trainer.model.parameters())
