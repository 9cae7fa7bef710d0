"""`fp8gate port`: a safetensors checkpoint in FP8 of one flavour."""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from fp8gate.conf.serving import CALIBRATION_TOKENS, MOST_TOKENS, Activations, Weights
from fp8gate.kernels.recipes import FLAVOURS
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Status

CALIBRATION_LENGTH = 512
SHOWN_PER_CHECK = 10
NEED_CALIBRATION = ("calibration_tokens", "sequence_length", "field", "device", "trust_remote_code")
NEED_BF16 = ("weights", "exclude", "calibrate", "activations", "kv_cache")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a model's folder, or one safetensors file")
    parser.add_argument("destination", type=Path, metavar="DESTINATION", help="a new folder, or NAME.safetensors")
    parser.add_argument("--to", required=True, choices=FLAVOURS, help="ocp for NVIDIA and MI350, fnuz for MI300")
    add = parser.add_argument_group("for a BF16 source").add_argument
    add("--weights", choices=get_args(Weights), help="what shares a scale (default: channel); a block is 128x128")
    add("--exclude", action="append", metavar="PATTERN", help="leave these layers in BF16 too; may be repeated")
    add("--calibrate", type=Path, metavar="DATA", help="your text or tokens, for static activation and KV-cache scales")
    add("--activations", choices=get_args(Activations), help="default: static if calibrated, except with blocks")
    add("--kv-cache", action=argparse.BooleanOptionalAction, help="write KV-cache scales (default: if calibrated)")
    add = parser.add_argument_group("for --calibrate").add_argument
    add("--calibration-tokens", type=int, metavar="N", help=f"default: {CALIBRATION_TOKENS}")
    add("--sequence-length", type=int, metavar="N", help=f"default: {CALIBRATION_LENGTH}")
    add("--field", metavar="NAME", help="of JSON Lines and Parquet (default: text)")
    add("--device", choices=("auto", "cpu", "cuda"), help="default: auto")
    add("--trust-remote-code", action="store_const", const=True, help="run the code that the model brings")


def run(args: argparse.Namespace) -> Report:
    _check(args)
    from fp8gate.pipelines.cli.port_report import Calibrating, Quantising, port
    from fp8gate.pipelines.runtime import terminal

    calibrating = args.calibrate and Calibrating(
        data=args.calibrate,
        field=args.field or "text",
        tokens=args.calibration_tokens or CALIBRATION_TOKENS,
        length=args.sequence_length or CALIBRATION_LENGTH,
        device=args.device or "auto",
        trust_remote_code=bool(args.trust_remote_code),
    )
    static = args.activations == "static" if args.activations else bool(calibrating) and args.weights != "block"
    kv_cache = bool(calibrating) and args.kv_cache is not False
    if calibrating and not (static or kv_cache):
        raise CannotJudge("with dynamic activations and no KV cache there is nothing to calibrate")
    asked = next((_flag(key) for key in NEED_BF16 if getattr(args, key) is not None), None)
    quantising = Quantising(args.weights or "channel", static, kv_cache, args.exclude or (), calibrating, asked)
    with _termination_as_interrupt():
        report = port(args.source, args.destination, args.to, quantising)
    for check in dict.fromkeys(each.check for each in report.findings):
        alike = [each for each in report.findings if each.check == check]
        terminal.print_findings(alike[:SHOWN_PER_CHECK])
        if len(alike) > SHOWN_PER_CHECK:
            terminal.console().print(f"... and {len(alike) - SHOWN_PER_CHECK} more tensors; --json lists them all")
    warned = any(each.status is Status.WARN for each in report.findings)
    terminal.print_verdict(report, f"wrote {args.destination}" + ", with warnings" * warned)
    return report


def _check(args: argparse.Namespace) -> None:
    for key in NEED_CALIBRATION:
        if getattr(args, key) is not None and not args.calibrate:
            raise CannotJudge(f"{_flag(key)} applies to calibration; add --calibrate DATA")
    if (args.activations == "static" or args.kv_cache) and not args.calibrate:
        raise CannotJudge("static activation and KV-cache scales come from your data; add --calibrate DATA")
    if args.activations == "static" and args.weights == "block":
        raise CannotJudge("block-scaled weights are served with dynamic activations only")
    for key in ("calibration_tokens", "sequence_length"):
        if getattr(args, key) is not None and not 1 <= getattr(args, key) <= MOST_TOKENS:
            raise CannotJudge(f"{_flag(key)} must be between 1 and {MOST_TOKENS:,}")
    if args.calibrate and not args.calibrate.exists():
        raise CannotJudge(f"--calibrate {args.calibrate} does not exist")


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """So that a job that is cancelled removes its draft too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
