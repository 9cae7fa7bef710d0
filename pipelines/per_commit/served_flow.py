"""The entry point of `fp8gate serve`'s deployments."""

import json
import os
from pathlib import Path
from typing import Any

from prefect import State, flow

from fp8gate.pipelines.flow import judge
from fp8gate.pipelines.per_commit.queue import Branch
from fp8gate.pipelines.prefect_records import state_of
from fp8gate.pipelines.target import Arguments
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

ENTRY_POINT = f"{__name__}.judge_commit"
SETTINGS = "FP8GATE_SERVE"
"""The environment variable with all but the commit. A request must not choose settings: they can name code to run."""


def environment_for(kind: str, branch: str, arguments: Arguments) -> dict[str, str]:
    """The user's `profile=` is for each commit's flows only."""
    arguments = arguments.overriding(profile=(arguments.value("profile") if kind == "commit" else None) or kind)
    settings = {"overrides": arguments.overrides, "config": arguments.config, "repo": arguments.repo}
    return {SETTINGS: json.dumps({"kind": kind, "branch": branch} | settings, default=str)}


@flow(name="fp8gate", persist_result=False)
def judge_commit(commit: str | int = "") -> State[Any]:
    """Judge a commit of the repository that is served; by default, the head of its branch."""

    def report() -> Report:
        if SETTINGS not in os.environ:
            raise CannotJudge("this flow is for `fp8gate serve`; deploy fp8gate.pipelines.flow.validate instead")
        served = json.loads(os.environ[SETTINGS])
        resolved = str(Branch(Path(served["repo"]), served["branch"]).resolve(str(commit)).commit)
        arguments = Arguments.of(served["overrides"], served["config"], served["repo"], resolved, True)
        return judge(arguments, f"{served['kind']} {resolved[:10]}")

    return state_of(report)
