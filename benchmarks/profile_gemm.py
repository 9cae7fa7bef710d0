"""Launches the GEMM once for each tile and layout, for Nsight Compute to read its counters:

    ncu --clock-control none --cache-control none --profile-from-start off --section SpeedOfLight \
        --section ComputeWorkloadAnalysis --section SchedulerStats --page raw python benchmarks/profile_gemm.py

For each shape the kernels are, in order: 128x128 blocks, 1x128 blocks, and cuBLAS with fast accumulation.
"""

from functools import partial

import torch

from fp8gate.kernels.gemm import block_scaled_mm
from fp8gate.stages.tools.bench.gemm.cases import Case, cast
from fp8gate.stages.tools.bench.gemm.measure import BLOCK, LAYOUTS

SHAPES = ((4096, 16384), (1024, 8192), (1024, 32768))


def main() -> None:
    device = torch.device("cuda")
    one = torch.ones((), device=device)
    calls = []
    for size, k in SHAPES:
        x, y = Case(size=size, k=k, inputs="normal").draw(device)
        a = cast(x, 1, BLOCK)
        for b in (cast(y, block_rows, BLOCK) for block_rows in LAYOUTS.values()):
            calls.append(partial(block_scaled_mm, a.data, a.descale, b.data, b.descale))
        calls.append(
            partial(torch._scaled_mm, a.data, b.data.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        )
    for call in calls:
        call()
    with torch.cuda.profiler.profile():
        for call in calls:
            call()
        torch.cuda.synchronize()


if __name__ == "__main__":
    main()
