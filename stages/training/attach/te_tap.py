"""Listening to the GEMMs of Transformer Engine's modules, whose operands never pass a module's boundary."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.stages.training.attach.declared_recipe import Unprobed
from fp8gate.stages.training.attach.rank_ledger import Account
from fp8gate.stages.training.attach.te_calls import Call, Part, Product

GEMMS = {"TN": "fprop", "NN": "dgrad", "NT": "wgrad"}
CALLERS = {
    "linear": "general_gemm",
    "layernorm_linear": "general_gemm",
    "layernorm_mlp": "general_gemm",
    "grouped_linear": "general_grouped_gemm",
}
"""By module under `transformer_engine.pytorch.module`, the function that is replaced there for a probed step."""


class TeTap:
    """For one step, and all of a model's Transformer Engine layers."""

    def __init__(self, account: Account, hooks: ExitStack, count: Callable[[str, int], None]) -> None:
        self.account, self.count = account, count
        self._forward: Call | None = None
        self._backward: Call | None = None
        self._recorded: dict[str, bool] = {}
        self._histories: dict[str, tuple[Any, Tensor]] = {}
        hooks.callback(self._check_histories)
        for name, function in CALLERS.items():
            if module := sys.modules.get(f"transformer_engine.pytorch.module.{name}"):
                original = getattr(module, function)
                setattr(module, function, functools.partial(self._multiply, original, inspect.signature(original)))
                hooks.callback(setattr, module, function, original)

    def before(self, name: str, module: nn.Module, kind: str, x: Tensor) -> None:
        """As at a boundary, the first call that autograd records is judged, and one before that."""
        recording = torch.is_grad_enabled()
        judged = name not in self._recorded or (recording and not self._recorded[name])
        self._recorded[name] = self._recorded.get(name, False) or recording
        with self.account.probing(name):
            self._forward = Call(self.account, name, module, kind, x if judged else None)
            state = getattr(module, "fp8_meta", {}).get("scaling_fwd")
            if judged and state and hasattr(state, "amax_history"):
                self._histories.setdefault(name, (state, state.amax_history.clone()))

    def after(self, y: object) -> None:
        call, self._forward = self._forward, None
        if call:
            call.x = None
            if isinstance(y, Tensor) and y.requires_grad:
                y.register_hook(functools.partial(self._turn_to, call))

    def _turn_to(self, call: Call, dy: Tensor) -> None:
        """Autograd runs a module's backward pass right after the hook on its output."""
        if self._backward:
            self._backward.dy = None
            for part in self._backward.parts:
                part.dy = part.x_by_token = None
        self._backward, call.dy = call, dy if call.judged else None

    def _multiply(self, original: Callable[..., Any], signature: inspect.Signature, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given, gemm = bound.arguments, GEMMS[bound.arguments["layout"]]
        call = self._forward if gemm == "fprop" else self._backward
        store = getattr(call and call.module, "wgrad_store", None)
        if call is None or (gemm == "wgrad" and store and store.delay_wgrad_compute()):
            return original(*args, **kwargs)
        grouped = isinstance(given["A"], list | tuple)
        earlier: list[Tensor | None] = []
        with self.account.probing(call.name):
            if call.judged and given["accumulate"]:
                earlier = [self._sample(each) for each in (given["out"] if grouped else [given["out"]])]
        returned = original(*args, **kwargs)
        with self.account.probing(call.name):
            if grouped:
                self._check_groups(call, gemm, given, earlier)
            elif part := call.next_part(gemm):
                added = earlier[0] if earlier else given["bias"] if gemm == "fprop" else None
                self._check(call, part, gemm, given, (given["B"], given["A"], returned[0], added))
        return returned

    def _sample(self, out: Tensor) -> Tensor | None:
        """What a fused accumulation adds its wgrad to."""
        some = out[self.account.rows(len(out)), self.account.columns(out.shape[1])]
        return some.clone() if some.any() else None

    def _check_groups(self, call: Call, gemm: str, given: dict[str, Any], earlier: list[Tensor | None]) -> None:
        ends = [0, *itertools.accumulate(given["m_splits"])]
        for index, part in enumerate(call.parts):
            tokens = slice(ends[index], ends[index + 1])
            result = given["out"][0][tokens] if given["single_output"] else given["out"][index]
            added = earlier[index] if earlier else None
            if gemm == "fprop" and given["use_bias"]:
                added = given["bias"][index]
            if tokens.start < tokens.stop:
                self._check(call, part, gemm, given, (given["B"][index], given["A"][index], result, added), tokens)
            elif gemm == "wgrad" and call.judged and added is None:
                self.account.judge_idle(self.account.step, part.name, self._sample(result))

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
        if gemm == "fprop":
            self.count(part.name, 2 * torch.Size(a.size()).numel() * b.size()[0])
        if not call.judged:
            return
        if given.get("ub") is not None:
            raise Unprobed("its GEMMs overlap with communication")
        if type(result) not in (Tensor, nn.Parameter):
            raise Unprobed("its GEMMs write their results in FP8")
        fast = not given["use_split_accumulator"]
        call.check(part, Product(gemm=gemm, a=a, b=b, result=result.flatten(0, -2), added=added, fast=fast), tokens)

    def _check_histories(self) -> None:
        for name, (state, before) in self._histories.items():
            with self.account.probing(name):
                if len(before) < 2 or self.account.warming_up:
                    continue
                if torch.equal(state.amax_history[1:], before[1:]):
                    self.account.note("scales", name, "input", "had no amax added to its history in this step")
