"""The one set of probes. fp8gate's own loop and `attach` both drive it, and differ only in how they find the steps."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fp8gate.stages.training.probes.autograd_graph import backward_pass
from fp8gate.stages.training.probes.model_ledger import Expectation, ModelLedger
from fp8gate.stages.training.probes.module_names import named_modules, parameter_name
from fp8gate.stages.training.probes.operators import is_being_recorded
from fp8gate.stages.training.probes.optimiser.cut_off import CutOff
from fp8gate.stages.training.probes.optimiser.gradient_sums import GradientSums
from fp8gate.stages.training.probes.optimiser.master_watch import MasterWatch
from fp8gate.stages.training.probes.optimiser.rank_exchange import RankExchange
from fp8gate.stages.training.probes.optimiser.update_check import UpdateCheck
from fp8gate.stages.training.probes.optimiser.weight_watch import WeightWatch
from fp8gate.stages.training.probes.probed_step import ProbedStep
from fp8gate.stages.training.probes.ranks.peers import Peers
from fp8gate.stages.training.probes.ranks.replicas import Replicas
from fp8gate.stages.training.probes.tensors import is_sharded
from fp8gate.validation.findings import Finding

HookResult = tuple[tuple[Any, ...], dict[str, Any]] | None


class Inspector:
    """Call `begin` before a probed step's first pass and `end` after its last update.

    Register `before_update` and `after_update` as the optimisers' step hooks. None of these raises.
    """

    def __init__(self, models: Mapping[str, nn.Module], expectation: Expectation, step: Callable[[], int]) -> None:
        """`step` gives the number of the step under way, counted from 1."""
        self.models, self.ledger, self._step = models, ModelLedger(expectation), step
        self.weights, self.update = WeightWatch(self.ledger), UpdateCheck(self.ledger)
        self._masters, self._cut_off = MasterWatch(self.ledger), CutOff(self.ledger)
        self.passes: ProbedStep | None = None
        """Those of a probed step, until its first update."""
        self._sums: GradientSums | None = None
        self._exchange = RankExchange()
        self._peers = Peers(self.ledger)
        self._replicas = Replicas(self._peers)
        self._functions: set[type] = set()
        self._stepping: list[torch.optim.Optimizer] = []
        self.find_parameters()

    def find_parameters(self) -> None:
        """Again, since a converter may have replaced them. FSDP2's root may be holding gathered ones."""
        known = self.ledger.weights.trained
        found = {
            parameter_name(name, key): parameter
            for name, module in named_modules(self.models)
            for key, parameter in module.named_parameters(recurse=False)
        }
        self.ledger.weights.trained = found | {name: known[name] for name in found if is_sharded(known.get(name))}
        self.update.names = {id(each): name for name, each in reversed(self.ledger.weights.trained.items())}

    def look(self, step: int) -> None:
        """At all weights and optimisers' states as they are after this step. Call it inside `probing`."""
        self.weights.look(step)
        self.update.states.look(self.update.names, step)

    def begin(self, *, warming_up: bool, compiled: bool = False) -> None:
        ledger, step = self.ledger, self._step()
        self.end()
        ledger.step, ledger.turn, ledger.warming_up, ledger.metrics = step, len(ledger.steps), warming_up, {}
        with ledger.probing("the model"):
            self.find_parameters()
            self.look(step - 1)
            self.update.follow_from(step)
            self._sums = GradientSums(ledger, self._exchange)
            self.passes = ProbedStep(ledger, self.models, self._sums, self._functions, self._peers, compiled=compiled)
        if self.passes:
            self.passes.watch_operators()

    def end_passes(self, refusal: str = "") -> None:
        """`refusal` says why the optimiser's gradients will not be the sum of those seen so far."""
        passes, self.passes = self.passes, None
        if passes is None:
            return
        try:
            passes.close()
        except Exception as error:
            self.ledger.crashed("the end of the passes", error)
        if self.ledger.expectation.layers is None:
            with self.ledger.probing("the replicas"):
                self._replicas.record(self.ledger.weights.trained)
        self._peers.settle()
        passes.step.sums.refusal = refusal
        passes.step.sums.stop_following()
        if passes.passes and not self.ledger.warming_up:
            self.ledger.steps.append(self.ledger.step)

    @property
    def awaits_optimiser(self) -> bool:
        """Whether the probed step has gradients that no optimiser has been given yet."""
        return bool(self._sums and any(each.terms and not each.held for each in self._sums.totals.values()))

    @property
    def is_updating(self) -> bool:
        return bool(self._stepping)

    def end(self) -> None:
        self.end_passes()
        sums, self._sums, self._stepping = self._sums, None, []
        if sums:
            with self.ledger.probing("the gradients"):
                sums.close()
                self.weights.after_probe(sums)
                self._cut_off.after_probe(sums)

    def before_update(
        self, optimiser: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> HookResult:
        """An optimiser that is given a closure has no gradients until it has called it."""
        if is_being_recorded() or not (self._sums or self.update.is_following(self._step())):
            return None
        is_nested = any(each is optimiser for each in self._stepping)
        self._stepping.append(optimiser)
        if is_nested:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._has_gradients(optimiser)
            return None
        once = functools.cache(lambda: self._has_gradients(optimiser))

        def watched() -> Any:
            loss = closure()
            once()
            return loss

        return (args, kwargs | {"closure": watched}) if "closure" in kwargs else ((args[0], watched, *args[2:]), kwargs)

    def _has_gradients(self, optimiser: torch.optim.Optimizer) -> None:
        sums = self._sums
        if backward_pass() == -1:
            self.end_passes()
        with self.ledger.probing("the optimiser"):
            if sums:
                sums.check(optimiser)
                self._masters.before_update(optimiser, sums)
                held = [(each.held.master, each) for each in sums.totals.values() if each.held]
                self.update.names |= {id(own): each.name for own, each in held if own.numel() <= each.shape.numel()}
            self.update.before(optimiser, self._step())

    def after_update(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._stepping and self._stepping[-1] is optimiser:
            self._stepping.pop()
            if not any(each is optimiser for each in self._stepping):
                with self.ledger.probing("the update"):
                    self.update.after(optimiser)

    def findings(self, stage: str, steps_done: int) -> list[Finding]:
        """Of the steps that have ended."""
        cut_off = []
        with self.ledger.probing("the weights"):
            if steps_done:
                self.look(steps_done)
                cut_off = self._cut_off.findings(stage, steps_done)
        weights = self.weights.findings(stage, optimiser_moved=self.update.moved)
        return self.ledger.conclusions(stage) + cut_off + weights
