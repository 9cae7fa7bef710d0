"""`fp8gate init`: write a repository's settings, and try them."""

import argparse
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fp8gate.conf.schema import OWN_CONFIG
from fp8gate.pipelines.target import Arguments
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Verdict

AGAIN = "run `fp8gate init` again to try it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings to write, as in model.width=128")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--model", metavar="MODULE.NAME", help="the function or class that builds your model")
    what.add_argument("--command", metavar="LINE", help="what starts your trainer, as in 'python train.py --batch 8'")
    parser.add_argument("--repo", type=Path, default=Path(), metavar="DIR", help="the code to set up (default: here)")


def run(args: argparse.Namespace) -> Report:
    from fp8gate.pipelines.cli.run_summary import TUNE, calls_for_tuning
    from fp8gate.pipelines.launch import launch
    from fp8gate.pipelines.runtime.terminal import console, plain, print_findings, print_verdict

    def call_flow(parameters: dict[str, Any]) -> None:
        from fp8gate.pipelines.init import try_settings

        try_settings(**parameters)

    file, screen = args.repo / OWN_CONFIG, console()
    if not args.repo.is_dir():
        raise CannotJudge(f"--repo {args.repo} is not a folder")
    if not (file.exists() or file.is_symlink()):
        _write(file, args)
    elif args.overrides or args.model or args.command:
        raise CannotJudge(f"{file} exists, and is never overwritten; edit it and {AGAIN}, or delete it first")
    else:
        screen.print(plain(f"Trying {file}, which is left as it is"))
    report = launch(Arguments(repo=args.repo), call_flow)
    report.extra["config_file"] = str(file)
    print_findings(report.findings)
    print_verdict(report, "(of the set-up, on one short arm; no evidence was recorded)")
    if report.verdict is Verdict.PASS:
        command = shlex.join(["fp8gate", *Arguments(repo=args.repo).command()])
        screen.print(plain(f"Next: commit {file}, and judge the commit with `{command}`"))
    elif calls_for_tuning(report) and not report.errors:
        screen.print(TUNE)
    else:
        screen.print(f"Mend that, and {AGAIN}")
    return report


def _write(file: Path, args: argparse.Namespace) -> None:
    """Settings that are not valid are not written. Those that only lack something are, for the user to fill in."""
    from fp8gate.pipelines.runtime.terminal import console, plain
    from fp8gate.pipelines.settings import load_config, options
    from fp8gate.stages.tools.first_config.draft import draft_for, render
    from fp8gate.validation.atomic_files import write_text

    draft = draft_for(args.repo, options("recipe"), args.command, args.model)
    settings = _with_overrides(draft.settings, args.overrides)
    model = settings.get("model")
    unset = [f"model.{key}" for key, value in model.items() if value == "???"] if isinstance(model, dict) else []
    text = render(settings)
    with tempfile.TemporaryDirectory() as folder:
        write_text(trial := Path(folder, OWN_CONFIG), text)
        load_config([f"{key}=0" for key in unset], trial)
    write_text(file, text)
    console().print(plain(f"Wrote {file} for {draft.about}"))
    if unset:
        raise CannotJudge(f"the model needs arguments: replace the ??? of {', '.join(unset)} in {file}, and {AGAIN}")
    if draft.missing:
        raise CannotJudge(
            f"no such option was found in the trainer: {'; '.join(draft.missing)}. Add it, or put the trainer's own "
            f"name for it in {file}, and {AGAIN}"
        )


def _with_overrides(settings: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A group that also has keys, as in `data=text data.path=FILE`, becomes that section's `kind`."""
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if wrong := [each for each in overrides if "=" not in each.strip("=")]:
        raise CannotJudge(f"expected KEY=VALUE, got {wrong[0]!r}; give a trainer's command line with --command 'LINE'")
    pairs = dict(each.lstrip("+").split("=", 1) for each in overrides)
    sections = {key.partition(".")[0] for key in pairs if "." in key} | (set(settings) & {"engine"})
    dotted = [f"{key}{'.kind' * (key in sections)}={value}" for key, value in pairs.items()]
    try:
        merged = OmegaConf.to_container(OmegaConf.merge(settings, OmegaConf.from_dotlist(dotted)))
    except (OmegaConfBaseException, yaml.YAMLError, TypeError) as error:
        raise CannotJudge(f"cannot read the settings {' '.join(overrides)}: {error}") from error
    assert isinstance(merged, dict)
    return {str(key): value for key, value in merged.items()}
