"""`fp8gate check-linear`: the user's FP8 linear layer against its recipe."""

import argparse

from fp8gate.pipelines.cli.kernel_flags import add_declarations, declared_by, evidence_folder, load_target, publish
from fp8gate.validation.findings import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="MODULE:CLASS", help="built as cls(in_features, out_features, bias=False)")
    add_declarations(parser, per_gemm=True)


def run(args: argparse.Namespace) -> Report:
    from fp8gate.stages.conformance.alone.subjects import layer_of_class
    from fp8gate.stages.conformance.alone.suites import check_layer

    declared = declared_by(args)
    subject = layer_of_class(load_target(args.target), declared)
    return publish(check_layer(subject, seed=args.seed, evidence=evidence_folder()), subject)
