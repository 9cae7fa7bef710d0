"""The GEMMs that compiled code really runs, on their real operands.

Compiled code has no layers left. A GEMM is a layer's fprop or dgrad if one operand has the signs of its weight, and
its wgrad if the operands have those of that fprop's input and that dgrad's gradient.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.blocks import block_of
from fp8gate.kernels.bounds import BF16_ROUNDING, measure
from fp8gate.kernels.formats import FORMATS, format_named, format_of
from fp8gate.kernels.gemm import promotion_interval
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import ROLES_OF, Recipe
from fp8gate.stages.training.probes.gemm_check import error_and_gain, operand, rows_of, sample
from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.operators import OperatorCall
from fp8gate.stages.training.probes.taps.declared_recipe import Declared, accumulation
from fp8gate.stages.training.probes.taps.fp8_values import RUN, codes_in, run_around
from fp8gate.stages.training.probes.taps.linear_call import MOST_COLUMNS
from fp8gate.stages.training.probes.taps.weight_checks import opened
from fp8gate.stages.training.probes.tensors import Unprobed, all_finite, is_plain, sampled, spread

CHECK = "compiled"
SAME_SIGNS = 0.75
"""Share of a sample. Unrelated tensors have 0.5, and a cast changes no sign."""
SIGNS_COMPARED = 32
"""Rows, and as many columns."""
UNDERFLOW = 2.0**-16
"""Of a tensor's amax: more than either format loses at its small end under any block's scale."""
_SCALED_MM = ("self", "mat2", "scale_a", "scale_b", "bias", "scale_result", "out_dtype", "use_fast_accum")
_FP8 = {each.dtype for each in FORMATS.values()}


@dataclass(frozen=True, eq=False)
class Product:
    """`result = a @ b.T + bias`. An emulation's operands are floats."""

    a: Quantised | Tensor
    b: Quantised | Tensor
    result: Tensor
    bias: Tensor | None = None
    accumulation: Accumulation | None = None


def product_of(call: OperatorCall) -> Product | None:
    args, result = call.args, call.result
    if call.name not in ("mm", "addmm", "_scaled_mm", "block_scaled_mm") or not result.numel():
        return None
    if not all(is_plain(each) for each in args if isinstance(each, Tensor)):
        return None
    if call.name in ("mm", "addmm"):
        a, b = args[call.name == "addmm" :][:2]
        return Product(a.detach(), b.detach().T, result.detach()) if a.numel() and a.element_size() > 1 else None
    if call.name == "block_scaled_mm":
        a, b = Quantised(*args[:2]), Quantised(*args[2:4])
        return Product(a, b, result, None, Accumulation("hopper", promotion_interval(block_of(a.data, a.descale)[1])))
    given = dict(zip(_SCALED_MM, args, strict=False)) | call.kwargs
    grids = given["scale_a"], given["scale_b"]
    if {args[0].dtype, args[1].dtype} - _FP8 or result.dtype in _FP8 or any(g.dtype != torch.float32 for g in grids):
        return None
    if any(grid.numel() not in (1, rows) for grid, rows in zip(grids, result.shape, strict=True)):
        return None
    a, b = (Quantised(data, grid.reshape(-1, 1)) for data, grid in zip((args[0], args[1].T), grids, strict=True))
    return Product(a, b, result, given.get("bias"), accumulation(result.device, fast=bool(given.get("use_fast_accum"))))


@dataclass(frozen=True, eq=False)
class _Seen:
    """A sample of an operand, on the host: a CUDA graph's memory pool must hold nothing of ours."""

    values: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    finite: bool
    is_scaled: bool
    """False for bare codes, whose scales the code applies to the result."""
    is_cast: bool = True
    """False for an emulation's operand that holds other values than those of FP8."""

    @classmethod
    def of(cls, x: Quantised | Tensor, turn: int) -> "_Seen":
        data = x.data if isinstance(x, Quantised) else x
        rows, columns = (spread(side, turn) for side in data.shape)
        is_cast = True
        if isinstance(x, Quantised):
            values, is_scaled = rows_of(x, rows).dequantise()[:, columns].cpu(), bool((x.descale != 1).any())
            finite = all_finite(data.to(torch.float16), x.descale)
        else:
            values, finite = x[rows, columns].to("cpu", torch.float32, copy=True), all_finite(x)
            on_grid = any(torch.equal(values, values.to(dtype).float()) for dtype in _FP8)
            is_scaled = not (on_grid and values.abs().max() >= 16)
            is_cast = not finite or codes_in(run_around(x[turn % len(x)], 0), 4 * BF16_ROUNDING) is not None
        return cls(values, tuple(data.shape), data.dtype, finite, is_scaled, is_cast)

    def transposed(self) -> "_Seen":
        return replace(self, values=self.values.T, shape=self.shape[::-1])

    def likeness(self, other: "_Seen") -> float:
        if self.shape != other.shape:
            return 0.0
        corner = (slice(SIGNS_COMPARED),) * 2
        own, others = (each.values[corner].nan_to_num(0.0).sign() for each in (self, other))
        both = own * others
        return float((both > 0).sum() / (both != 0).sum().clamp(min=1))


