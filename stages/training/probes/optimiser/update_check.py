"""The update: sampled weights are trained a second time in FP64, on the gradients that the optimiser is given.

A state in low precision loses little in one step. So the copy keeps its own state for several steps in a row.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.optimiser.given import gradient_of
from fp8gate.stages.training.probes.optimiser.state_watch import MOMENTS, StateWatch
from fp8gate.stages.training.probes.optimiser.update_rules import ELEMENTWISE, Adam, Elementwise, Sgd
from fp8gate.stages.training.probes.tensors import is_sharded, local_values, spread

CHECK = "update"
STEPS_FOLLOWED = 10
"""After each probed step."""
ELEMENTS = 2048
"""Of each parameter."""
LARGEST_ERROR = 0.3
"""Relative RMS, beyond the rounding of the weights. Moments in FP8 with sound scales give up to about 0.1."""
LOST = 0.01
"""Share of a state's elements that are zero, though their gradients were not, from which it has underflowed."""
_TORCHS_OWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, *ELEMENTWISE)


@dataclass(eq=False, kw_only=True)
class _Shadow:
    rule: Sgd | Adam | Elementwise
    step: int
    sums: Tensor | float = 0.0
    """By reading: the squared error beyond rounding, the squared update due, and its product with the real one."""
    steps: int = 0
    due: Tensor | None = None


