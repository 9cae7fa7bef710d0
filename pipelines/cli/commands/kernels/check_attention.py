"""`fp8gate check-attention`: the user's FP8 attention against bounds that follow from its recipe's formats."""

import argparse
from dataclasses import asdict, replace

from fp8gate.kernels.recipes import RECIPES
from fp8gate.pipelines.cli.kernel_flags import FIELD_FLAGS, declared_by, load_target
from fp8gate.pipelines.runtime import terminal
from fp8gate.validation.findings import Report

FIELDS = ("flavour", "forward_format", "gradient_format", "amax_floor", "margin")
"""Those of a recipe that the bounds depend on."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    signature = "called as f(q, k, v, causal=False) on [batch, heads, length, width]; k and v may have fewer heads"
    parser.add_argument("target", metavar="MODULE:FUNCTION", help=signature)
    parser.add_argument("--recipe", required=True, choices=RECIPES, help="the recipe whose formats the code uses")
    parser.add_argument("--forward-only", action="store_true", help="for a function without a backward pass")
    transforms = "for a function that multiplies, centres or rotates its inputs before it casts them"
    parser.add_argument("--transforms-inputs", action="store_true", help=transforms)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    parser.add_argument("--multiple", type=int, default=1, metavar="N", help="try only lengths that divide by N")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the test data (default: 0)")
    group = parser.add_argument_group("recipe fields, where the code differs from the named recipe")
    for field in FIELDS:
        group.add_argument(f"--{field.replace('_', '-')}", **FIELD_FLAGS[field])
    parser.set_defaults(accumulator=None, promote_every=None)


def run(args: argparse.Namespace) -> Report:
    from fp8gate.stages.conformance.attention.check import check_attention

    subject = declared_by(args)
    report = check_attention(
        load_target(args.target),
        subject,
        seed=args.seed,
        backward=not args.forward_only,
        transforms_inputs=args.transforms_inputs,
    )
    terminal.print_findings(report.findings)
    scope = f"{subject.target} as {subject.recipe.name} ({subject.recipe.flavour}) on {subject.device}"
    lengths = f", for lengths that divide by {subject.multiple}" * (subject.multiple > 1)
    terminal.print_verdict(report, scope + lengths + ", forward only" * args.forward_only)
    declared = {
        "target": subject.target,
        "device": str(subject.device),
        "recipe": asdict(subject.recipe),
        "multiple": subject.multiple,
        "backward": not args.forward_only,
        "transforms_inputs": args.transforms_inputs,
    }
    return replace(report, extra=report.extra | {"declared": declared})
