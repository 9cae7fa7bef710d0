"""One call of a Transformer Engine module: each of its GEMMs against its operands, and each cast against its source."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.recipes import ROLES_OF
from fp8gate.stages.training.probes.gemm_check import Operand, compare, error_and_gain, ranges_of, rows_of, sample
from fp8gate.stages.training.probes.taps import declared_recipe
from fp8gate.stages.training.probes.taps.cast_check import miscast
from fp8gate.stages.training.probes.taps.declared_recipe import Declared
from fp8gate.stages.training.probes.taps.tap import Step
from fp8gate.stages.training.probes.taps.te.tensors import (
    activated,
    activation_gradient,
    codes_of,
    is_quantised,
    norm_weight_gradient,
    normalised,
)
from fp8gate.stages.training.probes.taps.weight_checks import FIRST_ROWS, opened
from fp8gate.stages.training.probes.tensors import Unprobed, all_finite, spread

FUSED_GRADIENT_ERROR = 0.15
"""Relative RMS, for a bias or a fused norm's weight. Some recipes sum the gradient after its cast to E5M2."""
FUSED_GRADIENT_GAIN = 0.02


@dataclass(eq=False)
class Part:
    """One weight of a module, with the sources of the casts around it."""

    name: str
    keys: list[str]
    """The parameters whose rows make up the weight."""
    bias: str | None = None
    x: Tensor | None = None
    x_by_token: Tensor | None = None
    """Some rows of the transposed input."""
    dy: Tensor | None = None
    derived: tuple[str, ...] = ()
    """The roles whose source the probe works out again."""
    by: Declared | None = None
    expected: bool = False


@dataclass(frozen=True, kw_only=True)
class Product:
    """`result = a @ b.T + added`, with `a` and `b` as Transformer Engine holds them."""

    gemm: str
    a: Any
    b: Any
    result: Tensor
    added: Tensor | None
    fast: bool


def parts_of(name: str, module: Any, kind: str) -> list[Part]:
    if kind == "LayerNormMLP":
        return [
            Part(f"{name}.fc1", ["fc1_weight"], "fc1_bias", derived=("input", "gradient")),
            Part(f"{name}.fc2", ["fc2_weight"], "fc2_bias", derived=("input",)),
        ]
    if kind == "GroupedLinear":
        return [Part(f"{name}.{index}", [f"weight{index}"], f"bias{index}") for index in range(module.num_gemms)]
    return [Part(name, list(module.weight_names), "bias", derived=("input",) * (kind == "LayerNormLinear"))]


