"""What the engines share that run fp8gate's own loop on a group of ranks."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import distributed

from fp8gate.conf.ranks import RanksConfig
from fp8gate.conf.schema import Config
from fp8gate.stages.training import environment
from fp8gate.stages.training.engines import rank_process
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.engines.rank_group import Ranks
from fp8gate.stages.training.user_code.installed import imported_files
from fp8gate.validation.arms import Sink
from fp8gate.validation.errors import CannotJudge

T = TypeVar("T")


class RankEngine(LocalEngine):
    """What a job of `GroupEngine.run` is given on each rank."""

    def __init__(self, config: Config, settings: dict[str, Any] | None) -> None:
        super().__init__(config)
        self.settings = settings


class GroupEngine(LocalEngine):
    """Its ranks start with the first job and stay for the next, unless one fails."""

    on_each_rank: ClassVar[type[RankEngine]]

    def __init__(self, config: Config) -> None:
        assert isinstance(config.engine, RanksConfig)
        super().__init__(config)
        self._engine = config.engine
        self._ranks: Ranks | None = None
        self._refuse_what_cannot_run()

    def run(self, job: Callable[..., T], sink: Sink, *args: Any) -> T:
        engine = self._engine
        if self._ranks is None or self._ranks.closed:
            where: dict[str, Any] = {key: getattr(engine, key) for key in ("collectives", "launcher", "address")}
            self._ranks = Ranks(engine.ranks, self.device.type, seconds=engine.timeout, **where)
        results: list[T] = self._ranks.call(
            _on_rank, self.on_each_rank, self.config, self.settings, _identity(self), job, args, listen=sink
        )
        return results[0]

    def imported_elsewhere(self) -> list[Path]:
        return self.run(_imported, lambda step, metrics: None) if self._ranks and not self._ranks.closed else []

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


_on_this_rank: RankEngine | None = None


def _on_rank(
    kind: type[RankEngine],
    config: Config,
    settings: dict[str, Any] | None,
    identity: dict[str, Any],
    job: Callable[..., T],
    args: Any,
) -> T:
    global _on_this_rank
    if _on_this_rank is None or (_on_this_rank.config, _on_this_rank.settings) != (config, settings):
        _on_this_rank = kind(config, settings)
        if differs := [key for key, own in _identity(_on_this_rank).items() if own != identity[key]]:
            raise CannotJudge(f"this rank differs from the flow's machine in its {' and '.join(differs)}")
    return job(_on_this_rank, rank_process.tell if distributed.get_rank() == 0 else lambda step, metrics: None, *args)


def _imported(engine: LocalEngine, sink: Sink) -> list[Path]:
    return list(imported_files())


def _identity(engine: LocalEngine) -> dict[str, Any]:
    """What the flow records of its own machine must be true of every rank."""
    return {
        "data": engine.workload.data.digest,
        "fp8gate code": environment.code_digest(),
        "hardware": environment.hardware(engine.device),
        "library versions": environment.versions(),
        "environment variables": environment.variables(),
        "backends": {name: backend.label for name, backend in engine.backends.items()},
    }
