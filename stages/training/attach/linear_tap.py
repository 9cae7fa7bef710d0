"""Checking a layer from its boundary: torchao's, fp8gate's own, and any `nn.Linear`.

Each GEMM is checked as soon as its result exists, so only a sample of the input waits for the backward pass.
"""

import functools
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.formats import format_named
from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.training.attach import declared_recipe
from fp8gate.stages.training.attach.declared_recipe import Declared, Unprobed
from fp8gate.stages.training.attach.rank_ledger import Account
from fp8gate.stages.training.attach.weight_checks import FIRST_ROWS, is_sharded, opened
from fp8gate.stages.training.probes.gemm_check import BF16_ERROR, Operand, compare, error_and_gain, operand, ranges_of


class BoundaryTap:
    """For one step. It judges the layer's first call that autograd records, and the fprop of one before that."""

    def __init__(self, account: Account, name: str, layer: nn.Module, hooks: ExitStack, *, shared: bool) -> None:
        """A `shared` weight also gets gradients from other modules, so its wgrad cannot be seen alone."""
        self.account, self.name, self.layer, self.hooks, self.alone = account, name, layer, hooks, not shared
        self.synthetic = False
        """Whether the gradient is made up, so that its range says nothing."""
        self._by: Declared | None = None
        self._scales: dict[str, Tensor] = {}
        self._calls = 0
        self._recorded = False
        self._x: Tensor | None = None
        self._x_by_token: Operand | None = None
        self._dy: Operand | None = None
        self._dy_by_token: Operand | None = None

    def before(self, x: Tensor) -> Tensor:
        """Returns what the layer is to be called with."""
        self._x, recording = None, torch.is_grad_enabled()
        if self._recorded or (self._calls and not recording):
            return x
        self._calls += 1
        with self.account.probing(self.name):
            if is_sharded(x) or type(x) not in (Tensor, nn.Parameter):
                raise Unprobed(f"its input is a {type(x).__name__}")
            self._prepare(x)
            self._x, self._recorded = _rows(x), recording
        if self._x is None or not recording:
            return x
        if (weight := self._weight).requires_grad:
            self.hooks.enter_context(weight.register_hook(self._wgrad))
        if x.requires_grad and x.numel():
            # The gradient of a view is this layer's alone, even if other layers read the same input.
            x = x.view_as(x)
            x.register_hook(self._dgrad)
        return x

    def after(self, y: Tensor) -> None:
        x, self._x = self._x, None
        if x is not None and x.numel():
            with self.account.probing(self.name):
                self._fprop(x, _rows(y))
        if y.requires_grad and y.numel():
            y.register_hook(functools.partial(self._gradient, judged=x is not None))

    def rehearse(self, x: Tensor) -> None:
        """Run the layer once more on this input, and backwards from a made-up gradient."""
        if self._calls or not (x.numel() and isinstance(x, Tensor)):
            return
        self.synthetic = True
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            self.after(y := self.layer.forward(self.before(x)))
        dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(self.account.step)).to(y)
        if self._by and "gradient" in self._scales:
            largest = format_named(self._by.recipe.format("gradient")).largest
            dy *= (largest / 2 / self._scales["gradient"].squeeze() / dy.abs().max()).to(dy.dtype)
        with torch.autocast(y.device.type, enabled=False):
            torch.autograd.grad(y, [each for each in (x, self._weight) if each.requires_grad], dy, allow_unused=True)

    @property
    def outputs(self) -> int:
        return int(self._weight.shape[0])

    @property
    def _weight(self) -> Any:
        return self.layer.weight

    @property
    def _recipe(self) -> Recipe | None:
        return self._by.recipe if self._by else None

    def _prepare(self, x: Tensor) -> None:
        account, (values, cast) = self.account, opened(self._weight)
        own = declared_recipe.of_layer(self.layer, x.device)
        if account.expects_fp8(self.name, values.shape, own) and account.recipe:
            if own is None and account.recipe.history and type(self.layer).forward is not nn.Linear.forward:
                raise Unprobed(f"a {type(self.layer).__name__}, whose delayed scales cannot be read")
            self._by = own or declared_recipe.assumed(account.recipe, x.device)
        self._scales = declared_recipe.delayed_scales(self.layer) | (
            {"weight": self._weight._scale.view(1, 1)} if cast else {}
        )
        if account.recipe is None or not account.is_selected(self.name):
            return
        recipe = self._recipe or replace(account.recipe, history=0, margin=0)

        def first_rows() -> Tensor:
            some = operand(values, FIRST_ROWS, recipe, "weight", self._scales.get("weight"))
            return some.cast.dequantise() if some.cast else some.source

        account.weights.remember(account.step, self.name, first_rows)
        account.note("masters", self.name, "weight", account.weights.misgathered(self.layer, "weight", values, cast))
        account.note("masters", self.name, "weight", account.weights.unmoved(account.step, self.name, values))

    def _operand(self, x: Tensor, rows: slice, role: str) -> Operand:
        some = operand(x, rows, self._recipe, role, self._scales.get(role))
        return replace(
            some, source=some.source.clone(), cast=some.cast and replace(some.cast, data=some.cast.data.clone())
        )

    def _judge(self, gemm: str, result: Tensor, a: Operand, b: Operand, bias: Tensor | None = None) -> None:
        sums = self._by.accumulations[gemm] if self._by else Accumulation()
        reading = compare(result[a.rows, b.rows], a, b, sums, None if bias is None else bias[b.rows], rounded=False)
        if gemm == "fprop" and a.cast and not reading.conforms and not reading.in_bf16:
            got = result[a.rows, FIRST_ROWS].float() - (0 if bias is None else bias[FIRST_ROWS])
            inputs = [a.cast.dequantise(), a.source.float()]

            def explains(early: Tensor) -> bool:
                return any(error_and_gain(got, each @ early.to(each).T)[0] <= BF16_ERROR for each in inputs)

            self.account.note(
                "layers", self.name, gemm, self.account.weights.stale(self.account.step, self.name, explains)
            )
        self.account.record(self.name, gemm, reading, (a, b), self._by)

    def _fprop(self, x: Tensor, y: Tensor) -> None:
        account, (weight, gathered) = self.account, opened(self._weight)
        if self._by and self._by.rounds_input and y.dtype != x.dtype:
            x = x.to(y.dtype)
        a, b = (
            self._operand(x, account.rows(len(x)), "input"),
            self._operand(weight, account.columns(len(weight)), "weight"),
        )
        bias = self.layer.bias
        self._judge("fprop", y, a, b, bias.detach() if isinstance(bias, Tensor) else None)
        ranges = ranges_of("input", x, a) | ranges_of("weight", weight, b)
        account.measure(self.name, ranges)
        if self._weight.requires_grad and not gathered:
            account.judge_grid(account.step, self.name, ranges)
        self._x_by_token = self._operand(x.T, account.columns(x.shape[1]), "input")

    def _gradient(self, dy: Tensor, *, judged: bool) -> None:
        if not judged:
            self.alone = False
            return
        with self.account.probing(self.name):
            dy = _rows(dy)
            self._dy = self._operand(dy, self.account.rows(len(dy)), "gradient")
            self._dy_by_token = self._operand(dy.T, self.account.rows(dy.shape[1]), "gradient")
            if not self.synthetic:
                self.account.measure(self.name, ranges_of("gradient", dy, self._dy))

    def _dgrad(self, dx: Tensor) -> None:
        dy, self._dy = self._dy, None
        if dy:
            with self.account.probing(self.name):
                weight = opened(self._weight)[0].T
                self._judge("dgrad", _rows(dx), dy, self._operand(weight, self.account.columns(len(weight)), "weight"))

    def _wgrad(self, dweight: Tensor) -> None:
        dy, x, alone = self._dy_by_token, self._x_by_token, self.alone
        self._dy_by_token, self._x_by_token, self.alone = None, None, False
        with self.account.probing(self.name):
            if not self.synthetic:
                self.account.got_gradient(self.name, dweight)
            if alone and dy and x:
                self._judge("wgrad", dweight, dy, x)
            elif alone and not x:
                self.account.judge_idle(self.account.step, self.name, dweight)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])
