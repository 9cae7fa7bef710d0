"""Injecting each fault in turn, beside healthy controls, and reporting what the checks made of them."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Unsupported, open_backend
from fp8gate.kernels.recipes import FLAVOURS, RECIPES, recipe_named
from fp8gate.pipelines.runtime.home import new_log
from fp8gate.pipelines.runtime.progress import Meter
from fp8gate.pipelines.settings import load_config
from fp8gate.pipelines.workers.local import Advance, Workers, default_count
from fp8gate.stages.tools.faults.catalogue import FAULTS, Check, Fault
from fp8gate.stages.tools.faults.trial import FaultTrial, run_check, run_model_trial, run_trial
from fp8gate.stages.tools.faults.workloads import HEALTHY, OPTIMISERS, OWN_LAYERS, with_workload
from fp8gate.stages.training.environment import choose_device
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status

SHORT_RUN = ("train.steps=40", "train.evaluations=1", "train.evaluation_batches=4", "probes.interval=20")


@dataclass(frozen=True)
class Case:
    recipe: str
    flavour: str
    seed: int
    fault: Fault | None = None
    model: str = "tiny"
    check: Check | None = None
    """In the place of the usual trial."""
    twin_of: str = ""
    """The fault whose set-up this control shares."""
    workload: str = ""
    optimiser: str = ""
    accumulation: int = 1

    def __str__(self) -> str:
        if self.fault:
            return self.fault.name
        words = ("healthy", self.workload, self.optimiser, self.recipe, self.flavour, f"seed {self.seed}")
        return " ".join(filter(None, words)) + (f", as {self.twin_of}" * bool(self.twin_of))


def selftest(names: Sequence[str] | None, controls: int | None, *, backend: str, device: str, seed: int) -> Report:
    """`names` picks faults, by default all that the backend can take. `controls` counts healthy trials."""
    if unknown := [name for name in names or () if name not in FAULTS]:
        raise CannotJudge(f"unknown fault {unknown[0]!r}; choose from {', '.join(FAULTS)}")
    hardware = choose_device(device)
    runnable = _runnable(backend, hardware.type)
    cases, skipped = [], []
    for fault in FAULTS.values() if names is None else (FAULTS[name] for name in names):
        fits = backend == "emulated" or (fault.fits_any_backend and fault.workload not in OWN_LAYERS)
        if fits and (fault.recipe, fault.flavour) in runnable:
            case = Case(fault.recipe, fault.flavour, seed, fault, fault.model, fault.check)
            cases.append(replace(case, workload=fault.workload, accumulation=fault.accumulation))
        else:
            message = f"cannot be injected into backend {backend}"
            skipped.append(
                Finding("selftest", "fault", fault.name, Status.SKIPPED, message, required=names is not None)
            )
    cases += _twins(cases) if controls != 0 else []
    healthy = itertools.chain((Case(*each, seed) for each in runnable), _varied(runnable, seed))
    cases += itertools.islice(healthy, len(runnable) + len(HEALTHY) if controls is None else controls)
    report = _run(cases, [f"backend={backend}", f"device={hardware.type}"], default_count(hardware.type))
    return Report(report.findings + skipped, report.errors)


def _varied(runnable: Sequence[tuple[str, str]], seed: int) -> Iterator[Case]:
    """Models, optimisers and recipes in turn. Their counts share no factor, so the combinations keep changing."""
    turns = zip(*map(itertools.cycle, (runnable, HEALTHY, OPTIMISERS, (1, 1, 2))), strict=True)
    for index, ((recipe, flavour), workload, optimiser, parts) in enumerate(turns):
        yield Case(recipe, flavour, seed + index, workload=workload, optimiser=optimiser, accumulation=parts)


def _twins(cases: Sequence[Case]) -> list[Case]:
    """A control for each unusual set-up, where a check that always failed would pass for a catch."""
    twins: dict[object, Case] = {}
    for case in cases:
        if (fault := case.fault) and (fault.control or fault.model != Case.model or fault.workload == "own"):
            twin = replace(case, fault=None, check=fault.control)
            twins.setdefault(twin, replace(twin, twin_of=fault.name))
    return list(twins.values())


def _runnable(backend: str, device: str) -> list[tuple[str, str]]:
    runnable, reason = [], ""
    for flavour, recipe in itertools.product(FLAVOURS, RECIPES):
        try:
            open_backend(backend, recipe_named(recipe, flavour=flavour), device)
            runnable.append((recipe, flavour))
        except Unsupported as error:
            reason = reason or str(error)
    if not runnable:
        raise CannotJudge(reason)
    return runnable


def _run(cases: Sequence[Case], overrides: list[str], count: int) -> Report:
    report = Report([])
    with Meter() as meter, ThreadPoolExecutor(count) as threads, Workers(Path.cwd(), new_log()) as workers:
        workers.grow_to(min(count, len(cases)))
        meter.expect(len(cases))
        meter.begin(f"{len(cases)} trials")

        def attempt(case: Case) -> FaultTrial:
            own = f"recipes=[{case.recipe}]", f"flavour={case.flavour}", f"model={case.model}"
            config = load_config([*SHORT_RUN, *overrides, *own, f"train.accumulation={case.accumulation}"])
            config = with_workload(config, case.workload, case.optimiser)
            return workers.call(meter.advance, _trial, config, case)

        for case, future in [(case, threads.submit(attempt, case)) for case in cases]:
            try:
                report.findings.append(_judge(case, future.result()))
            except CannotJudge as error:
                report.errors.append(f"{case}: {error}")
    return report


def _trial(advance: Advance, config: Config, case: Case) -> FaultTrial:
    if case.check:
        trial = run_check(config, case.check, case.seed)
    else:
        trial = run_model_trial(config, case.seed) if case.optimiser else run_trial(config, case.fault, case.seed)
    advance(1)
    return trial


def _judge(case: Case, trial: FaultTrial) -> Finding:
    """Only a failed check catches a fault, but anything short of a pass is a false alarm."""
    alarm, attached = trial.alarm, trial.attach_alarm
    is_caught = [bool(each and case.fault and each.status is case.fault.caught_as) for each in (alarm, attached)]
    details = {
        "kind": case.fault.kind if case.fault else None,
        "recipe": case.recipe,
        "caught_by": f"{alarm.stage}/{alarm.check}" if alarm else None,
        "under_attach": None if trial.attached is None else attached.check if attached and is_caught[1] else "",
        "step": alarm.details.get("step") if alarm else None,
        "seconds": trial.seconds,
        "decibel_rule": trial.decibel_rule,
        "loss_rule": trial.loss_rule,
    }
    if case.fault:
        good = is_caught[0] and (is_caught[1] or trial.attached is None or not case.fault.shows_in_a_run)
        message = alarm.message if alarm and good else f"missed{' under attach' * is_caught[0]}: no check failed"
    else:
        alarm = alarm or attached
        good, message = alarm is None, f"false alarm in {alarm.stage}: {alarm.message}" if alarm else "no alarm"
    check = "fault" if case.fault else "control"
    return Finding("selftest", check, str(case), Status.PASS if good else Status.FAIL, message, details=details)
