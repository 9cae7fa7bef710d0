"""What one rank that held every token and every expert would compute, and how far from it a result may be."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.bounds import BF16_ROUNDING, expected
from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.conformance import definition
from fp8gate.stages.conformance.alone.layer_check import malformed
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.case_results import CaseResult
from fp8gate.stages.conformance.sharded.cases import Batch, Case, Layer
from fp8gate.stages.training.engines.rank_process import beat
from fp8gate.validation.findings import Status

GAIN_LIMIT = 2 * BF16_ROUNDING
"""An expert's result and the combined one are each rounded to BF16."""
LEAST_FOR_GAIN = 1024
"""Elements. The roundings of fewer need not cancel."""
RESEMBLANCE = 0.25
"""Relative RMS, under which a wrong result is put down to a certain expert. An unrelated one gives 1 or more."""


@dataclass(eq=False)
class Due:
    """A result in float64, and the error that each element may have."""

    exact: Tensor
    bound: Tensor

    @classmethod
    def zeros(cls, rows: int, columns: int, device: torch.device) -> "Due":
        return cls(*torch.zeros(2, rows, columns, dtype=torch.float64, device=device))


class Reference:
    """For one rank's tokens and experts. It holds one expert's weights at a time."""

    def __init__(
        self, subject: Subject, layer: Layer, case: Case, batch: Batch, weight: Callable[[int], Tensor], rank: int
    ) -> None:
        self.subject, self.layer, self.case, self.batch, self.weight = subject, layer, case, batch, weight
        self.rank, self.first, count = rank, sum(case.tokens[:rank]), case.tokens[rank]
        self.due = {"combined": Due.zeros(count, layer.outputs, subject.device)}
        self.wgrads: dict[int, Due] = {}
        if case.mode == "backward":
            self.due["dgrad"] = Due.zeros(count, layer.inputs, subject.device)
            self.due["gates"] = Due.zeros(count, layer.top_k, subject.device)
        for expert in range(layer.experts if case.mode != "nan" else 0):
            self._add(expert)
            beat()

    def _add(self, expert: int) -> None:
        batch, device, backward = self.batch, self.subject.device, self.case.mode == "backward"
        tokens, slots = (batch.chosen == expert).nonzero(as_tuple=True)
        x, gates = batch.x[tokens], batch.gates[tokens, slots, None]
        dy = gates * batch.dy[tokens]
        if backward and expert in self.layer.held_by(self.rank):
            idle = Due.zeros(self.layer.outputs, self.layer.inputs, device)
            self.wgrads[expert] = self._product("wgrad", dy.T, "gradient", x.T, "input") if len(tokens) else idle
        mine = (tokens >= self.first) & (tokens < self.first + self.case.tokens[self.rank])
        if not mine.any():
            return
        weight, rows = self.weight(expert), tokens[mine] - self.first
        y = self._product("fprop", x, "input", weight, "weight", mine)
        self._sum("combined", rows, y, gates[mine].to(device))
        if backward:
            self._sum("dgrad", rows, self._product("dgrad", dy, "gradient", weight.T, "weight", mine), 1.0)
            due, ungated = self.due["gates"], batch.dy[tokens[mine]].to(device)
            due.exact[rows, slots[mine]] = (ungated * y.exact).sum(1)
            due.bound[rows, slots[mine]] = (ungated.abs() * (y.bound + BF16_ROUNDING * y.exact.abs())).sum(1)

    def _product(self, gemm: str, a: Tensor, a_role: str, b: Tensor, b_role: str, rows: Tensor | None = None) -> Due:
        casts = (definition.cast(each, self.subject.recipe, role) for each, role in ((a, a_role), (b, b_role)))
        left, right = (Quantised(*(part.to(self.subject.device) for part in (c.data, c.descale))) for c in casts)
        exact, bound = expected(left, right, self.subject.accumulations[gemm])
        return Due(exact, bound) if rows is None else Due(exact[rows], bound[rows])

    def _sum(self, check: str, rows: Tensor, term: Due, gates: Tensor | float) -> None:
        """Each gated term and each partial sum may be rounded to BF16."""
        self.due[check].exact[rows] += gates * term.exact
        self.due[check].bound[rows] += gates * (term.bound + self.layer.top_k * BF16_ROUNDING * term.exact.abs())

    def judge(self, results: dict[str, Any]) -> Iterator[CaseResult]:
        """`results` holds, by check, what this rank's implementation gave."""
        if self.case.mode == "nan":
            yield self._judge_nan(results["combined"])
            return
        for check, due in self.due.items():
            yield self._compare(check, f"rank {self.rank}", results[check], due)
        for index, (expert, due) in enumerate(self.wgrads.items()):
            yield self._compare("wgrad", f"expert {expert} on rank {self.rank}", results["wgrad"][index], due)

    def _failed(self, check: str, where: str, text: str, value: float | None = None) -> CaseResult:
        return CaseResult(
            check, self.case.name, Status.FAIL, f'{check} of {where} in "{self.case.name}": {text}', value
        )

    def _judge_nan(self, y: Any) -> CaseResult:
        count, where = self.case.tokens[self.rank], f"rank {self.rank}"
        if problem := malformed(y, (count, self.layer.outputs)):
            return self._failed("non-finite", where, problem)
        spoilt = self.batch.x[self.first : self.first + count].isnan().any(1)
        if y.cpu()[spoilt].isfinite().any():
            return self._failed("non-finite", where, "a NaN was hidden, so a broken run would look healthy")
        return CaseResult("non-finite", self.case.name)

    def _compare(self, check: str, where: str, result: Any, due: Due) -> CaseResult:
        if problem := malformed(result, (due.exact.shape[0], due.exact.shape[1])):
            return self._failed(check, where, problem)
        if not result.numel():
            return CaseResult(check, self.case.name)
        got = result.detach().to(due.exact)
        error = (got - due.exact).abs()
        if check == "wgrad" and not due.bound.any() and got.count_nonzero():
            return self._failed(check, where, "not zero, though the expert got no tokens")
        excess = float(torch.where(error == 0, 0.0, error / due.bound).nan_to_num(torch.inf, torch.inf).max())
        shift, faults = float((got * due.exact).sum() / due.exact.square().sum()) - 1, []
        if got.numel() >= LEAST_FOR_GAIN and abs(shift) > GAIN_LIMIT:
            faults.append(f"{abs(shift):.2%} too {'large' if shift > 0 else 'small'} (limit {GAIN_LIMIT:.2%})")
            excess = max(excess, abs(shift) / GAIN_LIMIT)
        if len(wrong := (~(error <= due.bound)).nonzero()):
            row, column = wrong[0].tolist()
            text = (
                f"{len(wrong[:, 0].unique())} of {len(got)} {'rows' if check == 'wgrad' else 'tokens'} out of bounds "
                f"(RMS error {float(error.norm() / due.exact.norm()):.2%}), first at [{row}, {column}]: "
                f"{float(got[row, column]):.6g} for {float(due.exact[row, column]):.6g} "
                f"(limit {float(due.bound[row, column]):.2g} off)"
            )
            faults.append(text + (self._cause(row, got[row] - due.exact[row]) if check == "combined" else ""))
        if faults:
            return self._failed(check, where, "; ".join(faults), excess)
        return CaseResult(check, self.case.name, value=excess)

    def _cause(self, row: int, error: Tensor) -> str:
        """Whether one expert's result is missing from this token's sum, or another's stands in its place."""
        token = self.first + row
        results = []
        for expert in range(self.layer.experts):
            results.append(self.weight(expert) @ self.batch.x[token])
            beat()
        for expert, gate in zip(self.batch.chosen[token].tolist(), self.batch.gates[token], strict=True):
            instead = error.float().cpu() / gate + results[expert]
            if instead.norm() < RESEMBLANCE * results[expert].norm():
                return f"; token {row} lacks the result of expert {expert}"
            for other, result in enumerate(results):
                if other != expert and (instead - result).norm() < RESEMBLANCE * result.norm():
                    return f"; token {row} went to expert {other} instead of expert {expert}"
        return ""
