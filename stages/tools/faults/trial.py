"""One self-test trial: the checks that users get, on a healthy or a faulty set-up."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.conformance.checks import check_conformance
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.tools.faults.attached import ATTACHED, under_attach
from fp8gate.stages.tools.faults.catalogue import Check, Fault
from fp8gate.stages.training.arm import train_arm
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.probes.gemm_check import error_and_gain
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.arms import HELD_OUT_LOSS
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status

USUAL_DECIBELS = {"e4m3": 25.0, "e5m2": 20.0}
"""The least signal-to-noise ratio against BF16 that kernel test suites ask for; healthy E5M2 cannot reach 25."""
USUAL_LOSS_PERCENT = 5.0
ATTACHED_STEPS = 20


@dataclass(frozen=True)
class FaultTrial:
    alarm: Finding | None
    """The first finding that would keep a flow from passing."""
    seconds: float
    """Until the alarm, or of all the checks."""
    decibel_rule: bool | None = None
    """Whether the rule raised an alarm; None if it was not tried."""
    loss_rule: bool | None = None
    attached: list[Finding] | None = None
    """What `attach` found in the same set-up; None if it was not tried."""

    @property
    def attach_alarm(self) -> Finding | None:
        return _first_alarm(self.attached or [])


class FaultyEngine(LocalEngine):
    def __init__(self, config: Config, fault: Fault) -> None:
        self.fault = fault
        super().__init__(config)

    def backend(self, recipe: Recipe) -> Backend:
        part = self.fault.part
        return part(recipe, self.device) if part and issubclass(part, Backend) else super().backend(recipe)

    def trainer(self, config: Config, *, seed: int, backend: Backend | None) -> Trainer:
        if self.fault.part and issubclass(self.fault.part, Trainer) and (backend is None) == self.fault.in_baseline:
            return self.fault.part(config, self.workload, self.device, seed=seed, backend=backend)
        return super().trainer(config, seed=seed, backend=backend)


_baselines: dict[object, tuple[float, list[Finding]]] = {}


def run_trial(config: Config, fault: Fault | None, seed: int) -> FaultTrial:
    """`config` names one recipe. Training goes on after an alarm, so that the two usual rules can be tried."""
    started, (recipe,) = time.perf_counter(), config.recipes
    try:
        engine = FaultyEngine(config, fault) if fault else LocalEngine(config)
    except CannotJudge as error:
        if fault is None:
            raise
        return FaultTrial(Finding("set-up", "backend", recipe, Status.FAIL, str(error)), time.perf_counter() - started)
    alarm = _first_alarm(check_conformance(engine, recipe, seed))
    seconds = time.perf_counter() - started
    loss, findings = _arm(engine, seed, engine.backends[recipe])
    key = (config.train, repr(config.model), config.data, seed, fault if fault and fault.in_baseline else None)
    if key not in _baselines:
        _baselines[key] = _arm(engine, seed, None)
    baseline_loss, baseline_findings = _baselines[key]
    if alarm is None:
        alarm, seconds = _first_alarm(findings + baseline_findings), time.perf_counter() - started
    off = not 100 * abs(loss / baseline_loss - 1) <= USUAL_LOSS_PERCENT
    backend = engine.backends[recipe]
    attached = _attached(engine, seed, None if fault and fault.in_baseline else backend)
    return FaultTrial(
        alarm, seconds, None if engine.workload.own_layers else _breaks_decibel_rule(backend, seed), off, attached
    )


def run_model_trial(config: Config, seed: int) -> FaultTrial:
    """A healthy model under all that looks inside a model. Its backend has had a whole trial already."""
    started, engine = time.perf_counter(), LocalEngine(config)
    (backend,) = engine.backends.values()
    findings = check_model(lambda each: engine.trainer(each, seed=seed, backend=backend), config)
    findings += _arm(engine, seed, backend)[1]
    return FaultTrial(_first_alarm(findings), time.perf_counter() - started, attached=_attached(engine, seed, backend))


def _attached(engine: LocalEngine, seed: int, backend: Backend | None) -> list[Finding]:
    with engine.trainer(engine.config, seed=seed, backend=backend) as trainer:
        return under_attach(trainer, min(ATTACHED_STEPS, engine.config.train.steps))


def run_check(config: Config, check: Check, seed: int) -> FaultTrial:
    """The usual rules know nothing of ranks, and are not tried."""
    started = time.perf_counter()
    findings = check(config, seed)
    if not findings:
        raise CannotJudge("nothing was checked")
    attached = [each for each in findings if each.stage == ATTACHED] or None
    own = [each for each in findings if each.stage != ATTACHED]
    return FaultTrial(_first_alarm(own), time.perf_counter() - started, attached=attached)


def _first_alarm(findings: list[Finding]) -> Finding | None:
    open_ = [each for each in findings if each.required and each.status in (Status.INCONCLUSIVE, Status.SKIPPED)]
    return next(iter([each for each in findings if each.status is Status.FAIL] + open_), None)


def _arm(engine: LocalEngine, seed: int, backend: Backend | None) -> tuple[float, list[Finding]]:
    """The final held-out loss, which is NaN if the arm broke down, and what its probes found."""
    rows: dict[int, dict[str, float]] = defaultdict(dict)

    def sink(step: int, metrics: Mapping[str, float]) -> None:
        rows[step].update(metrics)

    with engine.trainer(engine.config, seed=seed, backend=backend) as trainer:
        _, findings = train_arm(trainer, sink)
    return rows[engine.config.train.steps].get(HELD_OUT_LOSS, math.nan), findings


def _breaks_decibel_rule(backend: Backend, seed: int, size: int = 512) -> bool:
    """One layer's three results on normal inputs, on its second step, against those of unquantised operands."""
    random, device = torch.Generator().manual_seed(seed), backend.device
    x, weight, dy = (torch.randn(size, size, generator=random).bfloat16().float().to(device) for _ in range(3))
    master = nn.Linear(size, size, bias=False, device=device)
    master.weight.data, x = weight, x.requires_grad_()
    layer = backend.linear(master)
    for _ in range(2):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"), backend.autocast():
            y = layer(x)
        dx, dweight = torch.autograd.grad(y, (x, master.weight), dy.to(y.dtype))
    backend.close()
    forward, backward = (
        USUAL_DECIBELS[each] for each in (backend.recipe.forward_format, backend.recipe.gradient_format)
    )
    results = ((y, x @ weight.T, forward), (dx, dy @ weight, backward), (dweight, dy.T @ x, backward))
    return not all(error_and_gain(got.detach(), exact.detach())[0] <= 10 ** (-db / 20) for got, exact, db in results)
