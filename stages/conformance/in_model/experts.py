"""What conformance adds for a model with experts."""

from collections.abc import Callable

from fp8gate.conf.schema import Config
from fp8gate.conf.workload import LlamaConfig
from fp8gate.stages.conformance.alone.grouped_check import check_grouped
from fp8gate.stages.conformance.case_results import as_report
from fp8gate.stages.conformance.in_model.router import check_mixtures
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Verdict


def check_experts(new_trainer: Callable[[Config], Trainer], config: Config) -> list[Finding]:
    """The backend's grouped GEMM alone, then the routing in the model. No finding without experts."""
    if isinstance(config.model, LlamaConfig):
        return []
    with new_trainer(config) as trainer:
        backend, layout = trainer.backend, trainer.precision.layout
        if backend is None or not layout.experts:
            return []
        selected, _ = layout.select(trainer.config.layers, backend.multiple)
        findings = []
        if any(names[0] in selected for names in layout.experts.values()):
            report = as_report(check_grouped(backend, seed=trainer.seed))
            if report.verdict is Verdict.ERROR:
                raise CannotJudge(report.errors[0])
            findings = report.findings
        with trainer.evaluating():
            batch = trainer.micro_batches()[0]
            return findings + check_mixtures(trainer.model, lambda: trainer.loss(batch), backend.recipe.name)