class CompiledGemms:
    """For one call of compiled code, forwards and backwards."""

    def __init__(self, ledger: ModelLedger, layers: Mapping[str, tuple[Any, Declared | None]]) -> None:
        self.ledger, self._layers, self._turn = ledger, layers, ledger.turn
        self.wgrads: dict[str, Tensor] = {}
        """By layer, a sample of the sum of its wgrad GEMMs' results, where all were seen with their scales."""
        self._weights: dict[str, _Seen] = {}
        self._scales = {
            name: state.scale.clone().view(1, 1)
            for name, (layer, by) in layers.items()
            if by and (state := by.delayed_state(layer).get("weight"))
        }
        self._operands: dict[tuple[str, str], list[_Seen]] = defaultdict(list)
        self._weight_casts: dict[tuple[str, str], list[str | None]] = defaultdict(list)
        self._others: list[tuple[_Seen, _Seen, Tensor, str | None]] = []

    def see(self, product: Product, *, backward: bool) -> str | None:
        """Returns the layer, for an fprop."""
        a, b = (_Seen.of(each, self._turn) for each in (product.a, product.b))
        wrong = self._wrong_result(product) if a.finite and b.finite else None
        matches = [
            (
                b.likeness(weight if gemm == "fprop" else weight.transposed()),
                -len(self._operands[name, gemm]),
                name,
                gemm,
            )
            for name in self._layers
            if (weight := self._weight(name, b.shape))
            for gemm in (("fprop", "dgrad") if backward else ("fprop",))
        ]
        likeness, _, name, gemm = max(matches, default=(0.0, 0, "", ""))
        if likeness < SAME_SIGNS:
            if backward:
                self._others.append((a, b, sampled(product.result, self._turn).cpu(), wrong))
            else:
                self._note("a GEMM", f"to {list(product.result.shape)}", wrong)
            return None
        self._operands[name, gemm].append(a)
        self._note(name, gemm, wrong or self._wrong_format(name, gemm, a, b))
        self._weight_casts[name, gemm].append(self._wrong_weight(name, gemm, b) or self._not_cast(name, gemm, a, b))
        return name if gemm == "fprop" and not backward else None

    def finish(self) -> None:
        """After the eager run, which tells the layers that run in FP8 from other uses of their weights."""
        for (name, gemm), problems in self._weight_casts.items():
            if gemm in self.ledger.checked[name]:
                self._note(name, gemm, problems[0] if all(problems) else None)
        found: dict[str, list[Tensor | None]] = defaultdict(list)
        uncast: dict[str, list[str | None]] = defaultdict(list)
        for a, b, result, wrong in self._others:
            likeness, name, dy, x, swapped = self._find_wgrad(a, b, found)
            if likeness < SAME_SIGNS:
                self._note("a GEMM", f"to {[a.shape[0], b.shape[0]]}", wrong)
                continue
            a, b = (b, a) if swapped else (a, b)
            copies = (self._unlike(name, "gradient", a, dy), self._unlike(name, "input", b, x))
            self._note(name, "wgrad", wrong or self._wrong_format(name, "wgrad", a, b) or copies[0] or copies[1])
            if "wgrad" in self.ledger.checked[name]:
                uncast[name].append(self._not_cast(name, "wgrad", a, b))
            found[name].append((result.T if swapped else result) if a.is_scaled and b.is_scaled else None)
        for name, problems in uncast.items():
            self._note(name, "wgrad", problems[0] if all(problems) else None)
        for name, results in found.items():
            scaled = [each for each in results if each is not None]
            if len(scaled) == len(results) == len(self._operands[name, "fprop"]):
                self.wgrads[name] = torch.stack(scaled).sum(0)

    def _note(self, name: str, gemm: str, problem: str | None) -> None:
        self.ledger.note(CHECK, name, gemm, problem and f"in compiled code, {problem}")
        self.ledger.passed[CHECK].update([f"{name} {gemm}"] * (name in self._layers))

    def _weight(self, name: str, shape: tuple[int, ...]) -> _Seen | None:
        """None while it is sharded, and for one whose signs would match anything."""
        weight = self._layers[name][0].weight
        if tuple(weight.shape) not in (shape, shape[::-1]):
            return None
        if name not in self._weights:
            try:
                self._weights[name] = _Seen.of(opened(weight)[0], self._turn)
            except Unprobed:
                return None
        return self._weights[name] if 0.3 < (self._weights[name].values > 0).float().mean() < 0.7 else None

    def _wrong_result(self, product: Product) -> str | None:
        a, b, result = product.a, product.b, product.result
        if not (isinstance(a, Quantised) and isinstance(b, Quantised) and product.accumulation):
            return None
        rows, columns = sample(len(a.data), self._turn), spread(len(b.data), self._turn, MOST_COLUMNS)
        got, slack = result[rows, columns].double(), torch.zeros((), device=result.device)
        if product.bias is not None:
            bias = product.bias.reshape(-1)[columns]
            got, slack = got - bias, BF16_ROUNDING * (got.abs() + bias.abs())
        agreement = measure(got, rows_of(a, rows), rows_of(b, columns), product.accumulation, slack)
        return None if agreement.ok or result.dtype == torch.float16 else agreement.describe()

    def _cast(self, name: str, gemm: str, role: str) -> Recipe | None:
        by = self._layers[name][1]
        return by.recipe.cast(gemm, role) if by and by.recipe.in_fp8(gemm) else None

    def _wrong_format(self, name: str, gemm: str, a: _Seen, b: _Seen) -> str | None:
        for role, seen in zip(ROLES_OF[gemm], (a, b), strict=True):
            recipe = self._cast(name, gemm, role)
            if recipe and seen.dtype in _FP8 and seen.dtype != format_named(recipe.format(role)).dtype:
                return f"its {role} is in {format_of(torch.empty(0, dtype=seen.dtype)).name}, not {recipe.format(role)}"
        return None

    def _not_cast(self, name: str, gemm: str, a: _Seen, b: _Seen) -> str | None:
        for role, seen in zip(ROLES_OF[gemm], (a, b), strict=True):
            recipe = self._cast(name, gemm, role)
            if recipe and role != "weight" and not (seen.is_cast or recipe.block(role)[1] % RUN):
                return f"its {role} is not cast to FP8"
        return None

    def _wrong_weight(self, name: str, gemm: str, seen: _Seen) -> str | None:
        weight, gathered = opened(self._layers[name][0].weight)
        if not (recipe := self._cast(name, gemm, "weight")) or gathered or not all_finite(weight):
            return None
        weight = weight if gemm == "fprop" else weight.T
        rows, columns = (spread(side, self._turn) for side in weight.shape)
        cast = operand(weight, rows, recipe, "weight", self._scales.get(name)).cast
        assert cast
        source, due, got = weight[rows, columns].float().cpu(), cast.dequantise()[:, columns].cpu(), seen.values
        if not seen.is_scaled:
            if block_of(cast.data, cast.descale)[1]:
                return None
            got = got * cast.descale.cpu()
        if error_and_gain(got, source)[0] <= BF16_ROUNDING < error_and_gain(due, source)[0] / 2:
            return "its weight is not cast to FP8"
        wrong = int((~((got - source).abs() <= (due - source).abs() + 4 * BF16_ROUNDING * source.abs())).sum())
        return f"{wrong} of {got.numel()} sampled values of its weight are not the nearest in FP8" if wrong else None

    def _find_wgrad(
        self, a: _Seen, b: _Seen, found: Mapping[str, list[Any]]
    ) -> tuple[float, str, _Seen | None, _Seen | None, bool]:
        best: tuple[float, str, _Seen | None, _Seen | None, bool] = (0.0, "", None, None, False)
        for name, (layer, _) in self._layers.items():
            for swapped, (dy, x) in enumerate(((a.transposed(), b.transposed()), (b.transposed(), a.transposed()))):
                inputs = self._operands[name, "fprop"]
                if (dy.shape[1], x.shape[1]) != tuple(layer.weight.shape) or len(found.get(name, ())) >= len(inputs):
                    continue
                own_x, own_dy = (
                    max(inputs, key=x.likeness),
                    max(self._operands[name, "dgrad"], key=dy.likeness, default=None),
                )
                # Without a dgrad, layers that share an input cannot be told apart.
                likeness = min(x.likeness(own_x), dy.likeness(own_dy) if own_dy else self._alone(name, own_x))
                if likeness > best[0]:
                    best = likeness, name, own_dy, own_x, bool(swapped)
        return best

    def _alone(self, name: str, x: _Seen) -> float:
        shape = self._layers[name][0].weight.shape
        rivals = (other for other, (layer, _) in self._layers.items() if other != name and layer.weight.shape == shape)
        shared = any(x.likeness(seen) >= SAME_SIGNS for other in rivals for seen in self._operands[other, "fprop"])
        return 0.0 if shared else SAME_SIGNS

    def _unlike(self, name: str, role: str, turned: _Seen, straight: _Seen | None) -> str | None:
        """wgrad's operands are transposed copies of those of fprop and dgrad, each rounded by itself."""
        by, other = self._layers[name][1], "fprop" if role == "input" else "dgrad"
        if straight is None or not straight.finite:
            return None
        if not turned.finite:
            return f"the transposed copy of its {role} holds values that are not finite, though {other}'s copy does not"
        if not (by and turned.is_scaled and straight.is_scaled) or by.recipe.history:
            return None
        casts = [self._cast(name, gemm, role) or by.recipe for gemm in ("wgrad", other)]
        step = 2.0 ** -min(format_named(cast.format(role)).mantissa_bits for cast in casts)
        own, others = turned.values.T, straight.values
        # The compiler may work an activation out again, in another precision.
        floor = (UNDERFLOW + 4 * BF16_ROUNDING * (role == "input")) * others.abs().max()
        wrong = int(((own - others).abs() > 2 * step * torch.maximum(own.abs(), others.abs()) + floor * 4).sum())
        return (
            f"{wrong} of {own.numel()} sampled values of its transposed {role} differ from {other}'s" if wrong else None
        )
