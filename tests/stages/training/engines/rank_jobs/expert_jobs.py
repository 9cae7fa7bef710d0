"""Jobs for `LocalEngine.run` under `engine=expert_parallel`, or on one rank."""

import copy
from unittest.mock import patch

from fp8gate.kernels.expert_parallel import ShardedExperts
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.conformance.in_model.router import check_mixtures
from fp8gate.stages.training.engines.data_parallel import RankTrainer
from fp8gate.stages.training.engines.expert_parallel import ExpertTrainer


def steps(engine, sink, config, recipe, count):
    """The first step's gradient, each step's metrics, and the last weights by name."""
    with engine.trainer(config, seed=0, backend=engine.backends[recipe]) as trainer:
        trainer.switch(trainer.backend)
        gradient = trainer.gradient()
    with engine.trainer(config, seed=0, backend=engine.backends[recipe]) as trainer:
        metrics = [trainer.step() for _ in range(count)]
        held = trainer.of_all_ranks([name for name, _ in trainer.model.named_parameters()])
        with trainer.precision.in_bf16():
            return gradient, metrics, copy.deepcopy(trainer.model_state()), held, trainer.parameter_count()


def conformance(engine, sink, recipe):
    return check_model(lambda config: engine.trainer(config, seed=0, backend=engine.backends[recipe]), engine.config)


def with_experts_averaged(engine, sink):
    with patch.object(ExpertTrainer, "reduce_gradients", RankTrainer.reduce_gradients):
        return conformance(engine, sink, "tensorwise")


def routing(engine, sink, shift):
    """Each token is sent `shift` experts further on than it chose."""
    routes, experts = ShardedExperts.routes, engine.config.model.experts
    with (
        patch.object(ShardedExperts, "routes", lambda self, chosen: routes(self, (chosen + shift) % experts)),
        engine.trainer(engine.config, seed=0, backend=None) as trainer,
        trainer.evaluating(),
    ):
        return check_mixtures(trainer.model, lambda: trainer.loss(trainer.micro_batches()[0]), "bf16")
