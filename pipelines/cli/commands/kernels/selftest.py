"""`fp8gate selftest`: show that the checks can fail."""

import argparse

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--faults", nargs="*", metavar="NAME", help="inject only these (default: all)")
    parser.add_argument("--controls", type=int, metavar="N", help="healthy trials (default: each recipe and model)")
    parser.add_argument("--backend", default="emulated", metavar="NAME", help="default: emulated")
    parser.add_argument("--device", default="auto", choices=("auto", "cpu", "cuda"))
    parser.add_argument("--seed", type=int, default=0, help="of the faults' trials and the first controls")


def run(args: argparse.Namespace) -> Report:
    if not 0 <= (args.controls or 0) <= 100_000 or not 0 <= args.seed < 2**31:
        raise CannotJudge("--controls must be between 0 and 100,000, and --seed between 0 and 2^31 - 1")
    from fp8gate.pipelines.selftest import selftest

    report = selftest(args.faults, args.controls, backend=args.backend, device=args.device, seed=args.seed)
    _print(report)
    return report


def _print(report: Report) -> None:
    from rich import box
    from rich.table import Table

    from fp8gate.pipelines.runtime.terminal import console, print_findings, print_verdict

    ran = [each for each in report.findings if each.status is not Status.SKIPPED]
    faults, controls = ([each for each in ran if each.check == check] for check in ("fault", "control"))
    table = Table(
        "kind", "fault", "caught by", "after", "under attach", "25 dB rule", "5% loss rule", box=box.SIMPLE_HEAD
    )
    for fault in faults:
        table.add_row(*_row(fault))
    screen = console()
    if faults:
        screen.print(table, soft_wrap=False)
    print_findings(each for each in report.findings if each.status is not Status.PASS)
    caught, quiet = (sum(each.status is Status.PASS for each in group) for group in (faults, controls))
    screen.print(f"Caught {caught} of {len(faults)} faults; {_usual_rules(faults)}.")
    screen.print(f"{len(controls) - quiet} false alarms in {len(controls)} healthy trials; {_usual_rules(controls)}.")
    print_verdict(report)


def _row(fault: Finding) -> list[str]:
    seen = fault.details
    caught = fault.status is Status.PASS
    after = f"{seen['seconds']:.1f} s" + (f", step {seen['step']}" if seen["step"] else "")
    rules = [{True: "caught", False: "missed", None: "-"}[seen[rule]] for rule in ("decibel_rule", "loss_rule")]
    return [
        str(seen["kind"]),
        fault.subject,
        seen["caught_by"] if caught else "MISSED",
        after if caught else "",
        {None: "-", "": "missed"}.get(seen["under_attach"], seen["under_attach"]),
        *rules,
    ]


def _usual_rules(trials: list[Finding]) -> str:
    decibels, loss = (sum(bool(each.details[rule]) for each in trials) for rule in ("decibel_rule", "loss_rule"))
    return f"the 25 dB rule raised {decibels} alarms and the 5% loss rule {loss}"
