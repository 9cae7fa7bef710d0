"""What `check-gemm`, `check-linear` and `replay` share: the user's code, what is declared about it, and the output."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fp8gate.kernels.recipes import (
    FLAVOURS,
    GEMMS,
    NAMED,
    OPERAND_FIELDS,
    PRECISIONS,
    RECIPES,
    SCALE_RULES,
    Cast,
    recipe_named,
)
from fp8gate.pipelines.runtime import terminal
from fp8gate.pipelines.runtime.home import home, make_home
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

if TYPE_CHECKING:
    import torch

    from fp8gate.stages.conformance.alone.subjects import Subject

LARGEST_MULTIPLE = 512
"""Beyond it, the smallest cases would take minutes."""
FIELD_FLAGS: dict[str, dict[str, Any]] = {
    "flavour": {"choices": FLAVOURS, "help": "the FP8 formats' flavour"},
    "forward_format": {"choices": ("e4m3", "e5m2"), "help": "of inputs and weights"},
    "gradient_format": {"choices": ("e4m3", "e5m2"), "help": "of gradients"},
    "block_rows": {"type": int, "metavar": "N", "help": "rows of an input or gradient that share a scale; 0 is all"},
    "weight_block_rows": {"type": int, "metavar": "N", "help": "the same for weights"},
    "block_k": {"type": int, "metavar": "N", "help": "elements along K that share a scale; 0 is all"},
    "scale_rule": {"choices": SCALE_RULES, "help": "how a scale is rounded"},
    "amax_floor": {"type": float, "metavar": "X", "help": "the least amax that a scale is computed from"},
    "history": {"type": int, "metavar": "N", "help": "amaxes that delayed scaling keeps; 0 takes the tensor's own"},
    "margin": {"type": int, "metavar": "N", "help": "delayed scaling divides its scale by 2^N"},
    "fast_fprop": {"action": argparse.BooleanOptionalAction, "help": "whether fprop's sum is never promoted"},
}


def add_declarations(parser: argparse.ArgumentParser, *, per_gemm: bool = False) -> None:
    """Only a whole layer can be held to a recipe that treats its GEMMs differently."""
    names = NAMED if per_gemm else RECIPES
    parser.add_argument("--recipe", required=True, choices=names, help="the recipe that the code implements")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    parser.add_argument(
        "--accumulator",
        metavar="MODEL",
        help="fp32, hopper, ada, blackwell or cdna3 (default: the GPU's own, or fp32 on a CPU)",
    )
    parser.add_argument(
        "--promote-every",
        type=int,
        metavar="N",
        help="products after which a tensor-core sum moves to FP32; 0 is never (default: 128, but see --fast-fprop)",
    )
    parser.add_argument("--multiple", type=int, default=1, metavar="N", help="try only sides that divide by N")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the test data (default: 0)")
    group = parser.add_argument_group("recipe fields, where the code differs from the named recipe")
    for field, options in FIELD_FLAGS.items():
        group.add_argument(f"--{field.replace('_', '-')}", **options)
    for gemm in GEMMS if per_gemm else ():
        choices = PRECISIONS[:2] if gemm == "fprop" else PRECISIONS
        group.add_argument(f"--{gemm}", choices=choices, help="what this GEMM multiplies")
    for field in OPERAND_FIELDS if per_gemm else ():
        text = "this operand's own format, block_rows, block_k or scale_rule"
        group.add_argument(f"--{field.replace('_', '-')}", type=_cast, metavar="KEY=VALUE,...", help=text)


def _cast(text: str) -> Cast:
    try:
        pairs = dict(part.split("=") for part in text.split(","))
        fields: dict[str, Any] = {key: int(value) if "block" in key else value for key, value in pairs.items()}
        return Cast(**fields)
    except (TypeError, ValueError) as error:
        cure = "name format, block_rows, block_k or scale_rule, as in format=e5m2,block_rows=0"
        raise argparse.ArgumentTypeError(f"cannot read {text!r}; {cure}") from error


def declared_by(args: argparse.Namespace) -> "Subject":
    from fp8gate.kernels.accumulators import Accumulation
    from fp8gate.kernels.backends.base import CUBLAS_PROMOTION, accumulator_of
    from fp8gate.stages.conformance.alone.subjects import Subject

    if not 1 <= args.multiple <= LARGEST_MULTIPLE or args.multiple & (args.multiple - 1):
        raise CannotJudge(f"--multiple must be a power of two up to {LARGEST_MULTIPLE}, got {args.multiple}")
    if not 0 <= args.seed < 2**63:
        raise CannotJudge(f"--seed must be from 0 to 2^63 - 1, got {args.seed}")
    device = device_named(args.device)
    model = args.accumulator or accumulator_of(device)
    if model == "fp32" and args.promote_every is not None:
        raise CannotJudge("--promote-every describes tensor cores: name them too, as in --accumulator hopper")
    interval = CUBLAS_PROMOTION if args.promote_every is None else args.promote_every
    keys = (*FIELD_FLAGS, *GEMMS, *OPERAND_FIELDS)
    changes = {key: value for key in keys if (value := getattr(args, key, None)) is not None}
    try:
        recipe = recipe_named(args.recipe, **changes)
        promoted = Accumulation(model, interval or None) if model != "fp32" else Accumulation()
    except ValueError as error:
        raise CannotJudge(str(error)) from error
    accumulations = {gemm: Accumulation(model) if recipe.fast_accumulation(gemm) else promoted for gemm in GEMMS}
    return Subject(
        target=args.target, recipe=recipe, device=device, accumulations=accumulations, multiple=args.multiple
    )


def device_named(name: str | None) -> "torch.device":
    import torch

    gpus = torch.cuda.device_count()
    if name is None:
        name = "cuda" if gpus else "cpu"
    known = ["cpu", *["cuda"][:gpus], *(f"cuda:{index}" for index in range(gpus))]
    if name not in known:
        raise CannotJudge(f"there is no device {name!r} here; pass --device with one of {', '.join(known)}")
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)
    return torch.device(name)


def load_target(target: str) -> Callable[..., Any]:
    """Import MODULE:NAME, looking in the working directory first, as `python -m` does."""
    from fp8gate.stages.training.import_target import load

    module, _, name = target.partition(":")
    if not (module and name):
        raise CannotJudge(f"expected MODULE:NAME, such as my_kernels:gemm; got {target!r}")
    if module.endswith(".py") or "/" in module:
        raise CannotJudge(f"name a module, such as {Path(module).stem}:{name}, in the working directory or PYTHONPATH")
    found = load(target, target)
    if not callable(found):
        raise CannotJudge(f"{target} is a {type(found).__name__}, which cannot be called")
    loaded: Callable[..., Any] = found
    return loaded


def evidence_folder() -> Path:
    # A home that cannot be written matters only once there is a failure to save, and its finding then says so.
    with contextlib.suppress(CannotJudge):
        make_home()
    return home() / "evidence"


def publish(report: Report, subject: "Subject", *notes: str) -> Report:
    """Print a report, and add to it what it was judged against."""
    terminal.print_findings(report.findings)
    for note in notes:
        terminal.console().print(note)
    by_kind: dict[str, list[str]] = {}
    for gemm, accumulation in subject.accumulations.items():
        by_kind.setdefault(str(accumulation), []).append(gemm)
    sums = "; ".join(kind if len(by_kind) == 1 else f"{kind} in {' and '.join(in_)}" for kind, in_ in by_kind.items())
    scope = f"{subject.target} as {subject.recipe.name} ({subject.recipe.flavour}) on {subject.device}"
    sides = f", for sides that divide by {subject.multiple}" if subject.multiple > 1 else ""
    terminal.print_verdict(report, f"{scope}{sides}; declared accumulator: {sums}")
    declared = {
        "target": subject.target,
        "device": str(subject.device),
        "recipe": asdict(subject.recipe),
        "accumulations": {gemm: asdict(each) for gemm, each in subject.accumulations.items()},
        "multiple": subject.multiple,
    }
    return replace(report, extra=report.extra | {"declared": declared})
