"""`fp8gate prune`: free disk space in the home, and keep all evidence."""

import argparse
import math

from fp8gate.validation.errors import CannotJudge

DAY_SECONDS = 86_400
GB = 10**9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--older-than", type=_amount, metavar="DAYS", help="remove what has not been used for this many days")
    add("--max-gb", type=_amount, metavar="GB", help="remove the least recently used until the home is this small")
    add("--dry-run", action="store_true", help="list what would be removed")


def run(args: argparse.Namespace) -> None:
    from fp8gate.pipelines.runtime import housekeeping, terminal
    from fp8gate.pipelines.runtime.home import home

    if not (folder := home()).is_dir():
        raise CannotJudge(f"{folder} does not exist; set FP8GATE_HOME to the home that is to be pruned")
    seconds = None if args.older_than is None else args.older_than * DAY_SECONDS
    most = None if args.max_gb is None else round(args.max_gb * GB)
    removed, size = housekeeping.prune(folder, most_seconds=seconds, most_bytes=most, dry_run=args.dry_run)
    lines = [f"{entry.size / GB:9.3f} GB  {entry.path.relative_to(folder)}" for entry in removed if args.dry_run]
    freed = f"{len(removed)} entries with {sum(entry.size for entry in removed) / GB:.3f} GB"
    lines.append(f"{'Would remove' if args.dry_run else 'Removed'} {freed}, leaving {size / GB:.3f} GB in {folder}")
    if most is not None and size > most:
        lines.append("That is still over --max-gb: the rest is evidence and other files, which are never removed")
    if seconds is None and most is None:
        lines.append("Only killed flows' leftovers were looked for; add --older-than or --max-gb for more")
    for line in lines:
        terminal.console().print(terminal.plain(line))


def _amount(text: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < 1e12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a plain number from 0 up, such as 30")
    return amount
