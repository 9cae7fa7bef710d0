"""`engine=expert_parallel`: data-parallel ranks, each of which holds a share of the experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only

from fp8gate.conf.schema import Config
from fp8gate.conf.workload import MoeConfig
from fp8gate.kernels.backends import Backend, DelayedState
from fp8gate.stages.training.engines.data_parallel import RankTrainer
from fp8gate.stages.training.engines.group_engine import GroupEngine, RankEngine
from fp8gate.stages.training.models.moe import MoeBlock
from fp8gate.stages.training.models.sharded_moe import ShardedMixture
from fp8gate.stages.training.trainer import Trainer
from fp8gate.stages.training.workload import Workload
from fp8gate.validation.errors import CannotJudge


class ExpertTrainer(RankTrainer):
    """Every rank builds the whole model and drops the others' experts, so that a seed gives one rank's weights."""

    def __init__(self, config: Config, workload: Workload, *args: Any, **kwargs: Any) -> None:
        self._build_whole = workload.model
        super().__init__(config, replace(workload, model=self._build_share), *args, **kwargs)
        layout = self.precision.layout
        self._experts = {name for group in layout.experts.values() for name in group}
        self._unshared = {layout.masters[name].get_parameter("weight") for name in self._experts}
        selected, _ = layout.select(config.layers, 1)
        in_fp8 = [names[0] in selected for names in layout.experts.values()]
        if any(other != in_fp8 for other in self.of_all_ranks(in_fp8)):
            raise CannotJudge("a pattern in layers matches one rank's experts only; name their group, as in *.down")

    def _build_share(self) -> nn.Module:
        model = self._build_whole()
        self._sizes = {name: each.numel() for name, each in model.named_parameters()}
        for block in [each for each in model.modules() if isinstance(each, MoeBlock)]:
            block.mlp = ShardedMixture(block.mlp)
        return model

    def reduce_gradients(self) -> None:
        """An expert's is already the sum over all ranks' tokens."""
        for parameter in self.model.parameters():
            if parameter.grad is not None and parameter in self._unshared:
                parameter.grad.div_(self.ranks)
            elif parameter.grad is not None:
                self._mean(parameter.grad)

    def update(self) -> Tensor:
        """Every rank clips by the norm of the whole model's gradient."""
        self.reduce_gradients()
        counted = (each for each in self.model.parameters() if self.rank == 0 or each in self._unshared)
        square = nn.utils.get_total_norm([each.grad for each in counted if each.grad is not None]).square()
        distributed.all_reduce(square)
        nn.utils.clip_grads_with_norm_(self.model.parameters(), self.config.train.gradient_clip, square.sqrt())
        self.optimiser.step()
        return square.sqrt()

    def _delayed_layers(self) -> dict[str, dict[str, DelayedState]]:
        """An expert sees all of its tokens, so its amaxes need no reduction."""
        return {name: each for name, each in super()._delayed_layers().items() if name not in self._experts}

    def priming_amaxes(self, seen: dict[str, list[float]]) -> dict[str, list[float]]:
        """An expert is primed with the largest in its whole group, since a rank's share may have had no tokens."""
        everywhere = [(name, both) for share in self.of_all_ranks(seen) for name, both in share.items()]

        def of_group(expert: str) -> list[float]:
            members = (both for name, both in everywhere if name.rpartition(".")[0] == expert.rpartition(".")[0])
            return list(map(max, zip(*members, strict=True)))

        return {name: of_group(name) if name in self._experts else both for name, both in seen.items()}

    def parameter_count(self) -> int:
        return sum(self._sizes.values())

    def model_state(self) -> dict[str, Any]:
        return self._of_whole_model(self.model.state_dict())

    def weights(self) -> Tensor:
        return self._flat(self._of_whole_model(dict(self.model.named_parameters())))

    def gradient(self) -> Tensor:
        self.accumulate_gradients()
        self.reduce_gradients()
        return self._flat(self._of_whole_model({name: each.grad for name, each in self.model.named_parameters()}))

    def plain_gradient(self) -> Tensor:
        """From a copy of the whole model on each rank, in BF16, so that no token travels."""
        whole = replace(self.workload, model=self._build_whole)
        plain = RankTrainer(self.config, whole, self.device, seed=self.seed, backend=None)
        plain.model.load_state_dict(self.model_state())
        plain.steps_done = self.steps_done
        return self._mean(plain.gradient())

    def _of_whole_model(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """On the host."""
        shares = self.of_all_ranks(tree_map_only(Tensor, lambda each: each.detach().cpu(), dict(own)))
        return {name: each for share in shares for name, each in share.items()}

    def _flat(self, by_name: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([by_name[name].flatten() for name in self._sizes]).to(self.device)


class ExpertRank(RankEngine):
    def trainer(self, config: Config, *, seed: int, backend: Backend | None) -> Trainer:
        return ExpertTrainer(config, self.workload, self.device, seed=seed, backend=backend)


class ExpertParallelEngine(GroupEngine):
    on_each_rank = ExpertRank

    def __init__(self, config: Config) -> None:
        if not isinstance(config.model, MoeConfig):
            raise CannotJudge("engine=expert_parallel shards the experts of model=moe; for others use engine=deepspeed")
        if config.model.experts % config.engine.ranks:
            raise CannotJudge(f"model.experts={config.model.experts} must divide by engine.ranks={config.engine.ranks}")
        super().__init__(config)
        for recipe, backend in self.backends.items():
            if backend.name == "te" and backend.recipe.history:
                raise CannotJudge(
                    f"engine=expert_parallel cannot run {recipe} on backend te, which would reduce the amaxes of "
                    "different ranks' experts together; use another recipe or backend"
                )
