"""Jobs for `LocalEngine.run`. Each takes its own config and DeepSpeed settings, so that cases share their ranks."""

import copy
import os
import signal

from torch import distributed
from torch.utils.checkpoint import set_checkpoint_early_stop

from fp8gate.stages.conformance.checks import check_in_model
from fp8gate.stages.tools.faults import amax_group
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.stages.training.engines.run_arm import run_arm


class Crash(Exception):
    pass


def variant(plan, config, settings):
    plan = copy.copy(plan)
    plan.config, plan.settings = config, settings
    return plan


def histories(trainer):
    layers = trainer.precision.active.layers
    return {
        (name, role): (state.history.clone(), state.scale.clone())
        for name, layer in layers.items()
        for role, state in trainer.backend.delayed_state(layer).items()
    }


def first_step(plan, sink, config, settings, recipe):
    with variant(plan, config, settings).trainer(config, seed=0, backend=plan.backends[recipe]) as trainer:
        trainer.switch(trainer.backend)
        held = sum(each.numel() for each in trainer.model.parameters())
        return trainer.gradient(), trainer.of_all_ranks(histories(trainer)), held


def long_run(plan, sink, config, settings, request, folder, crash_after=None):
    """The rows, the findings and the manifest, and every rank's last state."""
    plan, rows, last = variant(plan, config, settings), [], {}
    make = plan.trainer

    def spied(*args, **kwargs):
        trainer = make(*args, **kwargs)
        step = trainer.step

        def counted(*args):
            if trainer.steps_done == crash_after:
                raise Crash
            metrics = step(*args)
            if trainer.steps_done == request.steps:
                last["ranks"] = trainer.of_all_ranks((trainer.weights(), histories(trainer)))
            return metrics

        trainer.step = counted
        return trainer

    plan.trainer = spied
    try:
        manifest, findings = run_arm(plan, lambda *row: rows.append(row), ArmJob(request=request, checkpoints=folder))
    except Crash:
        return None
    return rows, findings, manifest, last["ranks"]


def check_model(plan, sink, config, settings, recipe):
    # Transformer Engine recomputes a block to its end, as torch does only when told to.
    with set_checkpoint_early_stop(False):
        return check_in_model(variant(plan, config, settings), sink, recipe, 0, None)


def check_model_without_a_rank(plan, sink, config, settings):
    """The second rank's gradient never arrives."""
    plan = variant(plan, config, settings)
    make = plan.trainer

    def faulty(*args, **kwargs):
        trainer = make(*args, **kwargs)
        backward = trainer.engine.backward
        trainer.engine.backward = lambda loss: backward(loss * 2 * (trainer.rank == 0))
        return trainer

    plan.trainer = faulty
    return check_in_model(plan, sink, "tensorwise", 0, None)


def amax_fault(plan, sink, trainer_class, config):
    return amax_group.probe(trainer_class, config, 0)


def lose_a_rank(plan, sink):
    with plan.trainer(plan.config, seed=0, backend=None) as trainer:
        trainer.step()
        if distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        trainer.step()
