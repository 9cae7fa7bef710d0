"""Where a plan's trainers run: in this process, or on a group of ranks under DeepSpeed."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed

from fp8gate.conf.deepspeed import DeepSpeedConfig
from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend
from fp8gate.stages.throughput.stage import measure_throughput
from fp8gate.stages.training import environment
from fp8gate.stages.training.arm import Sink
from fp8gate.stages.training.engines import rank_process
from fp8gate.stages.training.engines.deepspeed_json import deepspeed_settings
from fp8gate.stages.training.engines.local import Plan
from fp8gate.stages.training.engines.rank_group import Ranks
from fp8gate.stages.training.engines.zero import ZeroTrainer
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

T = TypeVar("T")


def open_plan(config: Config) -> Plan:
    return PlanOnRanks(config, config.engine) if isinstance(config.engine, DeepSpeedConfig) else Plan(config)


class PlanOnRanks(Plan):
    """Its ranks start with the first job and stay for the next, unless one fails."""

    def __init__(self, config: Config, engine: DeepSpeedConfig) -> None:
        if not importlib.util.find_spec("deepspeed"):
            raise CannotJudge("engine=deepspeed needs DeepSpeed; install fp8gate's `deepspeed` extra")
        super().__init__(config)
        self._engine = engine
        self._ranks: Ranks | None = None
        self._refuse_what_cannot_run()
        self.engine = deepspeed_settings(config, engine, self.workload.data.batch_size)

    def run(self, job: Callable[..., T], sink: Sink, *args: Any) -> T:
        engine = self._engine
        if self._ranks is None or self._ranks.closed:
            where: dict[str, Any] = {key: getattr(engine, key) for key in ("collectives", "launcher", "address")}
            self._ranks = Ranks(engine.ranks, self.device.type, seconds=engine.timeout, **where)
        results: list[T] = self._ranks.call(_on_rank, self.config, self.engine, _identity(self), job, args, listen=sink)
        return results[0]

    def check_model(self, recipe: str, seed: int, evidence: Path | None) -> list[Finding]:
        return self.run(_check_model, lambda step, metrics: None, recipe, seed, evidence)

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()

    def _refuse_what_cannot_run(self) -> None:
        engine, data, parts = self._engine, self.workload.data, self.config.train.accumulation
        if "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise CannotJudge("fp8gate starts the ranks itself: run it once, and name the launcher in engine.launcher")
        if data.batch_size % (engine.ranks * parts):
            raise CannotJudge(
                f"a batch of {data.batch_size} does not divide over engine.ranks={engine.ranks} with "
                f"train.accumulation={parts}; train.batch_size is that of all ranks together"
            )
        tokens = self.workload.tokens_per_step // (engine.ranks * parts)
        for recipe, backend in self.backends.items():
            if data.sequence_length and tokens % backend.multiple:
                raise CannotJudge(
                    f"{recipe} on backend {backend.name} needs a multiple of {backend.multiple} tokens "
                    f"in each rank's micro-batch, not {tokens}"
                )
        if self.device.type == "cpu" and engine.collectives == "nccl":
            raise CannotJudge("engine.collectives=nccl needs GPUs")
        gpus = torch.cuda.device_count() if self.device.type == "cuda" else engine.ranks
        if gpus < engine.ranks and not engine.launcher and engine.collectives != "gloo":
            raise CannotJudge(
                f"engine.ranks={engine.ranks} needs as many GPUs, and there are {gpus}; "
                "set engine.launcher for more nodes, or engine.collectives=gloo to share a GPU"
            )


class RankPlan(Plan):
    """One rank's."""

    def __init__(self, config: Config, engine: dict[str, Any]) -> None:
        super().__init__(config)
        self.engine: dict[str, Any] = engine

    def trainer(self, config: Config, *, seed: int, backend: Backend | None) -> Trainer:
        return ZeroTrainer(config, self.workload, self.device, seed=seed, backend=backend, settings=self.engine)


_plan: RankPlan | None = None


def _on_rank(config: Config, engine: dict[str, Any], identity: dict[str, Any], job: Callable[..., T], args: Any) -> T:
    global _plan
    if _plan is None or (_plan.config, _plan.engine) != (config, engine):
        _plan = RankPlan(config, engine)
        if differs := [key for key, own in _identity(_plan).items() if own != identity[key]]:
            raise CannotJudge(f"this rank differs from the flow's machine in its {' and '.join(differs)}")
    return job(_plan, rank_process.tell if distributed.get_rank() == 0 else lambda step, metrics: None, *args)


def _check_model(plan: Plan, sink: Sink, recipe: str, seed: int, evidence: Path | None) -> list[Finding]:
    return plan.check_model(recipe, seed, evidence)


def measure_speed(plan: Plan, sink: Sink, recipes: Sequence[str]) -> list[Finding]:
    """A job for `Plan.run`."""
    with plan.trainer(plan.config, seed=plan.config.parity.planned_seeds[0], backend=None) as trainer:
        return measure_throughput(trainer, [plan.backends[name] for name in recipes])


def _identity(plan: Plan) -> dict[str, Any]:
    """What the flow records of its own machine must be true of every rank."""
    return {
        "data": plan.workload.data.digest,
        "fp8gate code": environment.code_digest(),
        "hardware": environment.hardware(plan.device),
        "library versions": environment.versions(),
        "environment variables": environment.variables(),
        "backends": {name: backend.label for name, backend in plan.backends.items()},
    }
