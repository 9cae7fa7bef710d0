"""`fp8gate check-gemm`: the user's block-scaled GEMM against FP64."""

import argparse
from collections.abc import Iterator

from fp8gate.pipelines.cli.kernel_flags import add_declarations, declared_by, evidence_folder, load_target, publish
from fp8gate.validation.findings import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="MODULE:FUNCTION", help="called as function(a, a_descale, b, b_descale)")
    add_declarations(parser)


def run(args: argparse.Namespace) -> Report:
    from fp8gate.stages.conformance.alone.subjects import GemmSubject
    from fp8gate.stages.conformance.alone.suites import check_gemm

    declared = declared_by(args)
    subject = GemmSubject(function=load_target(args.target), **vars(declared))
    report = check_gemm(subject, seed=args.seed, evidence=evidence_folder())
    return publish(report, subject, *_observations(report))


def _observations(report: Report) -> Iterator[str]:
    from fp8gate.kernels.blackbox import Identified

    if seen := report.extra["accumulation"]:
        yield f"Observed: {Identified(**seen)}."
    if errors := report.extra["error_against_k"]:
        listing = ", ".join(f"{each['error']:.2f} at {each['k']}" for each in errors)
        yield f"RMS error against K, where 1 is an exact sum rounded to BF16: {listing}."
