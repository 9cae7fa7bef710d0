"""`fp8gate bench step`: a transformer block or a whole training step, in BF16 and in each recipe and backend."""

import argparse
from collections.abc import Collection
from dataclasses import asdict

from fp8gate.kernels.recipes import RECIPES
from fp8gate.pipelines.cli import decoder_flags, number_flags
from fp8gate.pipelines.cli.bench import records
from fp8gate.pipelines.runtime.terminal import console, print_findings, print_verdict
from fp8gate.stages.tools.bench.step.cases import BACKEND_OF, MODES, Case, Contender, contenders
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.atomic_files import write_text
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.stage_names import THROUGHPUT

GPU_BACKENDS = ("native", "native-swiglu", "te", "te-layer", "torchao")
GPU_ROUNDS, LEAST_ROUNDS = 9, 3
KERNELS_KEPT = 40
"""Of each contender, the costliest."""
NAME_LENGTH = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    decoder_flags.add_arguments(parser, ", or on a CPU tiny with sequences of 64")
    parser.add_argument("--whole", action="store_true", help="time a training step of the whole model, not one block")
    for flag, choices, default in (
        ("--recipes", RECIPES, "all that run"),
        ("--backends", BACKEND_OF, "all that run on the GPU, or emulated on a CPU"),
        ("--modes", MODES, "compiled, or eager on a CPU"),
    ):
        number_flags.add_names(parser, flag, choices, default)
    parser.add_argument("--least-speedup", type=number_flags.positive, metavar="X", help="fail below this speed-up")


def run(args: argparse.Namespace) -> Report:
    shape = decoder_flags.decoder(args)
    if shape.experts > 1:
        raise CannotJudge("bench step times dense models; `fp8gate bench moe` times the experts")
    if args.rounds and args.rounds < LEAST_ROUNDS:
        raise CannotJudge(f"bench step needs at least {LEAST_ROUNDS} rounds to bound a speed-up, got {args.rounds}")

    import torch

    from fp8gate.kernels.backends import Unsupported
    from fp8gate.stages.tools.bench.step import measure as step
    from fp8gate.stages.tools.bench.step import report as step_report
    from fp8gate.stages.training import environment

    device = environment.choose_device(args.device)
    on_gpu = device.type == "cuda"
    shape = shape if on_gpu else decoder_flags.decoder(args, "tiny")
    sequence = args.sequence or (4096 if on_gpu else 64)
    case = Case(shape=shape, batch=args.batch or 4, sequence=sequence, whole=args.whole)
    backends, modes = args.backends or (GPU_BACKENDS if on_gpu else ["emulated"]), args.modes or [MODES[not on_gpu]]
    if not on_gpu and modes != ["eager"]:
        raise CannotJudge("on a CPU bench step runs in eager mode only; leave out --modes")
    candidates, refused = {}, {}
    for each in contenders(backends, args.recipes or list(RECIPES), modes):
        try:
            candidates[each] = step.open_contender(each, case, device)
        except Unsupported as error:
            refused[each] = str(error)
    _require_all_asked_for(args, candidates, refused)
    # Eager rivals of a compiled model are measured against compiled BF16 too.
    baselines = [Contender("torch", BASELINE, mode) for mode in modes]
    baselines = list(dict.fromkeys([*baselines, *(each.baseline for each in candidates)]))
    rounds = args.rounds or (GPU_ROUNDS if on_gpu else LEAST_ROUNDS)
    try:
        with console(stderr=True).status("") as progress:
            points, kernels = step.measure(case, candidates, baselines, device, rounds, progress.update)
            rates = step.measure_rates(device, rounds)
    except torch.OutOfMemoryError:
        raise CannotJudge(f"{case} does not fit on this GPU; lower --batch, or the layers in --shape") from None

    record = records.header(args, device)
    text = f"{records.scope(record, str(case))}\n\n{records.table(step_report.rows(points))}"
    record |= {"rounds": rounds, "case": asdict(case), "rates": asdict(rates), "points": [*map(asdict, points)]}
    record["device_bytes"] = torch.cuda.get_device_properties(device).total_memory if on_gpu else None
    record["kernels"] = [
        {"contender": str(contender), "name": name[:NAME_LENGTH], "seconds": spent[name]}
        for contender, spent in kernels.items()
        for name in sorted(spent, key=spent.__getitem__, reverse=True)[:KERNELS_KEPT]
    ]
    findings = step_report.judge(points, case, args.least_speedup)
    findings += [
        Finding(THROUGHPUT, "speed", str(each), Status.SKIPPED, why, required=False) for each, why in refused.items()
    ]
    report = Report(findings, extra={"bench": record})

    console().print(text)
    if args.out:
        write_text(args.out / "step.md", text)
    print_findings({each.message: each for each in findings if each.status is not Status.PASS}.values())
    print_verdict(report, f"{len(candidates)} FP8 contenders were timed")
    return report


def _require_all_asked_for(
    args: argparse.Namespace, runs: Collection[Contender], refused: dict[Contender, str]
) -> None:
    """A backend or recipe that was named must run in at least one combination."""
    for key, names in (("backend", args.backends), ("recipe", args.recipes)):
        for name in names or ():
            if all(getattr(each, key) != name for each in runs):
                reasons = (why for each, why in refused.items() if getattr(each, key) == name)
                raise CannotJudge(next(reasons, "backend native-swiglu runs blockwise and delayed only"))
    if not runs:
        raise CannotJudge(f"no FP8 contender can run here: {next(iter(refused.values()))}")
