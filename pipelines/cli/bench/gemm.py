"""`fp8gate bench gemm`: the block-scaled GEMM against its peers, on this device."""

import argparse
from dataclasses import asdict

from fp8gate.pipelines.cli import number_flags
from fp8gate.pipelines.cli.bench import records
from fp8gate.pipelines.runtime.terminal import console, print_findings, print_verdict
from fp8gate.validation.atomic_files import write_text
from fp8gate.validation.findings import Report, Status

GPU_SHAPES = ((1024, 4096), (1024, 4096, 8192, 16384, 32768))
CPU_SHAPES = ((256,), (1024, 4096))
"""The default M=N and K. The portable path would take hours over the GPU's."""
HOPPER_ROUNDS = 25
PORTABLE_ROUNDS = 3
MULTIPLE = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", type=_sides, metavar="N,...", help="M=N (default: 1024,4096, or 256 on a CPU)")
    parser.add_argument("--k", type=_sides, metavar="K,...", help="default: 1024 to 32768, or to 4096 on a CPU")
    parser.add_argument("--seed", type=number_flags.count, default=0, metavar="N", help="draw other inputs")
    parser.add_argument("--no-frontier", action="store_true", help="skip longer blocks and promotion intervals")


def run(args: argparse.Namespace) -> Report:
    from fp8gate.kernels.hopper.driver import is_hopper
    from fp8gate.stages.tools.bench.gemm import measure as gemm
    from fp8gate.stages.tools.bench.gemm import plot, rules, tables
    from fp8gate.stages.tools.bench.gemm.cases import INPUTS, Case
    from fp8gate.stages.training import environment

    device = environment.choose_device(args.device)
    sizes, depths = GPU_SHAPES if device.type == "cuda" else CPU_SHAPES
    rounds = args.rounds or (HOPPER_ROUNDS if is_hopper(device) else PORTABLE_ROUNDS)
    cases = [
        Case(size=size, k=k, inputs=each, seed=args.seed)
        for size in args.sizes or sizes
        for k in args.k or depths
        for each in INPUTS
    ]
    comparisons, points = [], list[gemm.FrontierPoint]()
    with console(stderr=True).status("") as progress:
        for case in cases:
            progress.update(f"measuring {case}")
            comparisons.append(gemm.compare(case, device, rounds))
        path = comparisons[0].path
        for case in cases if path == "hopper" and not args.no_frontier else ():
            progress.update(f"measuring the frontier of {case}")
            points += gemm.frontier(case, device, rounds)

    record = records.header(args, device)
    scope = records.scope(record, f"{path} path")
    by_title = tables.by_title(comparisons, points)
    text = f"{scope}\n\n" + "\n".join(f"{title}:\n\n{records.table(rows)}" for title, rows in by_title.items())
    record |= {"rounds": rounds, "cases": [*map(asdict, comparisons)], "frontier": [*map(asdict, points)]}
    findings = [finding for each in comparisons for finding in rules.judge(each)]
    report = Report([*findings, *rules.judge_frontier(points)], extra={"bench": record})

    console().print(text)
    if args.out:
        write_text(args.out / "gemm.md", text)
        if all(gemm.FAST in each.measurements for each in comparisons):
            plot.draw(comparisons, points, scope, args.out / "gemm.png")
    # A reason for skipping is given once, not for every case.
    skipped = {each.message: each for each in reversed(report.findings) if each.status is Status.SKIPPED}
    print_findings([*(each for each in report.findings if each.status is Status.FAIL), *skipped.values()])
    passed = sum(each.status is Status.PASS for each in report.findings)
    print_verdict(report, f"{passed} of {len(report.findings)} checks passed on the {path} path")
    return report


def _sides(text: str) -> list[int]:
    sides = [int(each) if each.strip().isdecimal() else 0 for each in text.split(",")]
    if not all(side > 0 and side % MULTIPLE == 0 for side in sides):
        raise argparse.ArgumentTypeError(f"expected multiples of {MULTIPLE} with commas between them, got {text!r}")
    return sorted(set(sides))
