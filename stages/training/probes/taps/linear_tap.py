"""Checking every call of a layer from its boundary: torchao's, fp8gate's own, and any `nn.Linear`.

Each GEMM is checked as soon as its result exists, so only a sample of the input waits for the backward pass.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends import DelayedState
from fp8gate.kernels.blocks import amax
from fp8gate.stages.training.probes import delayed_scales
from fp8gate.stages.training.probes.autograd_graph import GradientDestination, ModuleCall
from fp8gate.stages.training.probes.gemm_check import Reading, error_and_gain, operand
from fp8gate.stages.training.probes.ledger import COARSE_ERROR
from fp8gate.stages.training.probes.taps import declared_recipe
from fp8gate.stages.training.probes.taps.declared_recipe import Declared
from fp8gate.stages.training.probes.taps.linear_call import LinearCall, Scales
from fp8gate.stages.training.probes.taps.tap import Step, Tap
from fp8gate.stages.training.probes.taps.weight_checks import FIRST_ROWS, opened
from fp8gate.stages.training.probes.tensors import Unprobed, all_finite, by_token, is_plain, spread

INPUT_SIDE = 32
"""Rows, and as many columns, that are kept of each input for comparing a recomputed pass."""


class LinearTap(Tap):
    counts_flops = True

    def __init__(self, step: Step, name: str, layer: nn.Module) -> None:
        super().__init__(step, name)
        self.layer: Any = layer
        self.by: Declared | None = None
        """What it must run at this step; None for BF16."""
        self.calls, self.refused, self.saw_backward = 0, False, False
        self.amaxes: dict[str, list[float]] = defaultdict(list)
        """Under delayed scaling, by role, those of the calls that were trained."""
        self._declares = False
        self._states: dict[str, DelayedState] = {}
        self._first_passes: dict[float, Scales] = {}
        self._inputs: dict[torch.Size, list[Tensor]] = defaultdict(list)
        """By shape, samples of the inputs in the forward passes."""

    def enter(self, call: ModuleCall) -> None:
        x = next((each for each in (*call.args, *call.kwargs.values()) if isinstance(each, Tensor)), None)
        was_refused, self.refused = self.refused, True
        if x is None or not is_plain(x):
            raise Unprobed(f"its input is a {type(x).__name__}")
        if not self.calls:
            self._prepare(x)
        self.calls, self.refused = self.calls + 1, was_refused
        scales = {role: state.scale.clone().view(1, 1) for role, state in self._delayed_state().items()}
        if opened(self.layer.weight)[1]:
            scales["weight"] = self.layer.weight._scale.view(1, 1)
        call.kept = x, x._version, GradientDestination.of(x), scales

    def leave(self, call: ModuleCall) -> None:
        (x, version, source, scales), weight = call.kept, self.layer.weight
        y, *others = call.output if isinstance(call.output, tuple | list) else (call.output,)
        was_refused, self.refused = self.refused, True
        if not (isinstance(y, Tensor) and is_plain(y) and x.ndim and y.ndim and x._version == version):
            raise Unprobed("it does not map one tensor to another and leave its input as it was")
        if (y.shape[-1], x.shape[-1]) != weight.shape or y.shape[:-1].numel() != x.shape[:-1].numel():
            raise Unprobed(f"it maps {list(x.shape)} to {list(y.shape)}, which its weight alone does not")
        bias = getattr(self.layer, "bias", None)
        # Megatron's layers can return their bias for the caller to add.
        added = isinstance(bias, Tensor) and bias.numel() and not any(each is bias for each in others)
        checked = LinearCall(self, bias if added else None, scales)
        if not self.step.in_backward():
            self.ledger.flops[self.name] += 2 * x.numel() * len(weight)
        if x.numel():
            self._check_recomputed(by_token(x))
            checked.fprop(call, by_token(x), by_token(y), self._other_scales(x, scales))
        self.refused = was_refused
        if call.recording:
            checked.follow(call, y, source if x.requires_grad else None)

    def close(self) -> None:
        after, by = self._delayed_state(), self.by
        for role, amaxes in self.amaxes.items() if by else ():
            assert by
            before = self._states[role]
            primed_by_us = self.ledger.expectation.layers is not None and any(amaxes)
            problem = delayed_scales.unprimed(before) if primed_by_us else None
            problem = problem or delayed_scales.stale(role, amaxes, before, after[role], by.recipe)
            self.ledger.note("scales", self.name, role, problem)
            self.ledger.passed["scales"].add(self.name)

    def judged(self, *, backward: bool) -> bool:
        return self.by is not None and not self.refused and (self.saw_backward or not backward)

    def note_bypassed(self) -> None:
        """Another module multiplied by its weight, and nothing called it."""
        ledger, layer = self.ledger, self.layer
        # torch's attention uses its output projection so, and marks it by a class that converters leave alone.
        if ledger.expectation.layers is not None or type(layer) is nn.modules.linear.NonDynamicallyQuantizableLinear:
            return
        declared = declared_recipe.of_layer(layer, layer.weight.device)
        if ledger.expects_fp8(self.name, layer.weight.shape, declared):
            ledger.not_judged(self.name, "it should run in FP8, but its weight is used without calling it")

    def doubt(self, call: ModuleCall, reading: Reading) -> str | None:
        """Why a result that is not the oracle's need not be a fault of this layer."""
        layer, kind = self.layer, type(self.layer).__name__
        own_code = type(layer).forward is not nn.Linear.forward or "forward" in vars(layer)
        if self._declares or not own_code:
            return None
        others = (each for key, each in layer.named_parameters() if key not in ("weight", "bias"))
        if any(each.requires_grad for each in others):
            return f"a {kind} with more parameters than a weight and a bias"
        if call.drew_random_numbers:
            return f"a {kind} that draws random numbers"
        if self.ledger.order.precision is None:
            return f"a {kind} that does not say which recipe it runs; give attach its recipe"
        rounds = reading.error < COARSE_ERROR and abs(reading.gain - 1) < reading.error / 2
        return None if self.by or call.ran_fp8 or rounds else f"a {kind} that computes more than a linear layer"

    def _check_recomputed(self, x: Tensor) -> None:
        """Each pass of a reentrant checkpoint is right by itself, even if the second has other random numbers."""
        some = x[spread(len(x), 0, INPUT_SIDE), spread(x.shape[1], 0, INPUT_SIDE)].to(torch.float32, copy=True)
        if not self.step.in_backward():
            self._inputs[x.shape].append(some)
        elif (first := self._inputs.get(x.shape)) and all_finite(some, *first):
            error = min(error_and_gain(some, each)[0] for each in first)
            if error > COARSE_ERROR:
                text = (
                    f"is, when recomputed, not that of the forward pass (error {error:.2g}), so its gradients are wrong"
                )
                self.ledger.note_unless_accepted("gradients", self.name, "input", text)

    def _delayed_state(self) -> Mapping[str, DelayedState]:
        return self.by.delayed_state(self.layer) if self.by else {}

    def _other_scales(self, x: Tensor, scales: Scales) -> Scales | None:
        """A recomputed pass may use the delayed scales of the first one, which is found by its input."""
        if not self._states:
            return None
        key = float(amax(x))
        if not self.step.in_backward():
            self._first_passes[key] = scales
        return self._first_passes.get(key) if self.step.in_backward() else None

    def _prepare(self, x: Tensor) -> None:
        ledger, (values, cast) = self.ledger, opened(self.layer.weight)
        named = ledger.expectation.layers
        own = named[self.name] if named is not None else declared_recipe.of_layer(self.layer, x.device)
        self._declares = own is not None or named is not None
        if ledger.expects_fp8(self.name, values.shape, own) and ledger.recipe:
            if own is None and ledger.recipe.history and type(self.layer).forward is not nn.Linear.forward:
                raise Unprobed(f"a {type(self.layer).__name__}, whose delayed scales cannot be read")
            self.by = own or declared_recipe.assumed(ledger.recipe, x.device)
        self._states = delayed_scales.snapshot(self._delayed_state())
        if ledger.recipe is None or not (self.by or ledger.is_wanted(self.name)):
            return
        recipe = self.by.recipe if self.by else replace(ledger.recipe, history=0, margin=0)
        scale = self._states["weight"].scale if self._states else self.layer.weight._scale.view(1, 1) if cast else None

        def first_rows() -> Tensor:
            some = operand(values, FIRST_ROWS, recipe.cast("fprop", "weight"), "weight", scale)
            return some.cast.dequantise() if some.cast else some.source

        ledger.weights.remember(ledger.step, self.name, first_rows)
        ledger.note("masters", self.name, "weight", ledger.weights.misgathered(f"{self.name}.weight", values, cast))
