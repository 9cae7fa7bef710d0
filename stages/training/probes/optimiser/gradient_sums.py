"""From the backward passes to the optimiser: each parameter's gradients are summed apart, on a sample."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8gate.stages.training.probes.autograd_graph import backward_pass, hook_first
from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.optimiser.given import Held, find_held, gradient_of
from fp8gate.stages.training.probes.optimiser.rank_exchange import RankExchange, rank_and_count
from fp8gate.stages.training.probes.optimiser.sum_rule import Sum, wrong_sums
from fp8gate.stages.training.probes.tensors import (
    Unprobed,
    all_finite,
    fingerprint,
    is_sharded,
    local_values,
    sampled,
    spread,
)

CHECK = "gradient_sums"
EXCHANGED = 1 << 18
"""Elements of all parameters that a rank sends to the others."""


@dataclass(eq=False)
class Total:
    """One parameter's gradients in one step. Each tensor is a sample, or None for nothing yet."""

    name: str
    parameter: Any
    shape: torch.Size
    weights: Tensor
    fingerprint: Tensor
    """These two are of the parameter as the model's forward pass had it."""
    arrived: Tensor | None = None
    """What autograd delivered."""
    dummies: Tensor | None = None
    bypassed: Tensor | None = None
    """What of that only stood in for a gradient that took another way, and that gradient."""
    from_layers: Tensor | None = None
    """What of it came from the wgrads of layers."""
    magnitude: Tensor | None = None
    discarded: Tensor | None = None
    """The sum at which the trainer last cleared all gradients."""
    terms: int = 0
    arriving: Tensor | None = None
    stays: bool = False
    """Whether the last gradient was still on the parameter after its hooks had run."""
    suspects: list[Callable[[bool], None]] = field(default_factory=list)
    held: Held | None = None
    given: Tensor | None = None
    rate: float = 0.0
    """How an optimiser holds it, what that one was given, and its learning rate then."""
    was_given: bool = False
    """Whether that was a tensor at all."""

    @property
    def due(self) -> Tensor:
        due = torch.zeros_like(self.weights) if self.arrived is None else self.arrived
        if self.dummies is not None:
            due = (due - self.dummies).nan_to_num(0.0, 0.0, 0.0)  # A dummy may be memory that was never written.
        return due if self.bypassed is None else due + self.bypassed

    def must_move(self) -> bool:
        """Whether one step's update is too large for the weight's rounding to hide."""
        values = local_values(self.parameter)
        if self.held is None or values is None:
            return len(self.shape) > 1 or (values is not None and values.element_size() >= 4)
        size = self.due.abs() if self.given is None or not self.given.any() else self.given.abs()
        # Optimisers with moments take steps of about the learning rate.
        reach = self.rate * ((size > 1e-6).float() if "betas" in self.held.group else size.clamp(max=1.0)) / 4
        return bool((reach > torch.finfo(values.dtype).eps * self.weights.abs()).any())

    def add(self, key: str, sample: Tensor | None) -> None:
        if sample is not None:
            setattr(self, key, sample if (so_far := getattr(self, key)) is None else so_far + sample)


def gradient_buffers(parameter: Any) -> list[Tensor]:
    """Where a backward pass may add a gradient by itself: `main_grad` under any name, or `grad`."""
    attributes = [value for key, value in vars(parameter).items() if isinstance(value, Tensor) and key != "main_param"]
    found = map(local_values, (*attributes, parameter.grad if parameter.is_leaf else None))
    return [buffer for buffer in found if buffer is not None and buffer.shape == parameter.shape]


