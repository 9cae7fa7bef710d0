"""One probed step: hooks on every layer from the model's first call until the optimiser steps."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.stages.training.attach import eager_replay
from fp8gate.stages.training.attach.declared_recipe import ATTENTION, is_plain_layer, te_kind
from fp8gate.stages.training.attach.flop_counter import OtherFlops, attention_flops
from fp8gate.stages.training.attach.linear_tap import BoundaryTap
from fp8gate.stages.training.attach.model_calls import Arguments, Entry
from fp8gate.stages.training.attach.rank_ledger import Account
from fp8gate.stages.training.attach.te_calls import parts_of
from fp8gate.stages.training.attach.te_tap import TeTap

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|module)(\.|$)")
_MAY_BE_FP8 = re.compile(r"(?i:float8|fp8|linear)|^MX")


def named_modules(models: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Under the names that they would have without wrappers."""
    for prefix, model in models.items():
        for name, module in model.named_modules(prefix=prefix):
            yield _WRAPPERS.sub("", name).removesuffix(".") or "model", module


class Watch:
    def __init__(self, account: Account, models: Mapping[str, nn.Module], *, compiled: bool) -> None:
        self.account, self.models, self.compiled = account, models, compiled
        self.paused = False
        """During an evaluation."""
        self._hooks, self._counting = ExitStack(), ExitStack()
        self._others: OtherFlops | None = None
        self._counted: set[nn.Module] = set(models.values()) if account.flops or account.warming_up else set()
        self._rehearsed: set[nn.Module] = set()
        self._eager_output: Tensor | None = None
        self._layers = dict(self._survey())
        self._te = {name: module for name, module in self._layers.items() if te_kind(module)}
        self._te_tap = TeTap(account, self._hooks, self._count) if self._te else None
        self._install(self._te if compiled else self._layers, self._hooks, rehearsing=False)

    def before(self, entry: Entry, arguments: Arguments) -> None:
        """At each call of the whole model in training."""
        if not self.compiled:
            self._start_counting(entry.model)
        elif entry.model not in self._rehearsed:
            self._rehearsed.add(entry.model)
            self._rehearse(entry, arguments)

    def after(self, output: object) -> None:
        self._stop_counting()
        eager, self._eager_output = self._eager_output, None
        if eager is not None:
            with self.account.probing("model"):
                self.account.note("layers", "the compiled model", "output", eager_replay.disagreement(output, eager))

    def close(self) -> None:
        self._hooks.close()
        account = self.account
        for name, module in self._te.items():
            recipe = getattr(module, "fp8_meta", {}).get("recipe")
            if getattr(recipe, "fp8_dpa", False) or getattr(recipe, "fp8_mha", False):
                account.left_out |= {name: "FP8 attention"} if te_kind(module) == ATTENTION else {}
        if not account.warming_up:
            account.steps.append(account.step)
            self._list_unseen()

    def _list_unseen(self) -> None:
        """A layer that was never seen to run must not drop out of the count."""
        account = self.account
        for name, module in self._layers.items():
            kind = te_kind(module)
            names = (
                [] if kind == ATTENTION else [part.name for part in parts_of(name, module, kind)] if kind else [name]
            )
            for each in names:
                if each not in account.wanted and name not in account.left_out:
                    account.wanted[each] = account.order.recipe is not None and account.is_selected(each)

    def _survey(self) -> Iterator[tuple[str, nn.Module]]:
        for name, module in named_modules(self.models):
            if te_kind(module) or is_plain_layer(module):
                yield name, module
                continue
            has_matrix = any(each.ndim > 1 for each in module.parameters(recurse=False))
            if has_matrix and _MAY_BE_FP8.search(type(module).__name__) and self.account.is_selected(name):
                self.account.left_out[name] = f"a {type(module).__name__}, which is not a known kind of layer"

    def _install(self, layers: Mapping[str, nn.Module], hooks: ExitStack, *, rehearsing: bool) -> None:
        uses = Counter(
            id(each) for model in self.models.values() for _, each in model.named_parameters(remove_duplicate=False)
        )
        for name, layer in layers.items():
            tap = None
            if not te_kind(layer):
                tap = BoundaryTap(
                    self.account, name, layer, hooks, shared=uses[id(layer.weight)] > 1 and not rehearsing
                )
            before = functools.partial(self._before_layer, name, tap, rehearsing)
            after = functools.partial(self._after_layer, tap, rehearsing)
            if self.compiled and not rehearsing:
                # Transformer Engine's modules break the graph anyway.
                before, after = torch.compiler.disable(before), torch.compiler.disable(after)
            hooks.enter_context(layer.register_forward_pre_hook(before))
            hooks.enter_context(layer.register_forward_hook(after, prepend=True, always_call=True))

    def _before_layer(
        self, name: str, tap: BoundaryTap | None, rehearsing: bool, layer: nn.Module, args: tuple[Any, ...]
    ) -> tuple[Any, ...] | None:
        if self._others:
            self._others.paused += 1
        if self.paused or not (args and isinstance(args[0], Tensor)):
            return None
        if tap:
            self._count(name, 2 * args[0].numel() * tap.outputs)
            if not rehearsing:
                return (tap.before(args[0]), *args[1:])
            tap.rehearse(args[0])
        elif (kind := te_kind(layer)) == ATTENTION:
            self._count("", attention_flops(layer, args))
        elif self._te_tap and kind:
            self._te_tap.before(name, layer, kind, args[0])
        return None

    def _after_layer(self, tap: BoundaryTap | None, rehearsing: bool, layer: nn.Module, _: object, y: object) -> None:
        y = y[0] if isinstance(y, tuple) else y
        if tap and isinstance(y, Tensor) and not (rehearsing or self.paused):
            tap.after(y)
        elif self._te_tap and not tap:
            self._te_tap.after(y)
        if self._others:
            self._others.paused -= 1

    def _rehearse(self, entry: Entry, arguments: Arguments) -> None:
        account = self.account
        if self._te:
            # Another forward pass would reach Transformer Engine's amaxes. Parameters stand in for FLOPs.
            account.left_out["layers other than Transformer Engine's"] = "compiled"
            account.flops.clear()
            account.flops.update(eager_replay.parameter_counts(self.models, self._te))
        elif not entry.outermost:
            account.left_out["the compiled model"] = "call attach after fully_shard and any other hooks"
        else:
            how = "compiled; its layers were checked in an eager run of the same step, from a made-up gradient"
            account.left_out["the compiled model's own kernels"] = how
            with ExitStack() as hooks:
                self._install(self._layers, hooks, rehearsing=True)
                self._start_counting(entry.model)
                hooks.callback(self._stop_counting)
                self._eager_output = eager_replay.run_eagerly(account, entry.model, arguments)

    def _count(self, name: str, flops: int) -> None:
        if self._others:
            self.account.flops[name] += flops

    def _start_counting(self, model: nn.Module) -> None:
        if model not in self._counted:
            self._counted.add(model)
            self._others = self._counting.enter_context(OtherFlops())

    def _stop_counting(self) -> None:
        if others := self._others:
            self._others = None
            self._counting.close()
            self.account.flops[""] += others.total
            if others.in_fp8:
                self.account.left_out["FP8 GEMMs outside any known layer"] = "called directly"