class Call:
    def __init__(self, step: Step, name: str, module: Any, kind: str, x: Tensor | None) -> None:
        self.step, self.ledger, self.name, self.module, self.kind, self.x = step, step.ledger, name, module, kind, x
        self.parts = parts_of(name, module, kind)
        self.due: dict[str, tuple[Tensor, float]] = {}
        """By the key of a bias or a norm's weight, the gradient that this call owes it, and the size of its terms."""
        self.written: dict[str, Tensor] = {}
        """By the key of a weight, a sample of what its wgrad GEMM added to a buffer."""
        self.dy: Tensor | None = None
        self._hidden: Tensor | None = None
        self._left = {gemm: self.parts[:: 1 if gemm == "fprop" else -1] for gemm in ROLES_OF}

    @property
    def is_done(self) -> bool:
        """Whether its backward pass has run."""
        return any(len(self._left[gemm]) < len(self.parts) for gemm in ("dgrad", "wgrad"))

    def next_part(self, gemm: str) -> Part | None:
        """The backward pass meets a module's weights in reverse."""
        return self._left[gemm].pop(0) if self._left[gemm] else None

    def check(self, part: Part, product: Product, tokens: slice = slice(None)) -> None:
        """`tokens` are an expert's rows of the module's input."""
        ledger, gemm = self.ledger, product.gemm
        fp8 = is_quantised(product.a) and is_quantised(product.b)
        if gemm == "fprop":
            self._prepare(part, product, tokens, fp8=fp8)
        elif "gradient" not in part.derived and self.dy is not None and not is_quantised(self.dy):
            part.dy = self.dy.detach().flatten(0, -2)[tokens]
        expected = part.expected and (part.by is None or part.by.recipe.in_fp8(gemm))
        if fp8 and expected and part.by:
            self._compare(part, product, part.by)
        else:
            ledger.ran_in(part.name, gemm, fp8=fp8, expected=expected, dtype=product.result.dtype)
        if gemm != "fprop":
            self._work_out_gradients(part, product)
        if self.kind == "LayerNormMLP" and fp8:
            self._pass_on(part, product)

    def judge_gradient(self, key: str, gradient: Tensor | None) -> None:
        """Of a bias, or of a fused norm's weight."""
        due, size = self.due.pop(key, (None, 0.0))
        if due is None or not all_finite(due):
            return
        got = torch.zeros_like(due) if gradient is None else gradient.float()
        error, gain = error_and_gain(got, due)
        # Where the terms cancel, the rounding of each counts for more.
        slack = max(1.0, size / float(due.norm().clamp(min=torch.finfo(torch.float32).tiny)))
        if error > FUSED_GRADIENT_ERROR * slack or abs(gain - 1) > (FUSED_GRADIENT_GAIN + error / 2) * slack:
            text = f"gets a gradient that does not follow from the output's (error {error:.2g}, gain {gain:.3g})"
            self.ledger.note("gradients", self.name, key, "gets no gradient" if gradient is None else text)
        self.ledger.passed["gradients"].add(self.name)

    def _work_out_gradients(self, part: Part, product: Product) -> None:
        """With tensor parallelism they are sums over ranks, which one rank cannot see."""
        module = self.module
        if getattr(module, "tp_size", 1) > 1:
            return
        bias, adds_bias = getattr(module, part.bias or "", None), not getattr(module, "return_bias", False)
        trained = isinstance(bias, Tensor) and bias.requires_grad and bias.numel()
        if part.bias and trained and part.dy is not None and (adds_bias or "gradient" in part.derived):
            self.due[part.bias] = part.dy.sum(0, dtype=torch.float32), float(part.dy.float().norm())
        after_norm = part is self.parts[0] and "input" in part.derived and product.gemm == "dgrad"
        if after_norm and self.x is not None and not getattr(module, "return_layernorm_output", False):
            self.due["layer_norm_weight"] = norm_weight_gradient(module, self.x.flatten(0, -2), product.result)

    def _prepare(self, part: Part, product: Product, tokens: slice, *, fp8: bool) -> None:
        ledger, module, weight = self.ledger, self.module, self._weight(part)
        part.by = (
            declared_recipe.of_transformer_engine(module.fp8_meta["recipe"], product.result.device) if fp8 else None
        )
        part.expected = ledger.expects_fp8(part.name, tuple(product.b.size()), part.by)
        if not (fp8 and part.expected):
            return
        if part is self.parts[0] or self.kind == "GroupedLinear":
            x = self.x.detach().flatten(0, -2)[tokens] if self.x is not None and not is_quantised(self.x) else None
            part.x = normalised(module, x) if x is not None and part.derived else x
        if weight is not None and len(part.keys) == 1:
            ledger.note(
                "masters", part.name, "weight", ledger.weights.misgathered(f"{self.name}.{part.keys[0]}", weight)
            )
        cast = codes_of(product.b, transposed=False)
        ledger.weights.remember(ledger.step, part.name, lambda: rows_of(cast, FIRST_ROWS).dequantise())

    def _pass_on(self, part: Part, product: Product) -> None:
        """The activation between an MLP's two GEMMs."""
        first, second = self.parts
        if part is first and product.gemm == "fprop":
            self._hidden = product.result.detach()
            second.x = activated(self.module.activation, self._hidden)
        elif part is second and product.gemm == "dgrad" and self._hidden is not None:
            first.dy, self._hidden = activation_gradient(self.module.activation, self._hidden, product.result), None

    def _weight(self, part: Part) -> Tensor | None:
        """None if the module holds it in FP8."""
        pieces = [getattr(self.module, key) for key in part.keys]
        if any(map(is_quantised, pieces)):
            return None
        return opened(pieces[0])[0] if len(pieces) == 1 else torch.cat([opened(each)[0] for each in pieces])

    def _compare(self, part: Part, product: Product, by: Declared) -> None:
        ledger, gemm, (a_role, b_role) = self.ledger, product.gemm, ROLES_OF[product.gemm]
        a = self._operand(part, gemm, a_role, product.a, transposed=gemm == "wgrad")
        b = self._operand(part, gemm, b_role, product.b, transposed=gemm != "fprop")
        added = product.added
        if added is not None and added.ndim == 1:
            added = added[b.rows]
        elif added is not None and gemm != "wgrad":
            raise Unprobed(f"its {gemm} adds to a result that is there already")
        sums = declared_recipe.accumulation(product.result.device, fast=product.fast and not by.recipe.block_k)
        reading = compare(product.result[a.rows, b.rows], a, b, sums, added, rounded=False)
        ledger.record(part.name, gemm, replace(reading, in_bf16=False), (a, b), by)
        if gemm == "fprop" and (x := part.x) is not None:
            part.x, part.x_by_token = None, x.T[spread(x.shape[1], ledger.turn)].clone()

    def _operand(self, part: Part, gemm: str, role: str, tensor: Any, *, transposed: bool) -> Operand:
        """Checks the cast against its source. Where that was not seen, the cast's own values stand in for it."""
        ledger, codes = self.ledger, codes_of(tensor, transposed=transposed)
        by_token = role != "weight" and not transposed
        rows = (sample if by_token else spread)(len(codes.data), ledger.turn)
        cast, whole = (
            rows_of(codes, rows),
            self._weight(part) if role == "weight" else {"input": part.x, "gradient": part.dy}[role],
        )
        if whole is not None and transposed:
            whole = whole.T
        source = whole[rows] if whole is not None and whole.shape == codes.data.shape else None
        if role == "input" and transposed:
            source = part.x_by_token
        if source is None or source.shape != cast.data.shape:
            ledger.left_out[f"{part.name} {role} cast"] = "its source is not in this rank's layer"
            return Operand(rows, cast.dequantise(), cast)
        some = Operand(rows, source, cast)
        if wrong := miscast(some, may_clip=bool(part.by and part.by.recipe.history), derived=role in part.derived):
            stale = self._stale(part, some) if (role, gemm) == ("weight", "fprop") else None
            ledger.note("layers", part.name, gemm, stale or f"the {role}'s cast does not match its source: {wrong}")
        if whole is not None and not transposed and f"layers/{part.name}/{role}/amax" not in ledger.metrics:
            ledger.measure(part.name, ranges := ranges_of(role, whole, some))
            if all(getattr(self.module, key).requires_grad for key in part.keys):
                ledger.judge_grid(ledger.step, part.name, ranges)
        return some

    def _stale(self, part: Part, some: Operand) -> str | None:
        assert some.cast is not None
        now = some.cast.dequantise().cpu()

        def explains(early: Tensor) -> bool:
            sampled = early[some.rows]
            return bool(len(sampled)) and torch.equal(sampled, now[: len(sampled)])

        return self.ledger.weights.stale(self.ledger.step, part.name, explains)
