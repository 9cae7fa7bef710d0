"""`fp8gate inspect`: what is read from one log, with its spikes and divergence."""

import argparse

from fp8gate.pipelines.cli import log_flags
from fp8gate.pipelines.runtime import terminal
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a log file, a folder with one run, FILE#RUN or runs:/ID")
    log_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    from fp8gate.validation.compare.lone_run import inspect
    from fp8gate.validation.logs.log import listing

    log, *more = log_flags.read(args.path, args.metric)
    if more:
        names = listing(each.name for each in (log, *more))
        raise CannotJudge(f"{args.path} holds {len(more) + 1} runs; name one of {names}")
    inspection = inspect(log, args.metric)
    curve, axis = inspection.curve, log.axes[inspection.curve.metric]
    stored = {"metric": curve.metric, "steps": curve.steps.tolist(), "values": curve.values.tolist()}
    report = Report(inspection.findings, extra={"curve": stored})

    screen = terminal.console()
    screen.print(terminal.plain(f"{log.name}: {log.format}" + f", seed {log.seed}" * (log.seed is not None)))
    for name, each in log.curves.items():
        kind = {True: "held-out loss", False: "training loss", None: "series"}[log.losses.get(name)]
        ends = [f"{each.values[index]:.6g} at {log.axes[name]} {each.steps[index]}" for index in (0, -1)]
        points = f"{len(each.steps)} points from {ends[0]} to {ends[1]}" if len(each.steps) > 1 else ends[0]
        screen.print(terminal.plain(f"{'*' if each is curve else ' '} {name} ({kind}): {points}"))
    for name, reason in log.damaged.items():
        screen.print(terminal.plain(f"  {name} (unreadable): {reason}"))
    if log.others:
        screen.print(terminal.plain(f"  not read: {listing(log.others)}"))
    terminal.print_findings(report.findings)
    if args.plot:
        from fp8gate.validation.compare.plot import plot_run

        with log_flags.noting_errors(report):
            plot_run(curve, axis, terminal.plain(log.name), args.plot)
    terminal.print_verdict(report, f"stability of {curve.metric} in one run")
    return report
