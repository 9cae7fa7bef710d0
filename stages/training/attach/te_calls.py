"""One call of a Transformer Engine module: each of its GEMMs against its operands, and each cast against its source."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8gate.stages.training.attach import declared_recipe
from fp8gate.stages.training.attach.cast_check import miscast
from fp8gate.stages.training.attach.declared_recipe import Declared
from fp8gate.stages.training.attach.rank_ledger import Account
from fp8gate.stages.training.attach.te_tensors import activated, activation_gradient, codes_of, is_quantised, normalised
from fp8gate.stages.training.attach.weight_checks import FIRST_ROWS, opened
from fp8gate.stages.training.probes.gemm_check import Operand, compare, ranges_of, rows_of

ROLES = {"fprop": ("input", "weight"), "dgrad": ("gradient", "weight"), "wgrad": ("gradient", "input")}


@dataclass(eq=False)
class Part:
    """One weight of a module, with the sources of the casts around it."""

    name: str
    keys: list[str]
    """The parameters whose rows make up the weight."""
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
            Part(f"{name}.fc1", ["fc1_weight"], derived=("input", "gradient")),
            Part(f"{name}.fc2", ["fc2_weight"], derived=("input",)),
        ]
    if kind == "GroupedLinear":
        return [Part(f"{name}.{index}", [f"weight{index}"]) for index in range(module.num_gemms)]
    return [Part(name, list(module.weight_names), derived=("input",) * (kind == "LayerNormLinear"))]


class Call:
    def __init__(self, account: Account, name: str, module: Any, kind: str, x: Tensor | None) -> None:
        """Without `x`, the call is only counted."""
        self.account, self.name, self.module, self.kind, self.x = account, name, module, kind, x
        self.judged, self.parts = x is not None, parts_of(name, module, kind)
        self.dy: Tensor | None = None
        self._hidden: Tensor | None = None
        self._left = {gemm: self.parts[:: 1 if gemm == "fprop" else -1] for gemm in ROLES}

    def next_part(self, gemm: str) -> Part | None:
        """The backward pass meets a module's weights in reverse."""
        return self._left[gemm].pop(0) if self._left[gemm] else None

    def check(self, part: Part, product: Product, tokens: slice = slice(None)) -> None:
        """`tokens` are an expert's rows of the module's input."""
        account, gemm = self.account, product.gemm
        fp8 = is_quantised(product.a) and is_quantised(product.b)
        if gemm == "fprop":
            self._prepare(part, product, tokens, fp8=fp8)
        elif "gradient" not in part.derived and self.dy is not None and not is_quantised(self.dy):
            part.dy = self.dy.detach().flatten(0, -2)[tokens]
        if fp8 and part.expected and part.by:
            self._compare(part, product, part.by)
        else:
            account.ran_in(part.name, gemm, fp8=fp8, expected=part.expected)
        if gemm == "wgrad":
            account.got_gradient(part.name, product.result)
        if self.kind == "LayerNormMLP" and fp8:
            self._pass_on(part, product)

    def _prepare(self, part: Part, product: Product, tokens: slice, *, fp8: bool) -> None:
        account, module, weight = self.account, self.module, self._weight(part)
        part.by = (
            declared_recipe.of_transformer_engine(module.fp8_meta["recipe"], product.result.device) if fp8 else None
        )
        part.expected = account.expects_fp8(part.name, tuple(product.b.size()), part.by)
        if not (fp8 and part.expected):
            return
        if part is self.parts[0] or self.kind == "GroupedLinear":
            x = self.x.detach().flatten(0, -2)[tokens] if self.x is not None and not is_quantised(self.x) else None
            part.x = normalised(module, x) if x is not None and part.derived else x
        if weight is not None and len(part.keys) == 1:
            account.note("masters", part.name, "weight", account.weights.misgathered(module, part.keys[0], weight))
        cast = codes_of(product.b, transposed=False)
        values = cast.dequantise() if weight is None else weight
        account.note("masters", part.name, "weight", account.weights.unmoved(account.step, part.name, values))
        account.weights.remember(account.step, part.name, lambda: rows_of(cast, FIRST_ROWS).dequantise())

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
        account, gemm, (a_role, b_role) = self.account, product.gemm, ROLES[product.gemm]
        a = self._operand(part, gemm, a_role, product.a, account.rows, transposed=gemm == "wgrad")
        b = self._operand(part, gemm, b_role, product.b, account.columns, transposed=gemm != "fprop")
        added = product.added
        if added is not None and added.ndim == 1:
            added = added[b.rows]
        sums = declared_recipe.accumulation(product.result.device, fast=product.fast and not by.recipe.block_k)
        reading = compare(product.result[a.rows, b.rows], a, b, sums, added, rounded=False)
        account.record(part.name, gemm, replace(reading, in_bf16=False), (a, b), by)
        if gemm == "fprop" and (x := part.x) is not None:
            part.x, part.x_by_token = None, x.T[account.columns(x.shape[1])].clone()

    def _operand(
        self, part: Part, gemm: str, role: str, tensor: Any, choose: Callable[[int], slice], *, transposed: bool
    ) -> Operand:
        """Checks the cast against its source. Where that was not seen, the cast's own values stand in for it."""
        account, codes = self.account, codes_of(tensor, transposed=transposed)
        rows = choose(len(codes.data))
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
            account.left_out[f"{part.name} {role} cast"] = "its source is not in this rank's layer"
            return Operand(rows, cast.dequantise(), cast)
        some = Operand(rows, source, cast)
        if wrong := miscast(some, may_clip=bool(part.by and part.by.recipe.history), derived=role in part.derived):
            stale = self._stale(part, some) if (role, gemm) == ("weight", "fprop") else None
            account.note("layers", part.name, gemm, stale or f"the {role}'s cast does not match its source: {wrong}")
        if whole is not None and not transposed:
            account.measure(part.name, ranges := ranges_of(role, whole, some))
            account.judge_grid(account.step, part.name, ranges)
        return some

    def _stale(self, part: Part, some: Operand) -> str | None:
        assert some.cast is not None
        now = some.cast.dequantise().cpu()

        def explains(early: Tensor) -> bool:
            sampled = early[some.rows]
            return bool(len(sampled)) and torch.equal(sampled, now[: len(sampled)])

        return self.account.weights.stale(self.account.step, part.name, explains)
