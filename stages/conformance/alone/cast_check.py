"""A backend's codes and scales against the recipe's plain definition, bit for bit."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fp8gate.kernels.backends import Backend
from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.conformance import definition
from fp8gate.stages.conformance.alone.cast_cases import EXPONENTS, CastCase
from fp8gate.stages.conformance.case_results import CaseResult
from fp8gate.stages.conformance.sample_tensors import Handed
from fp8gate.validation.findings import Status

CLAIMS = {
    "casts": "Casts equal the formats' definition bit for bit",
    "scales": "Scales follow the recipe's rule bit for bit",
}
LOST_INFINITY = "an overflow upstream will not show in the loss, so watch amax for it"


def run_cast(backend: Backend, case: CastCase) -> Iterator[list[CaseResult]]:
    """One outcome at a time, since wrong scales make wrong codes."""
    return ([outcome] for outcome in _outcomes(backend, case))


def _outcomes(backend: Backend, case: CastCase) -> Iterator[CaseResult]:
    scale = None if case.scale is None else torch.full((1, 1), case.scale, device=backend.device)
    handed = Handed(case.x, case.layout, backend.device)
    result = backend.quantise(handed.tensor, case.role, scale)
    got = Quantised(result.data.view(torch.uint8).cpu().view(result.data.dtype), result.descale.cpu())
    expected = definition.cast(case.x, backend.recipe, case.role, case.scale)

    def verdict(check: str, problem: str | None, status: Status = Status.FAIL) -> CaseResult:
        if problem is None:
            return CaseResult(check, case.name)
        return CaseResult(check, case.name, status, f"Cast of {case.name}: {problem}")

    yield verdict("inputs", None if handed.intact else "the tensor was written to")
    if _form(got) != _form(expected):
        yield verdict("casts", f"gave {_form(got)}, and the recipe says {_form(expected)}")
        return
    name, block, x = backend.recipe.format(case.role), backend.recipe.block(case.role), case.x.float()
    codes, wanted = got.data.view(torch.uint8), expected.data.view(torch.uint8)
    table = torch.from_numpy(definition.code_values(name)).double()
    values = table[codes.int()] * torch.tensor(definition.spread(got.descale.numpy(), block, x.shape))
    if not x.isfinite().all():
        hidden = ~x.isfinite() & values.isfinite()
        lost = f"became {values[hidden][0]:.6g}" if hidden.any() else None
        if x.isnan().any():
            yield verdict("non-finite", lost)
        else:
            yield verdict("non-finite", lost and f"saturated and {lost}; {LOST_INFINITY}", Status.WARN)
        return
    amaxes = torch.from_numpy(np.ascontiguousarray(definition.block_amaxes(x.numpy(), block)))
    if 0 < amaxes.max() < 2.0 ** EXPONENTS[0]:
        # No FP32 scale fits such a tensor, and libraries cap theirs differently.
        at = _first(~(values.abs() <= 2 * amaxes.max()))
        yield verdict("scales", at and f"{x[at]:.6g} at {list(at)} became {values[at]:.6g}")
        return

    # Any finite descale gives a block of zeros its value, and libraries choose differently.
    at = _first(torch.where(amaxes == 0, ~got.descale.isfinite(), got.descale != expected.descale))
    problem = at and f"block {list(at)} has amax {amaxes[at]:.9g} and descale {got.descale[at]:.9g}"
    yield verdict("scales", at and f"{problem}, not {expected.descale[at]:.9g}")
    differs = table[codes.int()] != table[wanted.int()]
    if at := _first(differs):
        yield verdict(
            "casts",
            f"{int(differs.sum())} of {x.numel()} codes differ, first at {list(at)}: {x[at]:.9g} became "
            f"{_code(codes[at], table)}, not {_code(wanted[at], table)}, in {name}",
        )
    at = _first(got.dequantise(torch.float64) != values)
    yield verdict("casts", at and f"code {_code(codes[at], table)} at {list(at)} is decoded as another value")
    at = _first(codes != wanted)
    yield verdict("casts", at and f"the zero at {list(at)} has the other sign, which changes no product", Status.WARN)


def _form(cast: Quantised) -> str:
    return f"{cast.data.dtype} {list(cast.data.shape)} with {cast.descale.dtype} descales {list(cast.descale.shape)}"


def _first(wrong: Tensor) -> tuple[int, int] | None:
    places = wrong.nonzero()
    return (int(places[0, 0]), int(places[0, 1])) if len(places) else None


def _code(code: Tensor, table: Tensor) -> str:
    return f"0x{int(code):02X} ({table[int(code)]:g})"
