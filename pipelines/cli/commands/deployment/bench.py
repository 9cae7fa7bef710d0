"""`fp8gate bench`: runs one benchmark on this device, and records it in MLflow."""

import argparse
import importlib
from pathlib import Path
from types import ModuleType

from fp8gate.pipelines.runtime.terminal import console, plain
from fp8gate.pipelines.tracking import benchmarks
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

TARGETS = {
    "gemm": "the block-scaled FP8 GEMM against cuBLAS",
    "moe": "grouped GEMMs over tokens per expert, in BF16 and FP8",
    "step": "a transformer block or a whole training step, in BF16 and FP8",
}
"""Each is a module of `pipelines.benchmarks`, with `add_arguments(parser)` and `run(args)`."""


def add_arguments(parser: argparse.ArgumentParser, first: str = "gemm") -> None:
    """`first` is the word after `bench`, which chooses the flags. Only gemm's may come before their target."""
    flags_of = first if first in TARGETS else "gemm"
    parser.add_argument("target", choices=TARGETS, help="; ".join(f"{name}: {what}" for name, what in TARGETS.items()))
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: the GPU, if any")
    parser.add_argument("--rounds", type=int, metavar="N", help="samples in each median (default: by the device)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write TARGET.md there, and any plot as TARGET.png")
    parser.add_argument("--commit", metavar="REV", help="fp8gate's commit, to record when git cannot tell it")
    parser.add_argument("--no-mlflow", action="store_true", help="do not record the results in MLflow")
    _module(flags_of).add_arguments(parser.add_argument_group(f"bench {flags_of}"))
    parser.set_defaults(flags_of=flags_of)


def run(args: argparse.Namespace) -> Report:
    if args.target != getattr(args, "flags_of", args.target):
        raise CannotJudge(f"name the benchmark before its flags: fp8gate bench {args.target} ...")
    if args.rounds is not None and args.rounds < 1:
        raise CannotJudge(f"--rounds must be at least 1, got {args.rounds}")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    report: Report = _module(args.target).run(args)
    if not getattr(args, "no_mlflow", False):
        files = [args.out / f"{args.target}.{kind}" for kind in ("md", "png")] if args.out else []
        try:
            note = f"Recorded in MLflow as run {benchmarks.record(report, filter(Path.is_file, files))}"
        except CannotJudge as error:
            # The measurements stand without their record, and cost GPU time.
            note = f"fp8gate: the results were not recorded: {error}"
        console(stderr=True).print(plain(note))
    return report


def _module(target: str) -> ModuleType:
    return importlib.import_module(f"fp8gate.pipelines.cli.bench.{target}")
