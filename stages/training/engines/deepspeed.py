"""`engine=deepspeed`: fp8gate's own loop, on a group of ranks under ZeRO."""

import importlib.util

from fp8gate.conf.deepspeed import DeepSpeedConfig
from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend
from fp8gate.stages.training.engines.deepspeed_json import deepspeed_settings
from fp8gate.stages.training.engines.group_engine import GroupEngine, RankEngine
from fp8gate.stages.training.engines.zero import ZeroTrainer
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.errors import CannotJudge


class ZeroRank(RankEngine):
    def trainer(self, config: Config, *, seed: int, backend: Backend | None) -> Trainer:
        assert self.settings
        return ZeroTrainer(config, self.workload, self.device, seed=seed, backend=backend, settings=self.settings)


class DeepSpeedEngine(GroupEngine):
    on_each_rank = ZeroRank

    def __init__(self, config: Config) -> None:
        assert isinstance(config.engine, DeepSpeedConfig)
        if not importlib.util.find_spec("deepspeed"):
            raise CannotJudge("engine=deepspeed needs DeepSpeed; install fp8gate's `deepspeed` extra")
        super().__init__(config)
        self.settings = deepspeed_settings(config, config.engine, self.workload.data.batch_size)
