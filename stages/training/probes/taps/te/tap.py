"""Listening to Transformer Engine's GEMMs, whose operands never pass a module's boundary and are no FP8 to torch."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.stages.training.probes.autograd_graph import (
    GradientDestination,
    ModuleCall,
    on_input_gradient,
    on_output_gradient,
)
from fp8gate.stages.training.probes.ranks.te_sums import TeSums
from fp8gate.stages.training.probes.taps.tap import Step, Tap
from fp8gate.stages.training.probes.taps.te.calls import Call, Part, Product, parts_of
from fp8gate.stages.training.probes.taps.te.tensors import is_quantised
from fp8gate.stages.training.probes.tensors import Unprobed, local_values, sampled

GEMMS = {"TN": "fprop", "NN": "dgrad", "NT": "wgrad"}
FUNCTIONS = ("general_gemm", "general_grouped_gemm", "general_grouped_gemm_for_grouped_tensor")
"""They are replaced for a probed step, wherever they have been imported."""
CALLERS = ("transformer_engine.", "megatron.")
DEFINED_IN = "transformer_engine.pytorch.cpp_extensions.gemm"


class TeGemms:
    """For one step. It passes each GEMM to the call that is under way, and reports those that belong to none."""

    def __init__(self, step: Step, hooks: ExitStack, report: Callable[[bool, int], Tap | None]) -> None:
        """`report` is told whether a GEMM is in FP8, and its FLOPs. It returns the tap of the module that runs."""
        self.step, self._report = step, report
        for name, module in list(sys.modules.items()) if DEFINED_IN in sys.modules else ():
            for function in FUNCTIONS if name.startswith(CALLERS) and name != DEFINED_IN else ():
                if callable(original := getattr(module, "__dict__", {}).get(function)):
                    setattr(module, function, self._wrapped(function, original))
                    hooks.callback(setattr, module, function, original)

    def _wrapped(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        signature, ledger = _signature(original), self.step.ledger

        @functools.wraps(original)
        def multiply(*args: Any, **kwargs: Any) -> Any:
            if not self.step.open or self.step.paused:
                return original(*args, **kwargs)
            check = None
            with ledger.probing("Transformer Engine"):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                given = bound.arguments
                flops = _flops(given["A"], given["B"]) if given["layout"] == "TN" else 0
                tap = self._report(any(map(_holds_fp8, (given["A"], given["B"]))), flops)
                if isinstance(tap, TeTap):
                    with ledger.probing(tap.name):
                        check = tap.before_gemm(name, given, flops)
            returned = original(*args, **kwargs)
            if check:
                check(returned)
            return returned

        return multiply


_signature = functools.cache(inspect.signature)


def _holds_fp8(operand: Any) -> bool:
    if isinstance(operand, list | tuple):
        return any(map(_holds_fp8, operand))
    return is_quantised(operand) or getattr(operand, "quantizer", None) is not None


def _flops(weights: Any, inputs: Any) -> int:
    if isinstance(weights, list | tuple) and isinstance(inputs, list | tuple):
        return sum(map(_flops, weights, inputs))
    outputs = _shape(weights[0])[0] if isinstance(weights, list | tuple) else _shape(weights)[0]
    return int(2 * _shape(inputs).numel() * outputs // getattr(weights, "num_tensors", 1))


def _shape(operand: Any) -> torch.Size:
    return torch.Size(operand.logical_shape if hasattr(operand, "logical_shape") else operand.size())


class TeTap(Tap):
    counts_flops = True

    def __init__(self, step: Step, name: str, module: nn.Module, kind: str) -> None:
        super().__init__(step, name)
        self.module: Any = module
        self.kind, self.refused = kind, False
        self._forward: Call | None = None
        self._backward: Call | None = None
        self._history: tuple[Any, Tensor] | None = None
        self._seen: set[bool] = set()
        self._sums = TeSums(step, name, module, kind)

    def enter(self, call: ModuleCall) -> None:
        x = next((each for each in (*call.args, *call.kwargs.values()) if isinstance(each, Tensor)), None)
        self._forward = Call(self.step, self.name, self.module, self.kind, x)
        state = getattr(self.module, "fp8_meta", {}).get("scaling_fwd")
        if self._history is None and state and hasattr(state, "amax_history"):
            self._history = state, state.amax_history.clone()
        for part in self._forward.parts:
            frozen = not any(getattr(getattr(self.module, key, None), "requires_grad", True) for key in part.keys)
            self.ledger.not_due[part.name].update(["wgrad"] * frozen)

    def leave(self, call: ModuleCall) -> None:
        own, self._forward, step = self._forward, None, self.step
        self._sums.leave(call)
        y = call.output[0] if isinstance(call.output, tuple) else call.output
        if own is None or not (isinstance(y, Tensor) and y.requires_grad):
            return
        if "input" not in own.parts[0].derived:
            own.x = None
        on_output_gradient(y, call.nodes, step.guarded(self.name, functools.partial(self._turn_to, own)))
        for key, parameter in self.module.named_parameters(recurse=False):
            if parameter.requires_grad:
                receive = step.guarded(self.name, functools.partial(self._gradient, own, key, parameter))
                on_input_gradient(GradientDestination.of(parameter), call.nodes, receive)
        for node in call.nodes:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_hook(step.guarded(self.name, functools.partial(self._release, own)))

    def _turn_to(self, call: Call, dy: Tensor) -> None:
        self._backward, call.dy = call, dy

    def _release(self, call: Call, *_: object) -> None:
        if any(part.dy is not None for part in call.parts) or call.is_done:
            call.x = call.dy = None
            for part in call.parts:
                part.dy = part.x_by_token = None

    def _gradient(self, call: Call, key: str, parameter: Tensor, gradient: Tensor | None) -> None:
        own = local_values(gradient)
        if key in call.written:
            dummy = None if own is None else sampled(own, self.ledger.turn)
            self.step.sums.replace(parameter, dummy, call.written.pop(key))
        else:
            call.judge_gradient(key, own)

    def close(self) -> None:
        ledger = self.ledger
        if self._history and len(self._history[1]) > 1 and not ledger.warming_up and self._seen:
            state, before = self._history
            frozen = torch.equal(state.amax_history[1:], before[1:])
            ledger.note(
                "scales", self.name, "input", "had no amax added to its history in this step" if frozen else None
            )
        for part in parts_of(self.name, self.module, self.kind) if not (self.refused or ledger.warming_up) else ():
            ledger.wanted.setdefault(part.name, ledger.is_wanted(part.name))
        self._forward = self._backward = None

    def judged(self, *, backward: bool) -> bool:
        return backward in self._seen and not self.refused

    def before_gemm(self, function: str, given: dict[str, Any], flops: int) -> Callable[[Any], None] | None:
        """Returns what is to be called with the GEMM's results."""
        gemm = GEMMS[given["layout"]]
        call = self._forward if gemm == "fprop" else self._backward
        counted = gemm == "fprop" and not self.step.in_backward()
        was_refused, self.refused = self.refused, True
        self.ledger.flops[self.name] += flops * counted
        if call is None or function.endswith("grouped_tensor"):
            raise Unprobed("its GEMMs take grouped tensors" if call else "its GEMMs run outside its passes")
        if given.get("ub") is not None:
            raise Unprobed("its GEMMs overlap with communication")
        self.refused, grouped = was_refused, isinstance(given["A"], list | tuple)
        outs = given["out"] if grouped else [given["out"]]
        earlier = [sampled(out, self.ledger.turn) for out in outs] if given["accumulate"] else []

        def check(returned: Any) -> None:
            was_refused, self.refused = self.refused, True
            if grouped:
                self._check_groups(call, gemm, given, earlier)
            elif part := call.next_part(gemm):
                added = earlier[0] if earlier else given["bias"] if gemm == "fprop" else None
                self._check(call, part, gemm, given, (given["B"], given["A"], returned[0], added))
            self.refused = was_refused
            self._seen.add(gemm != "fprop")

        return self.step.guarded(self.name, check)

    def _check_groups(self, call: Call, gemm: str, given: dict[str, Any], earlier: list[Tensor]) -> None:
        ends = [0, *itertools.accumulate(given["m_splits"])]
        for index, part in enumerate(call.parts):
            tokens = slice(ends[index], ends[index + 1])
            result = given["out"][0][tokens] if given["single_output"] else given["out"][index]
            added = earlier[index] if earlier else None
            if gemm == "fprop" and given["use_bias"]:
                added = given["bias"][index]
            if tokens.start < tokens.stop:
                self._check(call, part, gemm, given, (given["B"][index], given["A"][index], result, added), tokens)
            elif gemm == "wgrad":
                now = sampled(result, self.ledger.turn)
                self.ledger.judge_idle(self.ledger.step, part.name, now if added is None else now - added)
                self._note_written(call, part, result, added)

    def _check(
        self,
        call: Call,
        part: Part,
        gemm: str,
        given: dict[str, Any],
        tensors: tuple[Any, ...],
        tokens: slice = slice(None),
    ) -> None:
        a, b, result, added = tensors
        if type(result) not in (Tensor, nn.Parameter):
            raise Unprobed("its GEMMs write their results in FP8")
        self._sums.see(gemm, result)
        if gemm == "wgrad":
            self._note_written(call, part, result, added)
        fast = not given["use_split_accumulator"]
        call.check(part, Product(gemm=gemm, a=a, b=b, result=result.flatten(0, -2), added=added, fast=fast), tokens)
        if gemm == "fprop" and part.name != self.name and not self.step.in_backward():
            self.ledger.flops.update({part.name: _flops(b, a), self.name: -_flops(b, a)})

    def _note_written(self, call: Call, part: Part, result: Tensor, earlier: Tensor | None) -> None:
        """Whether it was right to overwrite the buffer shows in what the optimiser is given."""
        if getattr(self.module, "fuse_wgrad_accumulation", False) and len(part.keys) == 1:
            now = sampled(result, self.ledger.turn)
            call.written[part.keys[0]] = now if earlier is None else now - earlier
