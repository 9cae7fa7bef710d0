"""`fp8gate bench moe`: from how many tokens per expert FP8 grouped GEMMs pay, on this device."""

import argparse
from pathlib import Path

from fp8gate.kernels.recipes import RECIPES
from fp8gate.pipelines.cli import number_flags
from fp8gate.pipelines.cli.bench import records
from fp8gate.pipelines.runtime.terminal import console, print_findings, print_verdict
from fp8gate.stages.tools.bench.moe.cases import (
    MODELS,
    ROUTINGS,
    TOKENS,
    Shape,
    WholeLayer,
    layer_of,
    loads_for,
    read_loads,
    shapes_of,
)
from fp8gate.validation.atomic_files import write_text
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.stage_names import THROUGHPUT

BACKENDS = ("native", "te", "torchao", "emulated")
GPU_BACKENDS = ("native", "te")
LOCAL_EXPERTS = 8
CPU_SHAPE, CPU_TOKENS = (128, 128), (16, 64)
"""Emulation would take hours over the GPU's."""
GPU_ROUNDS, CPU_ROUNDS = 7, 3
MULTIPLE = 16
LARGEST = 1 << 20
"""Of any count or side, which is far beyond what fits a GPU."""
SWEEP_TITLE = "speed-up over the fastest BF16, and in brackets the share of the time spent quantising and copying"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, choices, default in (
        ("--models", MODELS, "all, unless --shapes is given"),
        ("--routing", ROUTINGS, "balanced and skewed, and recorded with --loads"),
        ("--recipes", RECIPES, "all that run"),
        ("--backends", BACKENDS, "native and te, or emulated on a CPU"),
    ):
        number_flags.add_names(parser, flag, choices, default)
    parser.add_argument("--shapes", type=_shapes, metavar="NxK,...", help="your own experts' outputs and inputs")
    parser.add_argument("--experts", type=_count, default=LOCAL_EXPERTS, metavar="E", help="on this GPU (default: 8)")
    parser.add_argument("--tokens", type=_counts, metavar="T,...", help="mean per expert (default: 128 to 16384)")
    parser.add_argument("--loads", type=Path, metavar="FILE", help="recorded routing: JSON lists of experts' tokens")


def run(args: argparse.Namespace) -> Report:
    routings = args.routing or [each for each in ROUTINGS if each != "recorded" or args.loads]
    if ("recorded" in routings) != bool(args.loads):
        raise CannotJudge("--routing recorded and --loads FILE go together")
    recorded = read_loads(args.loads) if args.loads else []
    loads = {routing: loads_for(routing, args.experts, recorded) for routing in routings}

    import torch

    from fp8gate.stages.tools.bench.moe import measure as moe
    from fp8gate.stages.tools.bench.moe import plot
    from fp8gate.stages.tools.bench.moe import report as moe_report
    from fp8gate.stages.tools.bench.moe.contenders import Contender
    from fp8gate.stages.training import environment

    device = environment.choose_device(args.device)
    on_gpu = device.type == "cuda"
    backends = args.backends or (GPU_BACKENDS if on_gpu else ["emulated"])
    candidates = [Contender(backend, recipe) for backend in backends for recipe in args.recipes or RECIPES]
    rounds = args.rounds or (GPU_ROUNDS if on_gpu else CPU_ROUNDS)
    with console(stderr=True).status("") as status:
        sweep = moe.Sweep(
            shapes=_chosen_shapes(args, on_gpu=on_gpu),
            loads=loads,
            tokens=args.tokens or (TOKENS if on_gpu else CPU_TOKENS),
            candidates=candidates,
            device=device,
            progress=status.update,
        )
        try:
            sweep.require({"backend": args.backends or (), "recipe": args.recipes or ()})
            points = sweep.measure(rounds)
        except torch.OutOfMemoryError:
            raise CannotJudge(f"out of memory while {status.status}; lower --tokens or --experts") from None

    record = records.header(args, device)
    scope = records.scope(record, "forward and backward, eager")
    tables = {
        f"{shape}, {routing}: {SWEEP_TITLE}": moe_report.sweep_rows(curves)
        for (shape, routing), curves in moe_report.panels(points).items()
    }
    tables["Crossover, in tokens per expert"] = moe_report.crossover_rows(points)
    text = f"{scope}\n\n" + "\n".join(f"{title}:\n\n{records.table(rows)}" for title, rows in tables.items())
    record |= {
        "rounds": rounds,
        "loads": [{"routing": routing, "loads": each} for routing, each in loads.items()],
        "points": [
            moe_report.stored(each) for each in points if each.right and not isinstance(each.case.shape, WholeLayer)
        ],
        "layer_points": [
            moe_report.stored(each) for each in points if each.right and isinstance(each.case.shape, WholeLayer)
        ],
    }
    refusals = {(str(contender), why) for (_, contender), why in sweep.refused.items()}
    findings = [*moe_report.judge(points, on_gpu=on_gpu)]
    findings += [
        Finding(THROUGHPUT, "speed", who, Status.SKIPPED, why, required=False) for who, why in sorted(refusals)
    ]
    report = Report(findings, extra={"bench": record})

    console().print(text)
    if args.out:
        write_text(args.out / "moe.md", text)
        plot.draw(points, scope, args.out / "moe.png")
    # A reason for skipping is given once, not for every case.
    skipped = {each.message: each for each in reversed(findings) if each.status is Status.SKIPPED}
    print_findings([*(each for each in findings if each.status in (Status.WARN, Status.FAIL)), *skipped.values()])
    print_verdict(report, f"{len(points)} points were timed")
    return report


def _chosen_shapes(args: argparse.Namespace, *, on_gpu: bool) -> list[Shape]:
    own, models = args.shapes or [], args.models or []
    if not (own or models):
        own, models = ([], list(MODELS)) if on_gpu else ([CPU_SHAPE], [])
    listed = [shape for model in models for shape in (*shapes_of(model, args.experts), layer_of(model, args.experts))]
    return [*listed, *(Shape(model="custom", experts=args.experts, n=n, k=k) for n, k in own)]


def _count(text: str) -> int:
    return number_flags.count(text, LARGEST)


def _counts(text: str) -> list[int]:
    return sorted(set(map(_count, text.split(","))))


def _shapes(text: str) -> list[tuple[int, ...]]:
    shapes = list(dict.fromkeys(tuple(map(_count, each.lower().split("x"))) for each in text.split(",")))
    if not all(len(shape) == 2 and shape[0] % MULTIPLE == shape[1] % MULTIPLE == 0 for shape in shapes):
        raise argparse.ArgumentTypeError(f"expected NxK in multiples of {MULTIPLE}, such as 4096x7168; got {text!r}")
    return shapes
