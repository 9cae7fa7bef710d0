"""The weights over the whole run, between the probes too: they must move, and they must stay finite."""

import math
from typing import Any

import torch
from torch import Tensor

from fp8gate.stages.training.probes.ledger import LAYERS_NAMED, STEPS_TO_LEAVE_GRID
from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.optimiser.gradient_sums import GradientSums
from fp8gate.stages.training.probes.tensors import all_finite, fingerprint, local_values, not_finite, spread, tensors_in
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.wording import some

CHECK = "finite"
STEPS_PER_LOOK = 50
"""A look at all weights makes the host wait for the device. A weight that is not finite stays so until then."""
LONGEST_SKIP = 40
"""Passes in a row. A loss scale that halves each time has come down from 2^32 by then."""
OUTPUT_SAMPLES = 4096


class WeightWatch:
    def __init__(self, ledger: ModelLedger) -> None:
        self.ledger = ledger
        self._finite_at, self._looks = 0, 0
        self._outputs: list[tuple[int, Tensor]] = []
        self._spoilt: list[int] = []
        """The steps of the latest passes in a row whose output was not finite."""
        self._skipped: set[int] = set()
        self._first: dict[str, Tensor] = {}
        self._first_step: int | None = None
        self._moved = False
        self._earlier: dict[str, tuple[int, Tensor, bool]] = {}
        self._wasted_steps: list[int] | None = []
        self._patched: set[str] = set()

    def see_output(self, step: int, output: object) -> None:
        """After each training pass. This costs one small kernel, and the host waits for nothing."""
        values = next((own for each in tensors_in(output) if (own := local_values(each)) is not None), None)
        if values is not None and values.element_size() > 1:
            some_rows = values.view(-1) if values.is_contiguous() else values[(0,) * (values.ndim - 1)]
            self._outputs.append((step, some_rows[spread(len(some_rows), step, OUTPUT_SAMPLES)].amax()))
        if len(self._outputs) >= 20 * STEPS_PER_LOOK:
            self._read_outputs()

    def look(self, step: int) -> None:
        """At all trained weights as they are after this step."""
        self._read_outputs()
        weights = self._weights()
        if not weights or self.ledger.problems[CHECK]:
            return
        self._looks += 1
        if spoilt := not_finite(weights):
            since = f"after step {self._finite_at}" if self._finite_at else "from the start or soon after"
            since += f"; the model's output has not been since step {self._spoilt[0]}" if self._spoilt else ""
            text = f"stopped being finite {since}; {len(spoilt)} of {len(weights)} parameters are spoilt"
            self.ledger.note(CHECK, spoilt[0], "values", text, step)
            return
        self._finite_at = step
        if not self._moved:
            self._first_step = step if self._first_step is None else self._first_step
            now = {name: fingerprint(values) for name, values in weights.items()}
            self._moved = any(not torch.equal(self._first.setdefault(name, now[name]), now[name]) for name in now)

    def after_probe(self, sums: GradientSums) -> None:
        """A parameter that has a gradient at two probes must have moved in between."""
        step = self.ledger.step
        for total in sums.totals.values():
            due = total.due
            if not (total.terms and due.any() and all_finite(due)):
                self._earlier.pop(total.name, None)
                continue
            must_move = total.must_move()
            then, earlier, had_to = self._earlier.setdefault(total.name, (step, total.fingerprint, must_move))
            if not torch.equal(earlier, total.fingerprint):
                self._earlier[total.name] = step, total.fingerprint, must_move
            elif step - then >= STEPS_TO_LEAVE_GRID and (must_move or had_to):
                module, _, key = total.name.rpartition(".")
                cause = "the optimiser's updates do not reach it"
                cure = "" if total.held else "; give it to an optimiser, or freeze it with requires_grad_(False)"
                text = f"gets gradients but is as it was at step {then}: {cause}{cure}"
                self.ledger.note("masters", module or "model", key, text)
        for name in sorted(self._patched & sums.patched):
            text = "is not finite at two probes in a row, and the trainer steps on with other values in its place"
            self.ledger.note(CHECK, name, "gradient", text)
        self._patched = sums.patched
        if self._wasted_steps is not None:
            self._wasted_steps = [*self._wasted_steps, step] if sums.threw_away else None
            if self._wasted_steps and len(self._wasted_steps) > 1:
                text = (
                    f"are cleared before the optimiser has them, at every probed step ({some(self._wasted_steps, 3)})"
                )
                self.ledger.note_unless_accepted("gradient_sums", "model", "gradients", text)

    def findings(self, stage: str, *, optimiser_moved: bool) -> list[Finding]:
        """Its failures are the ledger's."""
        ledger, found = self.ledger, []
        if self._looks and not ledger.problems[CHECK]:
            message = f"the weights are finite after step {self._finite_at}"
            if self._skipped:
                message += f", though the model's output was not at steps {some(sorted(self._skipped), LAYERS_NAMED)}"
            found.append(Finding(stage, CHECK, ledger.subject, Status.WARN if self._skipped else Status.PASS, message))
            if not self._moved and (steps := self._finite_at - (self._first_step or 0)):
                message = f"no weight of the model has changed in {steps} steps, so no training was judged"
                message += "; the optimiser changes other tensors" if optimiser_moved else ""
                found.append(Finding(stage, "movement", ledger.subject, Status.INCONCLUSIVE, message))
        return found

    def _weights(self) -> dict[str, Tensor]:
        trained = {id(each): (name, each) for name, each in reversed(self.ledger.weights.trained.items())}
        pairs = ((name, _trained_values(each)) for name, each in reversed(trained.values()) if each.requires_grad)
        return {name: values for name, values in pairs if values is not None and values.element_size() > 1}

    def _read_outputs(self) -> None:
        outputs, self._outputs = self._outputs, []
        if not outputs:
            return
        values = torch.stack([value.to(outputs[0][1]) for _, value in outputs]).tolist()
        for (step, _), value in zip(outputs, values, strict=True):
            # Masked logits are minus infinity by right.
            self._spoilt = [*self._spoilt, step] if math.isnan(value) or value == math.inf else []
            self._skipped.update(self._spoilt[-1:])
        if len(self._spoilt) > LONGEST_SKIP and all(all_finite(values) for values in self._weights().values()):
            text = f"has not been finite in {len(self._spoilt)} passes in a row"
            self.ledger.note(CHECK, "the model's", "output", text, self._spoilt[0])


def _trained_values(parameter: Any) -> Tensor | None:
    """Of a parameter that is held in FP8, those of its FP32 copy."""
    values = local_values(parameter)
    return local_values(getattr(parameter, "main_param", None)) if values is None else values
