"""`fp8gate tune`: what should I ship?"""

import argparse
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fp8gate.conf.schema import OWN_CONFIG
from fp8gate.pipelines.target import Arguments
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

ROWS = 12
STANDINGS = ("confirmed", "passes", "undecided", "fails", "not tested")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, as for `run`")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help=f"settings (default: {OWN_CONFIG}, if there is one)"
    )
    parser.add_argument("--repo", type=Path, default=Path(), metavar="DIR", help="the code to run (default: here)")
    parser.add_argument(
        "--budget", type=int, metavar="RUNS", help="the most that the search may train, in whole runs (default: 100)"
    )


def run(args: argparse.Namespace) -> Report:
    from fp8gate.pipelines.launch import launch

    if args.budget is not None and args.budget < 1:
        raise CannotJudge(f"--budget must be a number of runs, at least 1; got {args.budget}")

    def call_flow(parameters: dict[str, Any]) -> None:
        from fp8gate.pipelines.tune import tune

        tune(**parameters, **{"budget": args.budget} if args.budget else {})

    arguments = Arguments.of(args.overrides, args.config, args.repo, None, False)
    print_advice(report := launch(arguments, call_flow), arguments)
    return report


def print_advice(report: Report, arguments: Arguments) -> None:
    from rich.table import Table
    from rich.text import Text

    from fp8gate.pipelines.runtime.terminal import console, plain, print_findings, print_verdict

    screen, extra = console(), report.extra
    if candidates := extra.get("candidates"):
        shown = sorted(candidates, key=lambda each: STANDINGS.index(each["standing"]))[:ROWS]
        rows = [_row(each, timed=extra["ranked_by"] == "speed") for each in candidates if each in shown]
        table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False)
        for column in rows[0]:
            table.add_column(Text(column), overflow="fold")
        for row in rows:
            table.add_row(*(Text(plain(cell)) for cell in row.values()))
        screen.print("", table, sep="\n", soft_wrap=False)
        more = f"{len(candidates) - ROWS} more choices are in --json. " * (len(candidates) > ROWS)
        spent = f"The search trained {extra['spent']:.3g} of its {extra['budget']} runs"
        screen.print(f"\n{more}{spent}; with the confirmation, that took {extra['device_hours']:.2g} device-hours.")
    print_findings(report.findings)
    if values := extra.get("values"):
        screen.print(
            plain(f"\nPut these lines in {arguments.config or OWN_CONFIG}, and commit it:\n\n{_as_yaml(values)}")
        )
        own = dict(each.split("=", 1) for each in extra["settings"])
        if others := [each for each in arguments.overrides if each.partition("=")[0] not in own]:
            screen.print(plain(f"They were confirmed with these settings, so put those in too: {shlex.join(others)}\n"))
        command = shlex.join(["fp8gate", *arguments.overriding(**own).command()])
        screen.print(plain(f"Or judge this commit with them, unless it has already failed:\n\n{command}\n"))
    print_verdict(report, "(of the search, which records no evidence)")


def _row(candidate: Mapping[str, Any], *, timed: bool) -> dict[str, str]:
    first, share = candidate["first_gap"], candidate["fp8_share"]
    row = {
        "recipe": candidate["recipe"],
        "also in BF16": candidate["in_bf16"] or "-",
        "FP8 share": "-" if share is None else f"{share:.0%}",
        "loss gap, % [99% bounds]": _interval(candidate["gap"], "+.2f", "-" if first is None else f"{first:+.2f} n=1"),
    }
    if timed:
        row["speed-up"] = _interval(candidate["speedup"], ".2f")
        row["at equal quality"] = _interval(candidate["net_speedup"], ".2f")
    return row | {"result": candidate["standing"]}


def _interval(values: Sequence[float] | None, style: str, otherwise: str = "-") -> str:
    return f"{values[0]:{style}} [{values[1]:{style}}, {values[2]:{style}}]" if values else otherwise


def _as_yaml(values: Mapping[str, Any]) -> str:
    import yaml

    nested: dict[str, Any] = {}
    for dotted, value in values.items():
        *sections, key = dotted.split(".")
        section = nested
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return yaml.safe_dump(nested, default_flow_style=None, sort_keys=False, width=110, allow_unicode=True)
