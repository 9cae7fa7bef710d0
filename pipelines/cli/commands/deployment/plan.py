"""`fp8gate plan`: projects a run's step time, memory and GPU-hours from the benchmarks."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from fp8gate.kernels.recipes import RECIPES
from fp8gate.pipelines.cli import decoder_flags
from fp8gate.pipelines.cli.bench import records
from fp8gate.pipelines.cli.number_flags import count, positive
from fp8gate.pipelines.runtime.terminal import console, plain, print_findings, print_verdict
from fp8gate.pipelines.tracking import benchmarks
from fp8gate.stages.tools.bench.step.cases import BACKEND_OF, MODES, Contender
from fp8gate.stages.tools.capacity import measurements
from fp8gate.stages.tools.capacity.job import PlannedTraining
from fp8gate.stages.tools.capacity.planning import GIB, Projection, judge, project
from fp8gate.stages.tools.capacity.projection import total
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

PLAN_SCHEMA = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    decoder_flags.add_arguments(parser)
    add("--tokens", type=positive, metavar="N", help="the token budget, such as 2e12")
    add("--recipe", choices=[BASELINE, *RECIPES], default="blockwise", help="default: blockwise")
    add("--backend", choices=BACKEND_OF, help="default: the fastest that was measured")
    add("--mode", choices=MODES, help="default: the fastest that was measured")
    add("--accumulation", type=count, default=1, metavar="N", help="micro-batches in a step")
    add("--recompute", action="store_true", help="compute each block's activations again in the backward pass")
    add("--gpus", type=count, default=1, metavar="N", help="all of them data parallel")
    add("--expert-parallel", type=count, default=1, metavar="N", help="GPUs that share one copy of the experts")
    add("--zero", type=int, choices=range(4), default=0, help="shard the optimiser (1), gradients (2) and weights (3)")
    add("--link", type=positive, metavar="GB/S", help="what one GPU can send; needed for more than one")
    add("--overlap", type=float, default=0.0, metavar="SHARE", help="of the communication that is hidden (default: 0)")
    add("--memory", type=positive, metavar="GIB", help="of one GPU (default: the measured card's)")
    add("--bench", type=Path, nargs="+", metavar="FILE", help="JSON reports of bench step and moe (default: MLflow's)")
    add("--hardware", default="", metavar="TEXT", help="use only the measurements whose card's name holds this")


def run(args: argparse.Namespace) -> Report:
    job = PlannedTraining(
        shape=decoder_flags.decoder(args),
        batch=args.batch or 4,
        sequence=args.sequence or 4096,
        link_bytes_per_second=args.link and args.link * 1e9,
        **{
            key: getattr(args, key)
            for key in ("accumulation", "recompute", "gpus", "expert_parallel", "zero", "overlap")
        },
    )
    reports = _files(args.bench) if args.bench else benchmarks.recorded(("step", "moe"))
    found = measurements.read(reports).on(args.hardware)
    chosen = project(job, found, args.recipe, _backend(args), args.mode)
    findings = judge(job, chosen, args.tokens, args.memory and args.memory * GIB)
    projections = [chosen]
    if args.recipe != BASELINE:
        baseline = chosen.block.point.contender.baseline
        try:
            projections.append(project(job, found, BASELINE, baseline.backend, baseline.mode))
            findings[0].details["speedup"] = projections[1].seconds / chosen.seconds
        except CannotJudge as error:
            console(stderr=True).print(plain(f"fp8gate: BF16 is left out: {error}"))
    described = [_described(each) for each in projections]
    report = Report(findings, extra={"plan": {"schema": PLAN_SCHEMA, "job": asdict(job), "projections": described}})

    shape, screen = job.shape, console()
    screen.print(f"{shape.parameters / 1e6:,.1f}M parameters: {shape.layers} layers, {shape}")
    screen.print(plain(f"{job.gpus} x {chosen.block.hardware}, {job.tokens_per_step:,} tokens a step"))
    screen.print(plain(f"From {chosen.block.source}\n"))
    screen.print(plain(_table("Step time, ms", 1e-3, described, "time")))
    unit, size = ("GiB", GIB) if total(chosen.memory) > GIB else ("MiB", 2**20)
    screen.print(plain(_table(f"Peak memory a GPU, {unit}", size, described, "memory")))
    print_findings(findings)
    print_verdict(report, "a projection, not a measurement")
    return report


def _backend(args: argparse.Namespace) -> str | None:
    """In BF16, every backend but te-layer is the plain block."""
    if args.backend and args.recipe == BASELINE:
        return Contender(args.backend, BASELINE, "").baseline.backend
    return cast(str | None, args.backend)


def _files(paths: list[Path]) -> Iterator[tuple[str, Any]]:
    for path in paths:
        try:
            yield str(path), json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise CannotJudge(f"{path} is not a JSON report of `fp8gate bench`: {error}") from None


def _described(projection: Projection) -> dict[str, Any]:
    block = projection.block
    parts = {"time": [*map(asdict, projection.time)], "memory": [*map(asdict, projection.memory)]}
    return {"contender": str(block.point.contender), "hardware": block.hardware, "source": block.source, **parts}


def _table(title: str, unit: float, projections: list[dict[str, Any]], key: str) -> str:
    columns = [{part["name"]: part["amount"] / unit for part in each[key]} for each in projections]
    bases = {part["name"]: part["basis"] for each in projections for part in each[key]}
    rows = [[name, *(f"{column.get(name, 0):,.1f}" for column in columns), basis] for name, basis in bases.items()]
    totals = ["total", *(f"{sum(column.values()):,.1f}" for column in columns), ""]
    return records.table([[title, *(each["contender"] for each in projections), "Basis"], *rows, totals])
