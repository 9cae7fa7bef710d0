"""`fp8gate replay`: one saved failing case, run again."""

import argparse
from dataclasses import replace
from pathlib import Path

from fp8gate.pipelines.cli.kernel_flags import device_named, load_target, publish
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a case that a failed check saved")
    # The file names its target too, but a data file must not choose what code is run.
    parser.add_argument("target", metavar="TARGET", help="a backend, MODULE:CLASS or MODULE:FUNCTION")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the kind that the case failed on)")


def run(args: argparse.Namespace) -> Report:
    from fp8gate.kernels.backends import Unsupported, open_backend
    from fp8gate.stages.conformance.alone.gemm_cases import GemmCase
    from fp8gate.stages.conformance.alone.saved_cases import load
    from fp8gate.stages.conformance.alone.subjects import GemmSubject, Subject, layer_of_backend, layer_of_class
    from fp8gate.stages.conformance.alone.suites import replay

    saved = load(args.file)
    declared = replace(
        saved.declared, target=args.target, device=device_named(args.device or saved.declared.device.type)
    )
    subject: Subject
    if ":" in args.target:
        code = load_target(args.target)
        is_gemm = isinstance(saved.case, GemmCase)
        subject = GemmSubject(function=code, **vars(declared)) if is_gemm else layer_of_class(code, declared)
        return publish(replay(saved.case, subject), subject)
    try:
        backend = open_backend(args.target, declared.recipe, declared.device)
    except Unsupported as error:
        raise CannotJudge(str(error)) from error
    subject = layer_of_backend(backend)
    return publish(replay(saved.case, subject, backend), subject)