class UpdateCheck:
    def __init__(self, ledger: ModelLedger) -> None:
        self.ledger, self._last_step, self._last_run_ends = ledger, 0, 0
        self.names: dict[int, str] = {}
        """Of the tensors that optimisers hold, by `id`."""
        self.states = StateWatch(ledger)
        self.moved = False
        """Whether an optimiser was seen to change a weight."""
        self._shadows: dict[int, _Shadow] = {}
        self._pending: list[tuple[str, Any, dict[str, Any], Tensor, _Shadow | None]] = []
        self._step = 0

    def follow_from(self, step: int) -> None:
        """However often the probes come, half of the steps are left alone."""
        rested = not self._last_run_ends or step > self._last_run_ends + STEPS_FOLLOWED
        self._last_run_ends = step + STEPS_FOLLOWED if rested else self._last_run_ends
        self._last_step = max(step, self._last_run_ends)

    def is_following(self, step: int) -> bool:
        if step > self._last_step:
            self._shadows.clear()
        return step <= self._last_step

    def before(self, optimiser: torch.optim.Optimizer, step: int) -> None:
        self._pending, self._step = [], step
        self.states.add(optimiser)
        found_inf, scale = getattr(optimiser, "found_inf", None), getattr(optimiser, "grad_scale", None)
        if isinstance(found_inf, Tensor) and found_inf.any():
            return  # A fused optimiser is told of an overflow, and skips the step by itself.
        members = [
            (self.names.get(id(master), f"the optimiser's tensor {index} of group {number}"), master, group, own, grad)
            for number, group in enumerate(optimiser.param_groups)
            for index, master in enumerate(group["params"])
            if (own := local_values(master)) is not None and (grad := gradient_of(master)) is not None
            # torchtitan's optimiser only holds the real ones, and has no settings of its own.
            if len(group) > 1
        ]
        unreduced = {name for name, master, *_ in members if _is_laid_out_otherwise(master)}
        self.ledger.doubts[CHECK] |= dict.fromkeys(sorted(unreduced), "its gradient is reduced inside the optimiser")
        members = [member for member in members if member[0] not in unreduced]
        samples = _on_host([tensor for *_, own, grad in members for tensor in (own, grad)])
        for (name, master, group, *_), weights, gradient in zip(members, samples[::2], samples[1::2], strict=True):
            gradient = gradient / (float(scale) if isinstance(scale, Tensor) else 1.0)
            shadow = self._shadows.pop(id(master), None)
            if shadow is None or shadow.step != step - 1:
                shadow = _start(optimiser, master, group)
            if shadow and gradient.isfinite().all() and weights.isfinite().all():
                shadow.due = shadow.rule.updates(weights, -gradient if group.get("maximize") else gradient, group)
                shadow.step, self._shadows[id(master)] = step, shadow
            if name not in self.ledger.passed[CHECK]:
                self.states.before_update(name, step, gradient, _moments(optimiser, master), group)
            self._pending.append((name, master, group, weights, self._shadows.get(id(master))))

    def after(self, optimiser: torch.optim.Optimizer) -> None:
        pending, self._pending = [each for each in self._pending if local_values(each[1]) is not None], []
        samples = _on_host([own for each in pending if (own := local_values(each[1])) is not None])
        for (name, master, group, before, shadow), after in zip(pending, samples, strict=True):
            if before.shape != after.shape or not after.isfinite().all():
                continue
            self.moved |= not torch.equal(before, after)
            if shadow is None or shadow.due is None:
                if name not in self.ledger.passed[CHECK]:
                    self._unknown(name, optimiser)
                continue
            made, due = after - before, shadow.due
            rounding = torch.finfo(master.dtype).eps * torch.maximum(before.abs(), after.abs())
            beyond = ((made - due).abs() - rounding).clamp(min=0)
            shadow.sums = shadow.sums + torch.stack([beyond.square(), due.square(), made * due]).sum(-1)
            shadow.steps += 1
            self._judge(name, optimiser, master, group, shadow, made)

    def _judge(
        self, name: str, optimiser: torch.optim.Optimizer, master: Any, group: Any, shadow: _Shadow, made: Tensor
    ) -> None:
        assert isinstance(shadow.sums, Tensor)
        ledger, (noise, energy, along) = self.ledger, shadow.sums[:, int(shadow.sums[0].argmin())].tolist()
        error = math.sqrt(noise / energy) if energy else math.inf if noise else 0.0
        if error <= LARGEST_ERROR:
            if energy and along < energy / 2 and master.element_size() < 4:
                ledger.passed[CHECK].discard(name)
                ledger.doubts[CHECK][name] = "rounding the weight loses most of its update; keep an FP32 copy of it"
            elif energy:
                ledger.passed[CHECK].add(name)
            return
        cause = _lost_state(optimiser, master, group, shadow, made)
        if type(optimiser) in _TORCHS_OWN or cause:
            text = f"is {error:.2g} from what {type(optimiser).__name__} gives in FP64 (limit {LARGEST_ERROR:g})"
            over = f" over {shadow.steps} steps" if shadow.steps > 1 else ""
            text += over + (f": {cause}" if cause else "")
            ledger.note_unless_accepted(CHECK, name, "update", text, self._step)
        else:
            ledger.passed[CHECK].discard(name)
            self._unknown(name, optimiser)

    def _unknown(self, name: str, optimiser: torch.optim.Optimizer) -> None:
        why = f"the rule of {type(optimiser).__name__} is not known, so they only have to move"
        self.ledger.doubts[CHECK].setdefault(name, why)


def _start(optimiser: torch.optim.Optimizer, master: Any, group: Mapping[str, Any]) -> _Shadow | None:
    """From the state of torch's own optimisers, and of any other only while it has none."""
    held = {
        key: own for key, value in optimiser.state.get(master, {}).items() if (own := local_values(value)) is not None
    }
    kind, state = type(optimiser), optimiser.state.get(master, {})
    count = int(state.get("step", group.get("step", 0)))
    if kind not in _TORCHS_OWN and (count or any(_is_filled(value) for value in state.values())):
        return None
    moments = dict(zip(held, _on_host(list(held.values())), strict=True)) if kind in _TORCHS_OWN else {}
    if kind in ELEMENTWISE:
        size = len(_on_host([own])[0]) if (own := local_values(master)) is not None else 0
        return _Shadow(rule=Elementwise(kind, state, moments, size), step=0)
    if isinstance(optimiser, torch.optim.SGD):
        return _Shadow(rule=Sgd(moments), step=0)
    if len(group.get("betas", ())) != 2 or not isinstance(group.get("eps"), float):
        return None
    readings = [(decoupled, corrected) for decoupled in (True, False) for corrected in (True, False)]
    if kind in _TORCHS_OWN:
        readings = [(bool(group.get("decoupled_weight_decay", kind is torch.optim.AdamW)), True)]
    return _Shadow(rule=Adam(moments, count, readings), step=0)


