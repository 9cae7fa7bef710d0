"""`fp8gate run`: the whole flow."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from fp8gate.pipelines.runtime import git
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

OWN_CONFIG = "fp8gate.yaml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, as in profile=commit recipes=[blockwise]"
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help=f"settings (default: {OWN_CONFIG}, if there is one)"
    )
    parser.add_argument("--repo", type=Path, default=Path(), metavar="DIR", help="the code to judge (default: here)")
    parser.add_argument("--commit", metavar="REV", help="judge this commit in a temporary checkout; this runs its code")
    parser.add_argument(
        "--once", action="store_true", help="repeat the verdict that this tree, config and environment already have"
    )


def run(args: argparse.Namespace) -> Report:
    from fp8gate.pipelines.cli.run_summary import print_summary
    from fp8gate.pipelines.launch import launch
    from fp8gate.pipelines.settings import load_config

    repo = args.repo.resolve()
    if not repo.is_dir():
        raise CannotJudge(f"--repo {args.repo} is not a folder")
    with ExitStack() as stack:
        if args.commit is None:
            directory, revision, out_of_bounds = repo, git.working_tree(repo), None
        else:
            revision, out_of_bounds = git.resolve(repo, args.commit), git.top_of(repo)
            directory = stack.enter_context(git.checkout(repo, revision))
        file = args.config
        if file is None and (directory / OWN_CONFIG).exists():
            file = directory / OWN_CONFIG
        elif file is not None and file.resolve().is_relative_to(repo):
            # A file that the commit holds is read as the commit has it.
            committed = directory / file.resolve().relative_to(repo)
            file = committed if committed.exists() else file
        config = load_config(args.overrides, file)
        report = launch(config, directory, revision, _command(args, revision), out_of_bounds, once=args.once)
    print_summary(report)
    return report


def _command(args: argparse.Namespace, revision: git.Revision) -> list[str]:
    """The same run, pinned to its commit unless the working tree differs from it."""
    pinned = None if revision.dirty else revision.commit
    options = {"--config": args.config, "--repo": None if args.repo == Path() else args.repo, "--commit": pinned}
    return ["fp8gate", "run", *args.overrides, *(f"{flag}={value}" for flag, value in options.items() if value)]
