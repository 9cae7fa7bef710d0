"""`fp8gate doctor`: what this machine can run, and the cure for what it cannot."""

import argparse
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from fp8gate.kernels.recipes import FLAVOURS, RECIPES
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--flavour", choices=FLAVOURS, default=FLAVOURS[0], help="default: ocp; MI300 needs fnuz")


def run(args: argparse.Namespace) -> Report:
    from fp8gate.pipelines.doctor import diagnosis
    from fp8gate.pipelines.doctor.backend_trials import LIBRARIES, try_backend
    from fp8gate.pipelines.workers.local import default_count
    from fp8gate.validation.credentials import redact

    with ThreadPoolExecutor(default_count("cpu")) as pool:
        trials = dict(zip(LIBRARIES, pool.map(lambda name: try_backend(name, args.flavour), LIBRARIES), strict=True))
    plainest = trials["emulated"]
    errors = [] if plainest.hardware else [redact(f"torch does not load: {plainest.problem}; reinstall it")]
    findings = [*diagnosis.backend_findings(trials), *diagnosis.cudnn_findings(trials["te"])]
    findings += diagnosis.version_findings(plainest.versions)
    for check in (diagnosis.check_home, diagnosis.check_mlflow, diagnosis.check_git):
        try:
            findings.append(check())
        except CannotJudge as error:
            errors.append(str(error))
    report = Report(findings, errors, {"hardware": plainest.hardware, "versions": plainest.versions})
    _print(report, list(LIBRARIES))
    return report


def _print(report: Report, backends: list[str]) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    from fp8gate.pipelines.runtime.terminal import COLOURS, console, plain, print_findings, print_verdict

    screen, table = console(), Table("backend", *RECIPES, box=box.SIMPLE_HEAD, pad_edge=False)
    if hardware := report.extra["hardware"]:
        versions = ", ".join(f"{name} {version}" for name, version in report.extra["versions"].items())
        screen.print(plain(f"{hardware['name']} ({hardware['architecture']}); {versions}"))
    obstacles: dict[tuple[str, str], list[str]] = defaultdict(list)
    for backend in backends:
        own = [each for each in report.findings if each.check == backend]
        table.add_row(backend, *(Text(each.details["state"], style=COLOURS[each.status]) for each in own))
        for each in own:
            if each.status is not Status.PASS:
                obstacles[backend, each.message].append(each.subject)
    screen.print(table, soft_wrap=False)
    for (backend, message), recipes in obstacles.items():
        which = "" if len(recipes) == len(RECIPES) else f", {', '.join(recipes)}"
        screen.print(plain(f"{backend}{which}: {message}"))
    screen.print()
    print_findings(each for each in report.findings if each.check == "machine")
    print_verdict(report, "(of this machine's set-up; no training was judged)")