def _moments(optimiser: torch.optim.Optimizer, master: Any) -> dict[str, Tensor]:
    state, whole = optimiser.state.get(master, {}), local_values(master)
    held = {key: own for key in MOMENTS if (own := local_values(state.get(key))) is not None}
    held = {key: own for key, own in held.items() if whole is not None and own.shape == whole.shape}
    return dict(zip(held, _on_host(list(held.values())), strict=True))


def _is_laid_out_otherwise(master: Any) -> bool:
    """A DTensor's gradient may still be partial, or whole where the parameter is a shard."""
    return is_sharded(master) and is_sharded(master.grad) and master.grad.placements != master.placements


def _is_filled(value: object) -> bool:
    own = local_values(value)
    return isinstance(value, Tensor) and value.numel() > 1 and (own is None or bool(own.float().any()))


def _lost_state(optimiser: torch.optim.Optimizer, master: Any, group: Any, shadow: _Shadow, made: Tensor) -> str | None:
    """Another class may mean another rule. So its update is wrong only if its state shows why."""
    if not isinstance(rule := shadow.rule, Adam):
        return None
    is_adam = any("adam" in cls.__name__.lower() for cls in type(optimiser).__mro__)
    state = {key: value for key, value in optimiser.state.get(master, {}).items() if isinstance(value, Tensor)}
    moments = {key: value for key, value in state.items() if value.numel() == master.numel() > 1}
    alive = (rule.first != 0).all(0) & (rule.second != 0).all(0)
    zeros = {
        key: float(((sample == 0) & alive).sum() / alive.sum().clamp(min=1))
        for key, value in moments.items()
        if (own := local_values(value)) is not None and len(sample := _on_host([own])[0]) == len(alive)
        if not any(word in key.lower() for word in ("max", "comp", "kahan", "err", "resid"))
    }
    underflowed = next((f"{share:.0%} of {key} is zero" for key, share in zeros.items() if share > LOST), None)
    beta1, beta2 = map(float, group["betas"])
    # By Cauchy and Schwarz, no history of gradients takes Adam further than this in one step.
    reach = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2)) if beta1**2 < beta2 < 1 else math.inf
    runaway = float(made.abs().max()) > 4 * max(reach, 1.0) * float(group["lr"]) > 0
    in_fp8 = any(zeros.get(key, 0) > LOST and value.element_size() == 1 for key, value in moments.items())
    if underflowed and (is_adam or runaway or in_fp8):
        return f"{underflowed}, so the state has underflowed"
    if is_adam and any(value.element_size() == 1 or type(value) is not Tensor for value in moments.values()):
        return "its state in low precision loses the update"
    return "some weights move further than Adam can take them" if is_adam and runaway and rule.count > 1 else None


def _on_host(tensors: list[Tensor]) -> list[Tensor]:
    """Flat samples in FP64. The host waits for each device once."""
    samples = [tensor.reshape(-1)[spread(tensor.numel(), 0, ELEMENTS)] for tensor in tensors]
    found: dict[int, Tensor] = {}
    for kind in {(sample.device, sample.dtype) for sample in samples}:
        alike = {i: sample for i, sample in enumerate(samples) if (sample.device, sample.dtype) == kind}
        together = torch.cat([each.float() if each.element_size() == 1 else each for each in alike.values()])
        found |= zip(alike, together.cpu().double().split([len(each) for each in alike.values()]), strict=True)
    return [found[index] for index in range(len(samples))]
