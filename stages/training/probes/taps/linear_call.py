"""One call of a linear layer: each GEMM against the oracle as soon as its result exists, and the bias's gradient."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.blocks import amax
from fp8gate.kernels.bounds import BF16_ROUNDING
from fp8gate.kernels.quantise import operand_of, quantise
from fp8gate.stages.training.probes.autograd_graph import (
    GradientDestination,
    ModuleCall,
    on_input_gradient,
    on_output_gradient,
)
from fp8gate.stages.training.probes.gemm_check import (
    BF16_ERROR,
    Operand,
    Reading,
    compare,
    error_and_gain,
    operand,
    ranges_of,
    sample,
)
from fp8gate.stages.training.probes.ledger import COARSE_ERROR
from fp8gate.stages.training.probes.taps.tap import ParameterGradient
from fp8gate.stages.training.probes.taps.weight_checks import FIRST_ROWS, opened
from fp8gate.stages.training.probes.tensors import (
    SIDE,
    Unprobed,
    all_finite,
    by_token,
    extremes,
    is_plain,
    sampled,
    spread,
)

if TYPE_CHECKING:
    from fp8gate.stages.training.probes.taps.linear_tap import LinearTap

MOST_COLUMNS = 2048
"""Of fprop's and dgrad's results. A stride that leaves this many still meets every tile of a layer 65,536 wide."""
FAINT = 2.0**-10
"""Rows whose amax is this far under the tensor's may underflow by right, so their gain is not judged."""

Scales = Mapping[str, Tensor]


