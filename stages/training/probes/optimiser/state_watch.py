"""What holds of any optimiser's state, whatever its rule: it stays finite, and a moment keeps its gradients."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.tensors import local_values, not_finite

MOMENTS = ("exp_avg", "exp_avg_sq", "momentum", "momentum_buffer", "square_avg")
NOTABLE = 2.0**-8
"""Of a sample's largest gradient. Under a sound scale, FP8 holds a moment of these with room to spare."""
LOST = 0.5
"""Share of the notable gradients after which a moment is zero."""
STEPS_IN_A_ROW = 5
"""Some optimisers start with a step that keeps nothing, and some trainers reset the state now and then."""


class StateWatch:
    def __init__(self, ledger: ModelLedger) -> None:
        self.ledger = ledger
        self._optimisers: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._notable: dict[str, tuple[int, Tensor]] = {}
        self._losses: dict[tuple[str, str], int] = {}

    def add(self, optimiser: torch.optim.Optimizer) -> None:
        self._optimisers.add(optimiser)

    def look(self, names: dict[int, str], step: int) -> None:
        """A moment that has overflowed stays infinite. Its weights stay finite, and never move again."""
        states = {
            (names[id(master)], str(key)): own
            for optimiser in self._optimisers
            for master, state in optimiser.state.items()
            if id(master) in names
            for key, value in state.items()
            if isinstance(value, Tensor) and value.numel() > 1
            if (own := local_values(value)) is not None and own.element_size() > 1
        }
        for name, key in () if self.ledger.problems["finite"] else not_finite(states):
            text = "in the optimiser's state is not finite, so its weights no longer train"
            self.ledger.note("finite", name, key, text, step)

    def before_update(
        self, name: str, step: int, gradient: Tensor, moments: dict[str, Tensor], group: dict[str, Any]
    ) -> None:
        """With samples. The state is read this late because a trainer may round it after the optimiser's step."""
        then, notable = self._notable.get(name, (0, None))
        self._notable[name] = step, gradient.abs() > NOTABLE * gradient.abs().max()
        if notable is None or then != step - 1 or notable.sum() < 16 or group.get("momentum") == 0:
            return
        for key, moment in moments.items():
            share = float((moment[notable] == 0).double().mean())
            count = self._losses[name, key] = self._losses.get((name, key), 0) + 1 if share > LOST else 0
            if count >= STEPS_IN_A_ROW:
                text = f"loses its gradients: {share:.0%} of {key} is zero, so the state has underflowed"
                self.ledger.note_unless_accepted("update", name, "update", text, step)
