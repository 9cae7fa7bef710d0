"""The fused quantisers' bandwidth against a copy's, on a Hopper GPU: python benchmarks/quantisers.py"""

import functools

import torch

from fp8gate.kernels import fused_quantise
from fp8gate.kernels.recipes import RECIPES
from fp8gate.kernels.swiglu import quantise_swiglu
from fp8gate.pipelines.cli.bench.records import table
from fp8gate.stages.throughput.timing import seconds_per_call

ROWS, COLUMNS = 16384, 8192
READS = {"blockwise input": 1, "blockwise weight": 1, "delayed input": 1, "tensorwise input": 2, "rowwise input": 2}
"""A scale that spans the tensor or a whole column is known only after a first read."""


def main() -> None:
    device = torch.device("cuda")
    x, scale = torch.randn(ROWS, COLUMNS, device=device, dtype=torch.bfloat16), torch.ones(1, 1, device=device)
    both, copy = torch.randn(ROWS, 2 * COLUMNS, device=device, dtype=torch.bfloat16), torch.empty_like(x)
    # For each value of x: the bytes moved, and the bytes of the inputs and outputs.
    calls, sizes = {"copy": lambda: copy.copy_(x)}, {"copy": (4, 4)}
    for case, reads in READS.items():
        name, role = case.split()
        for written, cast in enumerate((fused_quantise.quantise, fused_quantise.quantise_both), 1):
            key = f"{case}, {cast.__name__}"
            calls[key] = functools.partial(cast, x, RECIPES[name], role, scale if name == "delayed" else None)
            sizes[key] = (2 * reads + written, 2 + written)
    for key, gradient, size in (("SwiGLU", None, 6), ("SwiGLU's gradient", x, 10)):
        calls[key], sizes[key] = functools.partial(quantise_swiglu, both, gradient, RECIPES["blockwise"]), (size, size)
    seconds = seconds_per_call(calls, device, rounds=11, launches=5)
    rows = [["Cast", "us", "GB/s moved", "Of a copy's", "Counting one read"]]
    for key, (moved, least) in sizes.items():
        shares = [f"{size / seconds[key] * seconds['copy'] / 4:.0%}" for size in (moved, least)]
        rows.append([key, f"{1e6 * seconds[key]:.0f}", f"{moved * x.numel() / seconds[key] / 1e9:,.0f}", *shares])
    print(f"{torch.cuda.get_device_name()}, {ROWS} x {COLUMNS} in BF16\n\n{table(rows)}")


if __name__ == "__main__":
    main()