class LinearCall:
    """One call, from its fprop to its last gradient."""

    def __init__(self, tap: "LinearTap", bias: Tensor | None, scales: Scales) -> None:
        self.tap, self.ledger, self.name, self.by = tap, tap.ledger, tap.name, tap.by
        self.weight, self.bias, self.scales = tap.layer.weight, bias, scales
        self.turn = tap.ledger.turn + tap.calls - 1
        self._amaxes: dict[str, float] = {}
        self._x_by_token: Operand | None = None
        self._x_extremes = torch.zeros(2)
        self._x_to_save: Tensor | None = None
        self._dy: Tensor | None = None
        self._weight_by_output: Operand | None = None
        self._owed: set[str] = set()
        self._connected: dict[str, bool] = {}
        self._differentiated_twice = False

    def fprop(self, call: ModuleCall, given: Tensor, y: Tensor, other_scales: Scales | None) -> None:
        ledger, (weight, gathered) = self.ledger, opened(self.weight)
        readings = []
        for x, scales in self._readings_of(given, y, other_scales):
            self.scales = scales
            a = self._operand("fprop", x, sample(len(x), self.turn), "input")
            b = self._operand("fprop", weight, spread(len(weight), self.turn, MOST_COLUMNS), "weight")
            bias = None if self.bias is None else self.bias.detach()[b.rows]
            readings.append((x, self.scales, a, b, self._compare("fprop", y[a.rows, b.rows], x, a, b, bias)))
            if readings[-1][-1].conforms:
                break
        x, self.scales, a, b, reading = readings[-1 if readings[-1][-1].conforms else 0]
        if not reading.conforms and all_finite(x, weight) and not (reading.in_bf16 and not call.ran_fp8):
            if why := self.tap.doubt(call, reading):
                ledger.wanted.pop(self.name, None)
                raise Unprobed(why)
            # The case is saved once its gradient is known.
            self._x_to_save = x if ledger.expectation.save and not ledger.problems["layers"] else None
            self._name_stale_weight(y, a)
        ledger.record(self.name, "fprop", reading, (a, b), self.by, wholes=(x, weight))
        self._require_finite("fprop", y, x, weight, *([] if self.bias is None else [self.bias]))
        if self.tap.calls == 1 and self.by:
            ranges = ranges_of("input", x, a) | ranges_of("weight", weight, b)
            ledger.measure(self.name, ranges)
            is_master = not gathered and f"{self.name}.weight" not in ledger.weights.copied
            if self.weight.requires_grad and is_master and b.cast:
                ledger.judge_grid(ledger.step, self.name, ranges)
        if call.recording:
            kept = self._operand("wgrad", x.T, spread(x.shape[1], ledger.turn), "input")
            cast = kept.cast and replace(kept.cast, data=kept.cast.data.clone())
            self._x_by_token, self._x_extremes = Operand(kept.rows, kept.source.clone(), cast), extremes(x)
            if "input" in self.scales:
                self._amaxes = {"input": float(amax(x)), "weight": float(amax(weight))}

    def _readings_of(self, x: Tensor, y: Tensor, other_scales: Scales | None) -> Iterator[tuple[Tensor, Scales]]:
        """The input as the quantiser may have got it, with the scales that it may have used; the likeliest first."""
        inputs = [x]
        if self.by and y.dtype != x.dtype:
            inputs = [x.to(y.dtype), x] if self.by.rounds_input else [x, x.to(y.dtype)]
        choices = [self.scales, *([other_scales] if other_scales else [])]
        return ((each, scales) for scales in choices for each in inputs)

    def _name_stale_weight(self, y: Tensor, a: Operand) -> None:
        if a.cast is None:
            return
        got = y[a.rows, FIRST_ROWS].float() - (0 if self.bias is None else self.bias[FIRST_ROWS])
        inputs = [a.cast.dequantise(), a.source.float()]

        def explains(early: Tensor) -> bool:
            return any(error_and_gain(got, each @ early.to(each).T)[0] <= BF16_ERROR for each in inputs)

        self.ledger.note("layers", self.name, "fprop", self.ledger.weights.stale(self.ledger.step, self.name, explains))

    def follow(self, call: ModuleCall, y: Tensor, source: GradientDestination | None) -> None:
        """Hook into the call's backward pass."""
        step, name, trained_bias = self.tap.step, self.name, self.bias is not None and self.bias.requires_grad
        due = {"dgrad": source is not None, "wgrad": self.weight.requires_grad, "bias": trained_bias}
        self.ledger.not_due[name] |= {gemm for gemm, is_due in due.items() if not is_due}

        def on_dy(dy: Tensor) -> None:
            step.guarded(name, self._gradient)(dy, torch.is_grad_enabled())

        if not (y.requires_grad and on_output_gradient(y, call.nodes, on_dy)):
            if any(due.values()) and y.numel() and not y.requires_grad:
                self.ledger.note("gradients", name, "output", "is cut off from autograd, so nothing before it trains")
            return
        if source:
            self._connected["dgrad"] = on_input_gradient(source, call.nodes, step.guarded(name, self._dgrad))
        if due["wgrad"]:
            self._connected["wgrad"] = step.on_parameter_gradient(name, self.weight, call.nodes, self._wgrad)
        if self.bias is not None and trained_bias:
            self._connected["bias"] = step.on_parameter_gradient(name, self.bias, call.nodes, self._bias_gradient)

    def _gradient(self, dy: Tensor, creates_graph: bool) -> None:
        self.tap.saw_backward = True
        if self._differentiated_twice:
            return  # The first backward pass's own graph now adds to this call's edges.
        self._differentiated_twice = creates_graph
        self._dy, self._owed = by_token(dy), set(self._connected)
        if len(self._dy):
            if "gradient" in self.scales and self._amaxes:
                for role, value in (self._amaxes | {"gradient": float(amax(dy))}).items():
                    self.tap.amaxes[role].append(value)
            if self._x_to_save is not None and (problems := self.ledger.problems["layers"]):
                problems[0] = replace(problems[0], replay=self._save())
            if self._connected.get("dgrad"):
                # Now, because a sharded weight may be released as soon as its own gradient is done.
                weight = opened(self.weight)[0].T
                kept = self._operand("dgrad", weight, spread(len(weight), self.turn, MOST_COLUMNS), "weight")
                self._weight_by_output = replace(kept, source=kept.source.clone())
        nothing = ParameterGradient(None, None, None)
        receivers = {
            "dgrad": functools.partial(self._dgrad, None),
            "wgrad": functools.partial(self._wgrad, nothing),
            "bias": functools.partial(self._bias_gradient, nothing),
        }
        for part in [part for part, connected in self._connected.items() if not connected]:
            receivers[part]()

    def _take_dy(self, part: str) -> Tensor | None:
        if part not in self._owed:
            return None
        self._owed.remove(part)
        dy, self._dy = self._dy, self._dy if self._owed else None
        return dy

    def _dgrad(self, dx: Tensor | None) -> None:
        dy, b, self._weight_by_output = self._take_dy("dgrad"), self._weight_by_output, None
        if dy is None or not len(dy):
            return
        if dx is None or b is None:
            self.ledger.note("gradients", self.name, "input", "gets no gradient, so nothing before this layer trains")
            return
        dx, a = by_token(dx), self._operand("dgrad", dy, sample(len(dy), self.turn), "gradient")
        reading = self._compare("dgrad", dx[a.rows, b.rows], dy, a, b, None)
        self.ledger.record(self.name, "dgrad", reading, (a, b), self.by, functools.partial(self._save, dy), (dy,))
        self._require_finite("dgrad", dx, dy, b.source)
        if f"layers/{self.name}/gradient/amax" not in self.ledger.metrics:
            self.ledger.measure(self.name, ranges_of("gradient", dy, a))

    def _wgrad(self, gradient: ParameterGradient) -> None:
        ledger, dy, b = self.ledger, self._take_dy("wgrad"), self._x_by_token
        if dy is None:
            return
        if b is None:
            ledger.judge_idle(ledger.step, self.name, gradient.returned if gradient.after is None else None)
            return
        a = self._operand("wgrad", dy.T, spread(dy.shape[1], ledger.turn), "gradient")
        if "dgrad" not in self._connected and f"layers/{self.name}/gradient/amax" not in ledger.metrics:
            ledger.measure(self.name, ranges_of("gradient", dy, a))
        sums, wholes = self.tap.step.sums, (dy, self._x_extremes)
        returned = None if gradient.returned is None else sampled(gradient.returned, ledger.turn)
        if gradient.after is not None and gradient.before is not None:
            reading = self._compare("wgrad", gradient.after, dy, a, b, gradient.before)
            added = gradient.after - gradient.before
            if not reading.conforms and (afresh := self._compare("wgrad", gradient.after, dy, a, b, None)).conforms:
                # Whether it may overwrite the buffer shows in what the optimiser is given.
                reading, added = afresh, gradient.after
            sums.replace(self.weight, returned, added)
        else:
            got = dy.new_zeros(len(a.source), len(b.source)) if returned is None else returned
            reading = self._compare("wgrad", got, dy, a, b, None)
            if gradient.returned is not None and reading.error <= COARSE_ERROR:
                self._require_finite("wgrad", gradient.returned, *wholes)
            if not reading.conforms and not reading.error <= COARSE_ERROR and all_finite(*wholes):
                # The layer may hand its wgrad over by a way of its own, or later. The optimiser's gradient will tell.
                left, right = (each.cast.dequantise() if each.cast else each.source.float() for each in (a, b))
                sums.replace(self.weight, returned, left @ right.T)
                saved = self._save(dy) if not (ledger.problems["layers"] or sums.suspects) else ""
                sums.suspect(self.weight, functools.partial(self._settle_wgrad, reading, returned is None, saved))
                return
            sums.count(self.weight, returned)
        ledger.record(self.name, "wgrad", reading, (a, b), self.by, functools.partial(self._save, dy), wholes)

    def _settle_wgrad(self, reading: Reading, missing: bool, saved: str, arrived: bool) -> None:
        if arrived:
            self.ledger.checked[self.name] |= set() if self.ledger.warming_up else {"wgrad"}
        elif missing:
            self.ledger.note("masters", self.name, "wgrad", "never reaches the weight that is trained")
        else:
            self.ledger.judge(self.ledger.step, self.name, "wgrad", replace(reading, telling=False), lambda: saved)

    def _bias_gradient(self, gradient: ParameterGradient) -> None:
        dy, ledger = self._take_dy("bias"), self.ledger
        if dy is None or self.bias is None or not (len(dy) and all_finite(dy)):
            return
        columns = spread(dy.shape[1], ledger.turn, SIDE * SIDE)
        returned = None if gradient.returned is None else sampled(gradient.returned, ledger.turn)
        got = returned if gradient.after is None or gradient.before is None else gradient.after - gradient.before
        problem = "gets no gradient" if got is None else wrong_bias_gradient(got, dy[:, columns], gradient.before)
        if problem and got is not None and self.by:
            # A layer may sum the gradient after its cast.
            cast = quantise(dy, self.by.recipe, "gradient", self.scales.get("gradient")).dequantise()
            problem = wrong_bias_gradient(got, cast[:, columns], gradient.before) and problem
        sums = self.tap.step.sums
        if problem or got is not returned:
            sums.replace(self.bias, returned, dy[:, columns].sum(0, keepdim=True, dtype=torch.float32))
        if problem and (got is None or not got.any()):
            sums.suspect(
                self.bias, lambda arrived: ledger.note("gradients", self.name, "bias", None if arrived else problem)
            )
        else:
            ledger.note("gradients", self.name, "bias", problem)
        ledger.passed["gradients"].add(self.name)

    def _operand(self, gemm: str, x: Tensor, rows: slice, role: str) -> Operand:
        recipe, scale = self.by.recipe if self.by else None, self.scales.get(role)
        if recipe is None or recipe.in_fp8(gemm):
            return operand(x, rows, recipe and recipe.cast(gemm, role), role, scale)
        return Operand(rows, operand_of(x, recipe, gemm, role, scale).data[rows], None)

    def _compare(self, gemm: str, got: Tensor, whole: Tensor, a: Operand, b: Operand, added: Tensor | None) -> Reading:
        sums = self.by.accumulations[gemm] if self.by else Accumulation()
        reading = compare(got, a, b, sums, added, rounded=False)
        if reading.telling and reading.error > COARSE_ERROR and amax(a.source) < FAINT * amax(whole):
            return replace(reading, telling=False)
        return reading

    def _require_finite(self, gemm: str, result: Tensor, *operands: Tensor) -> None:
        """Of the whole result, where the oracle sees a sample. FP16 overflows by right while a loss scale settles."""
        if result.dtype != torch.float16 and not all_finite(result) and all_finite(*operands):
            count = int((~result.isfinite()).sum())
            self.ledger.note("layers", self.name, gemm, f"{count} values are not finite, though all operands are")

    def _save(self, dy: Tensor | None = None) -> str:
        """Of a call whose fprop was right, only the sampled columns of the input are left. The others become zero."""
        dy, save, some = self._dy if dy is None else dy, self.ledger.expectation.save, self._x_by_token
        x, self._x_to_save = self._x_to_save, None
        if (
            save is None
            or dy is None
            or some is None
            or not (self.by and is_plain(self.weight) and self.weight.numel())
        ):
            return ""
        if x is None:
            x = some.source.new_zeros(len(dy), self.weight.shape[1])
            x[:, some.rows] = some.source.T
        with torch.enable_grad():
            return save(self.name, x, self.weight.detach(), dy, self.scales)


def wrong_bias_gradient(got: Tensor, dy: Tensor, added_to: Tensor | None = None) -> str | None:
    """It must be the sum of `dy[tokens, outputs]` over the tokens, but for roundings to BF16."""
    due, size = dy.sum(0, dtype=torch.float32), torch.linalg.vector_norm(dy.double(), dim=0)
    allowed = 2 * BF16_ROUNDING * (due.abs() + 2 * size + (0 if added_to is None else added_to.abs()))
    if ((got - due).abs() <= allowed).all() or (got.dtype == torch.float16 and not all_finite(got)):
        return None
    error, gain = error_and_gain(got, due)
    return f"gets a gradient that is not the sum of the output's (error {error:.2g}, gain {gain:.3g})"
