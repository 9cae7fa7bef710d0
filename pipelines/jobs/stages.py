"""What the workers run. Torch is imported inside the jobs, so that the flow's own process never loads it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fp8gate.conf.schema import Config
from fp8gate.pipelines.jobs import command as own_trainer
from fp8gate.pipelines.jobs.metric_stream import Rows
from fp8gate.pipelines.reuse.survey import Setup, inputs_of
from fp8gate.pipelines.workers.local import Advance
from fp8gate.validation.arms import Request
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

if TYPE_CHECKING:
    from fp8gate.stages.training.engines.local import Plan

_plan: "Plan | None" = None


def plan_for(config: Config, setup: Setup | None = None) -> "Plan":
    """A worker loads the data once."""
    from fp8gate.stages.training import environment
    from fp8gate.stages.training.engines.deepspeed import open_plan

    global _plan
    if _plan is None or _plan.config != config:
        _plan = open_plan(config)
    if setup and (_plan.workload.data.digest, environment.code_digest()) != (setup.data_digest, setup.code_digest):
        raise CannotJudge("the data or the code changed while the flow was running; run it again")
    for key, own in (("hardware", environment.hardware(_plan.device)), ("versions", environment.versions())):
        if setup and own != getattr(setup, key):
            raise CannotJudge(f"this worker has the {key} {own}, but the flow began with {getattr(setup, key)}")
    if setup and _plan.engine != setup.engine:
        raise CannotJudge("engine.config changed while the flow was running; run it again")
    return _plan


def survey(advance: Advance, config: Config, out_of_bounds: Path | None = None) -> Setup:
    """Refuse what cannot run, before any work starts."""
    from fp8gate.stages.training import environment
    from fp8gate.stages.training.import_target import require_no_imports_from, workload_digest

    if config.engine.kind == "command":
        return own_trainer.survey(config, config.engine)
    plan = plan_for(config)
    workload, model = plan.workload, plan.rehearse()
    if out_of_bounds:
        require_no_imports_from(out_of_bounds)
    longest = max(config.train.steps, config.stability.long_steps) * workload.data.batch_size
    return Setup(
        hardware=environment.hardware(plan.device),
        versions=environment.versions(),
        variables=environment.variables(),
        code_digest=environment.code_digest(),
        data_digest=workload.data.digest,
        parameters=sum(each.numel() for each in model.parameters()),
        workload_digest=workload_digest(config, model),
        epochs=longest / workload.data.examples if workload.data.examples else None,
        backends={name: backend.name for name, backend in plan.backends.items()},
        emulated=tuple(name for name, backend in plan.backends.items() if backend.emulated),
        engine=plan.engine,
    )


def conformance(advance: Advance, config: Config, setup: Setup, recipe: str, evidence: Path) -> list[Finding]:
    return plan_for(config, setup).check_conformance(recipe, config.parity.planned_seeds[0], evidence)


def arm(
    advance: Advance,
    config: Config,
    setup: Setup,
    request: Request,
    folder: Path,
    evidence: Path,
    work: Path | None = None,
    stream: Callable[[Rows], object] | None = None,
) -> None:
    if config.engine.kind == "command":
        own_trainer.arm(advance, config, setup, request, folder)
        return
    from fp8gate.pipelines.jobs.arm import write_arm

    plan, inputs = plan_for(config, setup), inputs_of(request, config, setup)
    write_arm(plan, request, folder, inputs, evidence=evidence, work=work, advance=advance, stream=stream)


def throughput(advance: Advance, config: Config, setup: Setup, recipes: Sequence[str]) -> list[Finding]:
    from fp8gate.stages.training.engines.deepspeed import measure_speed

    return plan_for(config, setup).run(measure_speed, lambda step, metrics: None, recipes)
