"""The flags that `bench step` and `plan` share: a decoder's sizes and its batch."""

import argparse
from dataclasses import fields, replace

from fp8gate.conf.decoder import DECODERS, Decoder
from fp8gate.pipelines.cli.number_flags import count
from fp8gate.validation.errors import CannotJudge

SIZES = tuple(each.name for each in fields(Decoder))


def add_arguments(parser: argparse.ArgumentParser, on_cpu: str = "") -> None:
    parser.add_argument("--model", choices=DECODERS, help=f"default: llama3-8b{on_cpu}")
    parser.add_argument("--shape", default="", metavar="KEY=N,...", help=f"change the model's {', '.join(SIZES)}")
    parser.add_argument("--batch", type=count, metavar="N", help="sequences in a GPU's micro-batch (default: 4)")
    parser.add_argument("--sequence", type=count, metavar="N", help="tokens in a sequence (default: 4096)")


def decoder(args: argparse.Namespace, default: str = "llama3-8b") -> Decoder:
    changes = {}
    for each in filter(None, map(str.strip, args.shape.split(","))):
        key, _, value = (part.strip() for part in each.partition("="))
        if key not in SIZES or key in changes or not value.isdecimal():
            raise CannotJudge(f"--shape takes KEY=N, once each for any of {', '.join(SIZES)}; got {each!r}")
        changes[key] = int(value)
    try:
        return replace(DECODERS[args.model or default], **changes)
    except ValueError as error:
        raise CannotJudge(f"--shape: {error}") from None
