"""`fp8gate diff`: two flows side by side."""

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report

if TYPE_CHECKING:
    from fp8gate.validation.report.diff import Change

LAYERS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the earlier flow: a --json file, an MLflow run ID or a commit")
    parser.add_argument("b", metavar="B", help="the later flow, whose verdict gives the exit code")
    parser.add_argument("--repo", type=Path, default=Path(), metavar="DIR", help="the repository (default: here)")
    parser.add_argument("--profile", metavar="NAME", help="of a commit's flows, take the latest of this profile")


def run(args: argparse.Namespace) -> Report:
    from fp8gate.pipelines.runtime import terminal
    from fp8gate.validation.pairs import EVALUATIONS, METRIC
    from fp8gate.validation.report import Outcome, diff

    if args.json and any(args.json.resolve() == Path(name).resolve() for name in (args.a, args.b)):
        raise CannotJudge(f"--json {args.json} is also an input; name another file")
    a, b = (_load(name, args.repo, args.profile) for name in (args.a, args.b))
    settings, layers = diff.changed_settings(a, b), diff.changed_layers(a, b)
    metrics = [each.check for each in (*a.findings, *b.findings) if each.check.startswith(METRIC)]
    pairs = diff.paired_findings(a, b, [*EVALUATIONS, *metrics, "speed"])
    screen = terminal.console()
    for side, report in (("A", a), ("B", b)):
        outcome = Outcome(report)
        screen.print(terminal.plain(f"{side}: {report.verdict.upper()}, {outcome.source}; {outcome.scope}"))
    rows = [(each.key, _setting(each.a), _setting(each.b)) for each in settings]
    _print(("setting", "A", "B"), rows, "The commit, config, versions and hardware are the same.")
    _print(("check", "A", "B", "B - A"), [_check_row(*pair) for pair in pairs], "No check changed its status.")
    moved = [_layer_row(name, each) for name, own in layers.items() for each in own[:LAYERS_SHOWN] if each.a != each.b]
    unmoved = "No layer's error changed." if layers else "The flows share no probed recipe, so no layers are compared."
    _print(("layer error, largest changes", "A", "B", "B - A"), moved, unmoved)
    terminal.print_verdict(b, "(that of B)")
    extra = {
        "settings": [asdict(each) for each in settings],
        "checks": [{"a": old and asdict(old), "b": new and asdict(new)} for old, new in pairs],
        "layers": {name: [asdict(each) for each in own] for name, own in layers.items()},
    }
    return Report(b.findings, b.errors, extra)


def _load(name: str, repo: Path, profile: str | None) -> Report:
    from fp8gate.pipelines.tracking import history
    from fp8gate.validation.credentials import redacted

    if Path(name).is_file():
        text = Path(name).read_bytes()
    elif name.endswith(".json"):
        raise CannotJudge(f"there is no file {name}")
    else:
        text = history.read_report(history.flow_named(name, repo, profile))
    try:
        stored = redacted(json.loads(text))
        if not all(isinstance(stored[key], dict) for key in ("config", "setup")):
            raise TypeError
        return Report.from_json(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise CannotJudge(f"{name} is not the report of a finished `fp8gate run`") from error


def _setting(value: object) -> str:
    text = "-" if value is None else value if isinstance(value, str) else json.dumps(value)
    is_digest = re.fullmatch(r"[0-9a-f]{40,}", text)
    return text[:10] if is_digest else text


def _check_row(a: Finding | None, b: Finding | None) -> tuple[str, ...]:
    from fp8gate.validation.report.outcome import interval

    def cell(finding: Finding | None) -> str:
        if finding is None:
            return "not run"
        figure = "" if finding.value is None else interval(finding, ".3g") + " "
        return figure + ("emulated" if finding.details.get("emulated") else finding.status)

    either = a or b
    assert either
    name = f"{either.subject} {either.stage}/{either.check}"
    return name, cell(a), cell(b), _change(a.value if a else None, b.value if b else None)


def _layer_row(recipe: str, change: "Change") -> tuple[str, ...]:
    sides = ("-" if each is None else f"{each:.3g}" for each in (change.a, change.b))
    return f"{recipe} {change.key}", *sides, _change(change.a, change.b)


def _change(a: float | None, b: float | None) -> str:
    return "" if a is None or b is None else f"{b - a:+.3g}"


def _print(columns: Sequence[str], rows: Iterable[Sequence[str]], otherwise: str) -> None:
    from rich import box
    from rich.table import Column, Table

    from fp8gate.pipelines.runtime.terminal import console, plain

    table = Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table if table.row_count else otherwise, soft_wrap=False)
