"""Parameters that an optimiser is to train and that the loss depends on, but that no gradient reaches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.stages.training.probes.ledger import LAYERS_NAMED
from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.optimiser.gradient_sums import GradientSums
from fp8gate.stages.training.probes.tensors import fingerprint, is_sharded, local_values
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.wording import some

CHECK = "cut_off"


@dataclass(frozen=True, eq=False)
class _Sighting:
    step: int
    in_no_grad: bool
    fingerprint: Tensor | None
    """None if the optimiser is given zeros for it, since weight decay then moves it anyway."""


class CutOff:
    """A later gradient clears a parameter. So does a change by other means, as of a teacher's or a codebook's EMA."""

    def __init__(self, ledger: ModelLedger) -> None:
        self.ledger = ledger
        self._sightings: dict[str, _Sighting] = {}

    def after_probe(self, sums: GradientSums) -> None:
        ledger = self.ledger
        for total in sums.totals.values():
            name, given = total.name, total.given
            if total.terms or total.arriving is not None or (given is not None and given.any()):
                ledger.weights.reached.add(name)
                self._sightings.pop(name, None)
                continue
            ledger.weights.reached.discard(name)
            if total.held and name in ledger.weights.in_loss:
                shard = local_values(own) if is_sharded(own := ledger.weights.trained.get(name)) else None
                before = None if total.was_given else total.fingerprint if shard is None else fingerprint(shard)
                self._sightings.setdefault(name, _Sighting(ledger.step, ledger.weights.in_loss[name], before))
        ledger.weights.in_loss.clear()

    def findings(self, stage: str, steps_done: int) -> list[Finding]:
        ledger, cut = self.ledger, {}
        for name, sighting in self._sightings.items():
            if steps_done > sighting.step and self._stands_still(name, sighting):
                if ledger.is_accepted(name):
                    ledger.accepted.setdefault(name, "it gets no gradient")
                else:
                    cut[name] = sighting
        if not cut:
            return []
        # Freezing a part of a model by `no_grad` is as common as losing it that way.
        lost = {name: sighting for name, sighting in cut.items() if not sighting.in_no_grad}
        names = list(lost or cut)
        step = cut[names[0]].step
        cause = "detached, ignored, or in a reentrant checkpoint whose inputs need none" if lost else "under no_grad"
        message = (
            f"no gradient reaches {some(names, LAYERS_NAMED)} at step {step}, though the loss depends on them and an "
            f"optimiser holds them: they are {cause}. If that is meant, freeze them with requires_grad_(False)"
        )
        status = Status.FAIL if lost else Status.INCONCLUSIVE
        return [Finding(stage, CHECK, ledger.subject, status, message, details={"parameters": names, "step": step})]

    def _stands_still(self, name: str, sighting: _Sighting) -> bool:
        parameter = self.ledger.weights.trained.get(name)
        if parameter is None or not parameter.requires_grad or (values := local_values(parameter)) is None:
            return False
        return sighting.fingerprint is None or torch.equal(fingerprint(values).cpu(), sighting.fingerprint.cpu())
