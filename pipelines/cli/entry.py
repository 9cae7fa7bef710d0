"""The `fp8gate` command. Only the chosen command's module is imported, so `--help` answers at once."""

import argparse
import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from fp8gate import __version__
from fp8gate.pipelines.cli.command_list import COMMANDS, GROUPS
from fp8gate.validation.atomic_files import write_json
from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Verdict, is_report

EXIT_CODES = "exit codes: 0 pass, 1 fail, 2 could not judge, 3 inconclusive or no evidence"
INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CannotJudge(f"{message} (see `{self.prog} --help`)")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line; `args.run(args)` then gives a report, or None if the command judges nothing."""
    listing = "\n\n".join(
        "\n".join([f"{group.title}:", *(f"  {name:<17}{summary}" for name, summary in group.commands.items())])
        for group in GROUPS
    )
    top = Parser(
        prog="fp8gate",
        usage="fp8gate COMMAND [ARGUMENTS]",
        description=f"Is FP8 training correct, convergent, stable and faster?\n\n{listing}",
        epilog=EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"fp8gate {__version__}")
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    name = top.parse_args(argv[:1]).command
    group = COMMANDS[name]
    command = importlib.import_module(f"fp8gate.pipelines.cli.commands.{group.folder}.{name.replace('-', '_')}")
    parser = Parser(prog=f"fp8gate {name}", description=group.commands[name], epilog=EXIT_CODES, allow_abbrev=False)
    # A benchmark's flags depend on the word after `bench`.
    command.add_arguments(parser, *(argv[1:2] if name == "bench" else ()))
    if name not in ("ui", "serve", "waive", "approve", "prune"):
        parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    parser.set_defaults(run=command.run, json=None)
    return parser.parse_intermixed_args(argv[1:])


def main(argv: Sequence[str] | None = None) -> int:
    destination = None
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        if args.json:
            _require_no_input(args)
            # An earlier report at this path must not outlive a command that is killed.
            write_json(args.json, Report([], ["the command did not finish"]).to_json())
            destination = args.json
        report = args.run(args)
        if report is None:
            return 0
        if destination:
            write_json(destination, report.to_json())
        return int(report.verdict.exit_code)
    except KeyboardInterrupt:
        print("fp8gate: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        # Left to Python, a crash would exit with 1, which means that a check failed.
        return _refuse(error, destination)


def _require_no_input(args: argparse.Namespace) -> None:
    """`--json` must not overwrite a file that the command is to read."""
    values = [value for key, value in vars(args).items() if key != "json"]
    for each in (one for value in values for one in (value if isinstance(value, list) else [value])):
        if isinstance(each, str | Path):
            with contextlib.suppress(OSError, ValueError):
                if args.json.is_file() and args.json.samefile(str(each).rpartition("#")[0] or each):
                    raise CannotJudge(f"--json would overwrite the input {each}; choose another file")
    source = getattr(args, "source", None)
    inside = isinstance(source, Path) and args.json.parent.resolve().is_relative_to(source.resolve())
    if inside and args.json.is_file() and not is_report(args.json):
        raise CannotJudge(f"--json would overwrite {args.json.name} in {source}; choose another file")


def _refuse(error: Exception, destination: Path | None) -> int:
    if os.environ.get("FP8GATE_DEBUG"):
        print(redact("".join(traceback.format_exception(error))), file=sys.stderr)
    if isinstance(error, CannotJudge | OSError):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {error} (FP8GATE_DEBUG=1 shows the traceback)"
    cause = redact(" ".join(cause.split()))
    print(f"fp8gate: {cause}", file=sys.stderr)
    if destination:
        with contextlib.suppress(OSError):
            write_json(destination, Report([], [cause]).to_json())
    return Verdict.ERROR.exit_code
