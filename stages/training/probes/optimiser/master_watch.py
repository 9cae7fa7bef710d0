"""The tensors that the optimisers update: they keep their precision, and the model's weights follow them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.stages.training.probes.ledger import STEPS_TO_LEAVE_GRID
from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.optimiser.given import Held
from fp8gate.stages.training.probes.optimiser.gradient_sums import CHECK as SUMS
from fp8gate.stages.training.probes.optimiser.gradient_sums import GradientSums, Total
from fp8gate.stages.training.probes.taps.fp8_values import LEAST_CODES, codes_in, run_around
from fp8gate.stages.training.probes.tensors import all_finite, local_values

CHECK = "masters"
FP32_PLAY = 2.0**-21
"""Relative: the roundings of scaling a value and of scaling it back."""
MOVED = 2.0**-12
"""Relative. A value that has changed by this much is on a grid again only if something put it there."""
FP8_STEP, FP8_UNDERFLOW = 2.0**-3, 2.0**-14
"""Of a value and of the largest one: how far a model's weight may be from its master, if it is held in FP8."""
STRAYS = 0.02
"""Share of the sampled weights that may be further."""


@dataclass(frozen=True, eq=False)
class _Run:
    """The values around a master's largest gradient at one probe."""

    step: int
    place: int
    values: Tensor
    must_move: bool


class MasterWatch:
    def __init__(self, ledger: ModelLedger) -> None:
        self.ledger = ledger
        self._copies: dict[str, Held] = {}
        """A copy is found by its values, so it is remembered for when they no longer agree."""
        self._runs: dict[str, _Run] = {}

    def before_update(self, optimiser: torch.optim.Optimizer, sums: GradientSums) -> None:
        """In a probed step, once the sums have been checked."""
        own = {id(master) for group in optimiser.param_groups for master in group["params"]}
        for total in sums.totals.values():
            name, held = total.name, total.held
            if held and id(held.master) in own:
                self._check_precision(total, held)
                if held.master is not self.ledger.weights.trained.get(name) and name in self.ledger.passed[SUMS]:
                    self._copies[name] = held
                    self.ledger.weights.copied.update([name] * _is_whole_fp32(held, total))
            if (copy := self._copies.get(name)) and id(copy.master) in own:
                self._check_copy(total, copy)

    def _check_copy(self, total: Total, copy: Held) -> None:
        master, weights = local_values(copy.master), local_values(total.parameter)
        if master is None or weights is None:
            return
        own = Held(weights, {}).sample_of(weights, total.shape, self.ledger.turn, weights.device)[0]
        due, inside = copy.sample_of(master, total.shape, self.ledger.turn, weights.device)
        own, due = own[inside], due[inside]
        if not (due.numel() and all_finite(own, due)):
            return
        share = float(((own - due).abs() > FP8_STEP * due.abs() + FP8_UNDERFLOW * due.abs().max()).float().mean())
        if share > STRAYS:
            text = f"differs from the copy that the optimiser updates in {share:.0%} of its values"
            self.ledger.note_unless_accepted(CHECK, total.name, "values", f"{text}: it is not written back")

    def _check_precision(self, total: Total, held: Held) -> None:
        master, gradient, step = local_values(held.master), held.gradient, self.ledger.step
        if master is None or gradient is None or not _is_whole_fp32(held, total):
            return
        earlier = self._runs.get(total.name)
        if earlier and step - earlier.step < STEPS_TO_LEAVE_GRID:
            return
        if earlier and (codes_in(now := run_around(master, earlier.place), FP32_PLAY) or 0) >= LEAST_CODES:
            moved = ((now - earlier.values).abs() > MOVED * now.abs()).any()
            if moved or (earlier.must_move and now.equal(earlier.values)):
                module, _, key = total.name.rpartition(".")
                harm = "holds only FP8 values: the master weights pass through FP8, so small updates are lost"
                self.ledger.note(CHECK, module or "model", key, harm)
        place = int(gradient.argmax())
        self._runs[total.name] = _Run(step, place, run_around(master, place), total.must_move())


def _is_whole_fp32(held: Held, total: Total) -> bool:
    master = local_values(held.master)
    return master is not None and master.dtype == torch.float32 and master.shape == total.shape
