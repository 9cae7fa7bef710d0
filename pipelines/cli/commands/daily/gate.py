"""`fp8gate gate`: exit by what MLflow holds for a commit."""

import argparse
import shlex
from pathlib import Path

from fp8gate.validation.findings import Report

DEFAULT_PROFILE = "release"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repo", type=Path, default=Path(), metavar="DIR", help="the folder (default: here)")
    parser.add_argument("--commit", metavar="REV", help="the commit (default: HEAD, which must be clean)")
    parser.add_argument("--profile", metavar="NAME", help=f"the profile to ask for (default: {DEFAULT_PROFILE})")
    parser.add_argument("--policy", type=Path, metavar="FILE", help="YAML that changes the profile's policy")


def run(args: argparse.Namespace) -> Report:
    from fp8gate.pipelines.runtime import git, terminal
    from fp8gate.pipelines.settings import load_policy
    from fp8gate.pipelines.tracking.history import find_evidence
    from fp8gate.validation.findings import Finding, Status
    from fp8gate.validation.gate.libraries import installed
    from fp8gate.validation.gate.next_run import overrides_for
    from fp8gate.validation.gate.policy import judge

    policy = load_policy(args.profile, args.policy, default=DEFAULT_PROFILE)
    revision = git.resolve(args.repo, "HEAD" if args.commit is None else args.commit)
    commit, tree = str(revision.commit), str(revision.tree)
    flows, usual = find_evidence(tree), load_policy(policy.profile, None, default=DEFAULT_PROFILE)
    own = [flow for flow in flows.values() if flow.is_for(revision.folder)]
    command = ["fp8gate", "run", *overrides_for(policy, usual, own), "--commit", commit[:12]]
    command += ["--repo", str(args.repo)] if args.repo != Path() else []
    report = judge(
        flows, policy, subject=commit[:10], command=shlex.join(command), here=installed(flows), folder=revision.folder
    )
    if args.commit is None and (here := git.working_tree(args.repo)).dirty:
        message = f"the working tree differs from HEAD ({here.changed[0]}); commit it, or ask about --commit HEAD"
        report.findings.append(Finding("gate", "clean", commit[:10], Status.INCONCLUSIVE, message))
    report.extra.update(commit=commit, tree=tree, folder=revision.folder, profile=policy.profile)
    terminal.print_findings(report.findings)
    terminal.print_verdict(report, f"({policy.profile} policy, {revision})")
    return report
