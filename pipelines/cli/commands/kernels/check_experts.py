"""`fp8gate check-experts`: expert-parallel dispatch, grouped GEMM and combine against one rank's result."""

import argparse
import functools
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from fp8gate.kernels.recipes import GEMMS
from fp8gate.pipelines.cli.kernel_flags import add_declarations, declared_by, load_target, publish
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Verdict

if TYPE_CHECKING:
    from fp8gate.stages.conformance.sharded.cases import Layer
    from fp8gate.stages.conformance.sharded.check import ShardedCheck

EXPERTS_PER_RANK = 4
RANGES = {
    "ranks": (1, 64),
    "experts": (1, 4096),
    "top_k": (1, 64),
    "inputs": (1, 65536),
    "outputs": (1, 65536),
    "tokens": (0, 2**20),
    "timeout": (1, 86400),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    called = "MODULE:FUNCTION, called on each rank as function(x, chosen, gates, weight, group); or a backend"
    parser.add_argument("target", metavar="TARGET", help=called)
    for flag, default, text in (
        ("--ranks", 2, "processes on this machine"),
        ("--experts", None, f"over all ranks (default: {EXPERTS_PER_RANK} on each)"),
        ("--top-k", 2, "experts that each token chooses"),
        ("--inputs", 256, "a token's width, K"),
        ("--outputs", 128, "a result's width, N"),
        ("--tokens", 512, "on each rank, for the timing; 0 times nothing"),
        ("--timeout", 300, "seconds without progress after which the ranks have hung"),
    ):
        shown = "" if default is None else f" (default: {default})"
        parser.add_argument(flag, type=int, default=default, metavar="N", help=text + shown)
    parser.add_argument("--forward-only", action="store_true", help="the function has no backward pass")
    add_declarations(parser)


def run(args: argparse.Namespace) -> Report:
    for key, (least, most) in RANGES.items():
        if (value := getattr(args, key)) is not None and not least <= value <= most:
            raise CannotJudge(f"--{key.replace('_', '-')} must be from {least} to {most:,}, got {value}")
    if (args.device or "").startswith("cuda:"):
        raise CannotJudge("each rank takes a GPU of its own: pass --device cuda, and choose with CUDA_VISIBLE_DEVICES")
    import torch

    from fp8gate.stages.conformance.sample_tensors import round_up
    from fp8gate.stages.conformance.sharded.check import check_sharded
    from fp8gate.stages.tools.bench.sharded_experts import time_sharded
    from fp8gate.stages.training.engines.rank_group import Ranks

    job, emulated = _job(args)
    device = job.subject.device.type
    # NCCL refuses two ranks on one GPU.
    collectives = "nccl" if device == "cuda" and args.ranks <= torch.cuda.device_count() else "gloo"
    with Ranks(args.ranks, device, seconds=args.timeout, collectives=collectives) as ranks:
        report = check_sharded(ranks, job)
        if report.verdict is Verdict.PASS and args.tokens:
            tokens, real = round_up(args.tokens, args.multiple), collectives == "nccl" and not emulated
            try:
                report.findings.extend(time_sharded(ranks, job, tokens, on_fp8_hardware=real))
            except CannotJudge as error:
                report.errors.append(f"the timing crashed: {error}")
    layer = job.layer
    note = (
        f"{layer.experts} experts of {layer.outputs} x {layer.inputs}, top {layer.top_k}, on {layer.ranks} "
        f"rank{'s' * (layer.ranks > 1)} over {collectives}{'' if job.backward else '; the forward pass only'}."
    )
    extra = {"layer": asdict(layer) | {"collectives": collectives, "backward": job.backward}}
    return publish(replace(report, extra=extra), job.subject, note)


def _job(args: argparse.Namespace) -> tuple["ShardedCheck", bool]:
    """And whether the target is known to be emulated."""
    from fp8gate.kernels.backends import Unsupported, open_backend
    from fp8gate.kernels.expert_parallel import refusal
    from fp8gate.stages.conformance.sharded.check import ShardedCheck
    from fp8gate.stages.conformance.sharded.shards import of_backend, of_function

    subject, layer = declared_by(args), _layer(args)
    if why := refusal(subject.recipe):
        raise CannotJudge(why)
    job = functools.partial(ShardedCheck, layer=layer, seed=args.seed, backward=not args.forward_only)
    if ":" in args.target:
        # Only the ranks import the user's code, which may need their process group.
        implementation = functools.partial(of_function, functools.partial(load_target, args.target))
        return job(implementation=implementation, subject=subject), False
    try:
        backend = open_backend(args.target, subject.recipe, subject.device)
    except Unsupported as error:
        raise CannotJudge(f"{error}{'' if 'unknown' not in str(error) else ', or give MODULE:FUNCTION'}") from error
    if layer.inputs % backend.multiple or layer.outputs % backend.multiple:
        raise CannotJudge(f"backend {backend.name} needs --inputs and --outputs that divide by {backend.multiple}")
    accumulations = {gemm: backend.accumulation(gemm) for gemm in GEMMS}
    subject = replace(subject, target=backend.name, recipe=backend.recipe, accumulations=accumulations)
    return job(implementation=functools.partial(of_backend, backend.name), subject=subject), backend.emulated


def _layer(args: argparse.Namespace) -> "Layer":
    from fp8gate.stages.conformance.sharded.cases import Layer

    experts = args.experts or EXPERTS_PER_RANK * args.ranks
    if experts % args.ranks:
        raise CannotJudge(f"--experts {experts} must divide by --ranks {args.ranks}")
    if args.top_k > experts:
        raise CannotJudge(f"--top-k {args.top_k} is more than the {experts} experts")
    if args.inputs % args.multiple or args.outputs % args.multiple:
        raise CannotJudge(f"--inputs and --outputs must divide by --multiple {args.multiple}")
    return Layer(ranks=args.ranks, experts=experts, top_k=args.top_k, inputs=args.inputs, outputs=args.outputs)
