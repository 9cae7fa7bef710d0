"""A worker's job: what each recipe's declared accumulation costs in accuracy, from the tensor-core models."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fp8gate.conf.schema import Config
from fp8gate.pipelines.jobs.engine import engine_for
from fp8gate.pipelines.workers.local import Advance
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.report import GemmErrors

if TYPE_CHECKING:
    from fp8gate.kernels.backends import Backend

LENGTHS = (256, 1024, 4096, 16384)
PRODUCTS = 2**19
"""At each length, which keeps the job to about a second. The longest gets only 32 sums, so its RMS is rough."""


def model_gemm_errors(advance: Advance, config: Config, setup: Setup) -> list[GemmErrors]:
    from fp8gate.stages.training.engines.local import LocalEngine

    engine = engine_for(config, setup)
    assert isinstance(engine, LocalEngine)
    return errors_of(engine.backends)


def errors_of(backends: Mapping[str, "Backend"]) -> list[GemmErrors]:
    """An emulated recipe is modelled on Hopper. The last entry, for comparison, only rounds exact sums to BF16."""
    import torch

    from fp8gate.kernels.accumulators import Accumulation, dot
    from fp8gate.kernels.backends.base import CUBLAS_PROMOTION
    from fp8gate.kernels.recipes import GEMMS

    users: dict[Accumulation, list[str]] = defaultdict(list)
    for name, backend in backends.items():
        for gemm in filter(backend.recipe.in_fp8, GEMMS):
            on_hopper = Accumulation("hopper", None if backend.recipe.fast_accumulation(gemm) else CUBLAS_PROMOTION)
            users[on_hopper if backend.emulated else backend.accumulation(gemm)].append(f"{name} {gemm}")
    modelled = {each: GemmErrors(str(each), tuple(names), {}) for each, names in users.items()}
    rounding, generator = GemmErrors("exact sum, rounded to BF16", (), {}), torch.Generator().manual_seed(0)
    for k in LENGTHS:
        a, b = (torch.randn(PRODUCTS // k, k, generator=generator).to(torch.float8_e4m3fn) for _ in range(2))
        exact = (a.double() * b.double()).sum(dim=1)
        start = torch.zeros(len(a))
        sums = [(into, dot(a, b, start, each.model, each.promote_every)) for each, into in modelled.items()]
        for into, result in (*sums, (rounding, exact.bfloat16())):
            into.errors[k] = float((result.double() - exact).norm() / exact.norm())
    return [*modelled.values(), rounding]