class GradientSums:
    """For one step."""

    def __init__(self, ledger: ModelLedger, exchange: RankExchange | None = None) -> None:
        self.ledger, self._exchange, self._turn = ledger, exchange, ledger.turn
        self.totals: dict[int, Total] = {}
        self.fp8: torch.dtype | None = None
        """The coarsest format of the FP8 work between the backward passes and the optimiser."""
        self.refusal = ""
        """Why the sums cannot be known."""
        self.model_is_split = False
        self.threw_away = False
        """Whether the optimiser was kept from finite gradients, as when a trainer skips a batch."""
        self.patched: set[str] = set()
        """The parameters whose gradient was not finite, and which the optimiser was given in numbers all the same."""
        self._hooks = ExitStack()
        self._over_ranks: dict[str, tuple[Tensor, Tensor, Tensor]] | None = None
        self._posted = self._optimiser_seen = False

    @property
    def suspects(self) -> bool:
        return any(total.suspects for total in self.totals.values())

    def follow(self, name: str, parameter: Tensor) -> None:
        """From now on. A sharded parameter is passed over until its module has gathered it."""
        if id(parameter) in self.totals or not parameter.requires_grad or is_sharded(parameter):
            return
        values = local_values(parameter)
        if values is None and type(parameter) is not torch.nn.Parameter and hasattr(parameter, "_scale"):
            values = parameter._data.float() / parameter._scale  # type: ignore[attr-defined]
        elif values is None and hasattr(parameter, "_quantizer"):
            values = local_values(parameter.dequantize())
        if values is None:
            return
        total = Total(name, parameter, parameter.shape, sampled(values, self._turn), fingerprint(values))
        self.totals[id(parameter)] = total
        self._hooks.callback(hook_first(parameter, functools.partial(self._arrives, total)).remove)
        self._hooks.callback(parameter.register_post_accumulate_grad_hook(functools.partial(self._adds, total)).remove)

    def replace(self, parameter: Tensor, dummy: Tensor | None, gradient: Tensor) -> None:
        """A call's gradient took another way than autograd's, which got `dummy`."""
        if total := self.totals.get(id(parameter)):
            total.add("dummies", dummy)
            total.add("bypassed", gradient)
            total.add("magnitude", gradient.abs())
            total.terms += dummy is None

    def count(self, parameter: Tensor, wgrad: Tensor | None) -> None:
        if total := self.totals.get(id(parameter)):
            total.add("from_layers", wgrad)

    def suspect(self, parameter: Tensor, settle: Callable[[bool], None]) -> None:
        """`settle` is told whether the optimiser was given the gradient that autograd was not."""
        if total := self.totals.get(id(parameter)):
            total.suspects.append(settle)
        else:
            settle(False)

    def _arrives(self, total: Total, gradient: Tensor | None) -> None:
        with self.ledger.probing(total.name):
            values = local_values(gradient)
            total.arriving = None if values is None else sampled(values, self._turn)

    def _adds(self, total: Total, parameter: Tensor) -> None:
        """Not called for what `autograd.grad` only returns."""
        with self.ledger.probing(total.name):
            sample, total.arriving = total.arriving, None
            total.add("arrived", sample)
            if sample is not None:
                total.add("magnitude", sample.abs() if total.dummies is None else (total.due - total.bypassed).abs())  # type: ignore[operator]
                total.terms += 1
            total.stays = parameter.grad is not None or bool(gradient_buffers(parameter))

    def before_pass(self) -> None:
        """Notice if the trainer has cleared all gradients since the last backward pass."""
        begun = [total for total in self.totals.values() if total.arrived is not None or total.bypassed is not None]
        if not begun or any(not total.stays or self._holds_gradient(total) for total in begun):
            return
        for total in begun:
            total.add("discarded", total.due)
            total.arrived = total.dummies = total.bypassed = None
            if total.discarded is not None and not all_finite(total.discarded):
                total.magnitude, total.suspects = None, []

    def _holds_gradient(self, total: Total) -> bool:
        shard = gradient_of(self.ledger.weights.trained.get(total.name, total.parameter))
        return any(each.any() for each in (*gradient_buffers(total.parameter), *([] if shard is None else [shard])))

    def stop_following(self) -> None:
        self._hooks.close()

    def check(self, optimiser: torch.optim.Optimizer) -> None:
        """Just before one of the trainer's optimisers steps."""
        ledger, self._optimiser_seen = self.ledger, True
        totals = {total.name: total for total in self.totals.values() if total.held is None}
        trained = {name: ledger.weights.trained.get(name, total.parameter) for name, total in totals.items()}
        held = find_held(optimiser, trained, set(map(id, ledger.weights.trained.values())))
        for name, each in held.items():
            total = totals[name]
            if total.arriving is not None and backward_pass() != -1:
                self._adds(total, total.parameter)  # The optimiser steps in a hook that runs before ours.
            total.held, total.rate = each, float(each.group.get("lr") or 0.0)
            total.was_given = each.gradient is not None
            total.given = each.sampled_gradient(total.shape, self._turn, total.weights.device)[0]
        try:
            self._post()
            if self.refusal:
                raise Unprobed(self.refusal)
            self._judge([totals[name] for name in held])
        except Unprobed as why:
            ledger.doubts[CHECK] |= dict.fromkeys(held, str(why))

    def close(self) -> None:
        self.stop_following()
        for total in self.totals.values():
            # Under DeepSpeed, fp8gate's own loop checks the flattened gradients in conformance.
            if total.terms and not total.held and self._optimiser_seen and self.ledger.expectation.layers is None:
                self.ledger.doubts[CHECK][total.name] = "not found among the optimiser's tensors"
            if total.held and not total.terms and total.arriving is None:
                self.ledger.doubts[CHECK].setdefault(total.name, "got no gradient, though it is to be trained")
            if total.suspects and any(key != "grad" for key in vars(total.parameter) if "grad" in key):
                self.ledger.not_judged(total.name.rpartition(".")[0], "its wgrad takes a way that was not followed")
            else:
                self._settle(total, arrived=False)

    def _settle(self, total: Total, *, arrived: bool) -> None:
        suspects, total.suspects = total.suspects, []
        for settle in suspects:
            settle(arrived)

    def _judge(self, totals: list[Total]) -> None:
        ledger, known = self.ledger, [total for total in totals if self._is_known(total)]
        since_cleared = self._sums(known, with_discarded=False)
        if not since_cleared:
            return
        if not all(all_finite(each.given, each.due) for each in since_cleared.values()):
            given = [each.given for each in since_cleared.values()]
            if all_finite(*given) and any(each.any() for each in given):
                self.patched |= {name for name, each in since_cleared.items() if not all_finite(each.due)}
            for total in totals:
                total.suspects = []  # Either the trainer skips this step, or its weights stop being finite.
            return
        if not any(each.given.any() for each in since_cleared.values()) and not self.suspects:
            self.threw_away |= any(each.due.any() for each in since_cleared.values())
            return
        wrong = wrong_sums(since_cleared, self.fp8)
        discarded = [total.discarded for total in known if total.discarded is not None]
        if discarded and all_finite(*discarded):
            if wrong and not wrong_sums(self._sums(known, with_discarded=True), self.fp8):
                wrong = {}  # The trainer had only moved them to a buffer of its own.
            elif not wrong:
                self.threw_away |= not any(self._has_moved(total) for total in known)
        if self._only_suspects_set_the_factor(known):
            for total in known:
                self._settle(total, arrived=False)
        for total in known:
            if total.name in wrong and not total.suspects:
                ledger.note_unless_accepted(CHECK, total.name, "gradient", wrong[total.name])
            elif total.name in since_cleared and total.name not in wrong:
                ledger.passed[CHECK].add(total.name)
            if total.name in since_cleared:
                self._settle(total, arrived=total.name not in wrong)

    def _only_suspects_set_the_factor(self, totals: list[Total]) -> bool:
        """If all wgrads are wrong alike and nothing else is trained, the free factor must not excuse them."""
        trained = [total for total in totals if total.due.any()]
        return bool(trained) and all(
            total.suspects
            and total.arrived is not None
            and total.given is not None
            and _parallel(total.arrived, total.given)
            for total in trained
        )

    def _has_moved(self, total: Total) -> bool:
        """Within the step, as under an optimiser that looks ahead and takes a second gradient."""
        values = local_values(total.parameter)
        return values is not None and not torch.equal(sampled(values, self._turn), total.weights)

    def _is_known(self, total: Total) -> bool:
        why = None
        if total.bypassed is None and getattr(total.parameter, "grad_added_to_main_grad", False):
            why = "added to main_grad inside a layer that is not probed"
        elif not total.terms and rank_and_count()[1] == 1:
            gradient = total.held.gradient if total.held else None
            if total.arriving is None and gradient is not None and gradient.any():
                return True  # A gradient is left over from an earlier step.
            why = "the trainer takes it with autograd.grad" if total.arriving is not None else ""
        if why:
            self.ledger.doubts[CHECK][total.name] = why
        return why is None

    def _sums(self, totals: list[Total], *, with_discarded: bool) -> dict[str, Sum]:
        sums, ranks = {}, rank_and_count()[1]
        for total in totals:
            assert total.held
            given, mine = total.held.sampled_gradient(total.shape, self._turn, total.weights.device)
            own = (given, mine, total.weights, *self._own(total, with_discarded=with_discarded))
            given, mine, weights, due, magnitude = (self._exchanged(each).cpu() for each in own)
            if ranks > 1:
                since_cleared, everything, magnitude = self._collected()[total.name]
                due = everything if with_discarded else since_cleared
            if mine.any():
                given, weights, due, magnitude = (each[mine].double() for each in (given, weights, due, magnitude))
                sums[total.name] = Sum(
                    given=given,
                    due=due,
                    magnitude=magnitude,
                    weights=weights,
                    terms=max(total.terms, 1) * ranks,
                    from_oracle=bool(total.suspects),
                    is_matrix=len(total.shape) > 1,
                    norm=functools.partial(_norm, total.held),
                )
        return sums

    def _own(self, total: Total, *, with_discarded: bool) -> tuple[Tensor, Tensor]:
        due = total.due + total.discarded if with_discarded and total.discarded is not None else total.due
        return due, due.abs() if total.magnitude is None else torch.maximum(total.magnitude, due.abs())

    def _exchanged(self, sample: Tensor) -> Tensor:
        """Flat, and thinned out if the ranks have to send it to each other."""
        flat, ranks = sample.flatten(), rank_and_count()[1]
        return flat[spread(len(flat), 0, max(16, EXCHANGED // len(self.totals)))] if ranks > 1 else flat

    def _post(self) -> None:
        if self._posted or rank_and_count()[1] == 1 or not self._exchange:
            return
        self._posted, totals = True, sorted(self.totals.values(), key=lambda total: total.name)
        parts = [
            [*self._own(total, with_discarded=False)[:1], *self._own(total, with_discarded=True)] for total in totals
        ]
        samples = [torch.stack([self._exchanged(each) for each in three]).cpu() for three in parts]
        self._exchange.post(
            {
                "names": np.array([f"{self.ledger.step} {total.name}" for total in totals], dtype=str),
                "weights": np.array([total.fingerprint.tolist() for total in totals]),
                "lengths": np.array([sample.shape[1] for sample in samples]),
                "samples": torch.cat([torch.zeros(3, 0), *samples], dim=1).numpy(),
            }
        )

    def _collected(self) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
        """By parameter, over all ranks: the sum since the last clearing, the whole sum, and the magnitudes."""
        if self._over_ranks is None:
            assert self._exchange
            first, *others = self._exchange.collect()
            alike = all(np.array_equal(first[key], other[key]) for other in others for key in ("names", "weights"))
            if self.model_is_split or not alike:
                raise Unprobed("the ranks do not all hold the same weights, as they do in data parallelism")
            summed = torch.from_numpy(np.sum([each["samples"] for each in (first, *others)], axis=0, dtype=np.float64))
            names = [name.partition(" ")[2] for name in first["names"].tolist()]
            parts = summed.split(first["lengths"].tolist(), dim=1)
            self._over_ranks = {name: (part[0], part[1], part[2]) for name, part in zip(names, parts, strict=True)}
        return self._over_ranks


def _parallel(one: Tensor, other: Tensor) -> bool:
    return bool(
        torch.cosine_similarity(one.flatten().double(), other.flatten().double(), dim=0, eps=1e-300).abs() > 0.5
    )


def _norm(held: Held) -> float:
    gradient = held.gradient
    return 0.0 if gradient is None else float(torch.linalg.vector_norm(gradient, dtype=torch.float64))
