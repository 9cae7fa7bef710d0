"""Reading back the flows that MLflow holds, and recording what people decide about them."""

import getpass
import json
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.runtime.home import home
from fp8gate.pipelines.tracking import long_tags, outbox
from fp8gate.pipelines.tracking.tracker import (
    EVIDENCE_TAG,
    REPORT,
    TREE_TAG,
    TRIAL_TAG,
    TRIED_TAG,
    VERDICT_TAG,
    as_tag,
    experiment_id,
    metric_key,
    open_client,
    reaching_mlflow,
    set_tags,
    store_exists,
)
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Verdict
from fp8gate.validation.gate.evidence import DECISIONS, Decision, Evidence
from fp8gate.validation.pairs import EVALUATIONS
from fp8gate.validation.report import PastFlow
from fp8gate.validation.stage_names import CONVERGENCE, THROUGHPUT

RUN_ID = re.compile(r"[0-9a-f]{32}")
PAGE = 100
TREND_FLOWS = 30
LONGEST_REASON = 2000


@dataclass(frozen=True)
class Recorded:
    run_id: str
    evidence: Evidence
    started: float
    """Seconds since 1970."""
    metrics: Mapping[str, float]
    deleted: bool

    def measured(self, subject: str, stage: str, check: str, detail: str | None = None) -> float | None:
        """A finding's value, or one of its details."""
        return self.metrics.get(metric_key("/".join(filter(None, (subject, stage, check, detail)))))


def flows(tags: Mapping[str, str | None], *, oldest_first: bool = False) -> Iterator[Recorded]:
    """The flows with these tags, finished or not, newest first. None stands for any value."""
    return _search({EVIDENCE_TAG: None, **tags}, _recorded, oldest_first=oldest_first)


def tried(trial: str) -> Iterator[Recorded]:
    """The finished flows of a trial that left no evidence. Only their seeds and looks are on record."""

    def read(run: Any) -> Recorded:
        return _with_evidence(run, Evidence.from_json(long_tags.read(TRIED_TAG, run.data.tags)))

    return _search({TRIED_TAG: None, TRIAL_TAG: trial}, read, oldest_first=True)


def _search(
    tags: Mapping[str, str | None], read: Callable[[Any], Recorded], *, oldest_first: bool
) -> Iterator[Recorded]:
    if not store_exists():
        return
    client, token = open_client(), None
    from mlflow.entities import ViewType

    if any("'" in value for value in tags.values() if value):
        raise CannotJudge(f"cannot search MLflow for a name with a quote in it: {list(tags.values())}")
    query = " and ".join(f"tags.`{key}` {'=' if value else '!='} '{value or ''}'" for key, value in tags.items())
    order = [f"attributes.start_time {'ASC' if oldest_first else 'DESC'}"]
    while True:
        with reaching_mlflow():
            page = client.search_runs([experiment_id(client)], query, ViewType.ALL, PAGE, order, token)
            recorded = [read(run) for run in page]
        yield from recorded
        if not (token := page.token):
            return


def find_evidence(tree: str) -> dict[str, Evidence]:
    """The flows of a git tree by run ID, newest first. One that was deleted in MLflow counts only if it failed."""
    found = flows({TREE_TAG: tree})
    return {each.run_id: each.evidence for each in found if not each.deleted or each.evidence.verdict == Verdict.FAIL}


def flow_named(name: str, repo: Path, profile: str | None) -> str:
    """The ID of a run. A commit stands for the latest finished flow of its clean tree."""
    if RUN_ID.fullmatch(name):
        return name
    try:
        revision = git.resolve(repo, name)
    except CannotJudge as error:
        raise CannotJudge(f"{name} is not a file, an MLflow run ID or a commit ({error})") from error
    for run_id, evidence in find_evidence(str(revision.tree)).items():
        fits = profile in (None, evidence.profile) and evidence.is_for(revision.folder)
        if fits and evidence.verdict and not evidence.dirty:
            return run_id
    command = f"fp8gate run {f'profile={profile} ' if profile else ''}--commit {str(revision.commit)[:12]}"
    raise CannotJudge(f"{revision} has no finished flow of a clean tree; `{command}` makes one")


def read_flow(run_id: str) -> Recorded:
    if not store_exists():
        raise CannotJudge(f"{home()} holds no runs; set FP8GATE_HOME or MLFLOW_TRACKING_URI")
    with reaching_mlflow():
        run = open_client().get_run(run_id)
        if EVIDENCE_TAG not in run.data.tags or not (recorded := _recorded(run)).evidence.verdict:
            raise CannotJudge(f"MLflow run {run_id} is not a finished flow; name a parent run that holds evidence")
    return recorded


def read_report(run_id: str) -> bytes:
    """The JSON report of a finished flow."""
    evidence, client = read_flow(run_id).evidence, open_client()
    with reaching_mlflow(), tempfile.TemporaryDirectory() as folder:
        if evidence.verdict == Verdict.FAIL and all(each.path != REPORT for each in client.list_artifacts(run_id)):
            raise CannotJudge(
                f"flow {run_id} failed ({evidence.reason}) and has no report here, since it has not finished or ran "
                "on another machine; run it again, or name another flow"
            )
        return Path(client.download_artifacts(run_id, REPORT, folder)).read_bytes()


def decide(flow: Recorded, kind: str, reason: str, by: str | None) -> Decision:
    """Record a waiver or an approval on the flow's run."""
    if not 0 < len(reason.strip()) <= LONGEST_REASON:
        raise CannotJudge(f"--reason must say why, in at most {LONGEST_REASON} characters")
    decision, client = Decision(redact(reason.strip()), (by or getpass.getuser())[:200], time.time()), open_client()
    with reaching_mlflow():
        if flow.deleted:
            client.restore_run(flow.run_id)
        set_tags(client, flow.run_id, long_tags.split(f"fp8gate.{kind}", as_tag(decision.to_json())))
    return decision


def trend(run_id: str) -> list[PastFlow]:
    """The latest finished flows of this flow's profile, oldest first and ending with this one."""
    own = read_flow(run_id)
    found = flows({"fp8gate.profile": own.evidence.profile, VERDICT_TAG: None})
    found = (each for each in found if each.evidence.is_for(own.evidence.folder))
    earlier = islice((each for each in found if each.started <= own.started and not each.deleted), TREND_FLOWS)
    return [_point(each, own.evidence) for each in earlier][::-1]


def _point(flow: Recorded, reported: Evidence) -> PastFlow:
    past = flow.evidence

    def largest(stage: str, checks: Collection[str]) -> dict[str, float]:
        values = {name: [flow.measured(name, stage, check) for check in checks] for name in past.backends}
        held = {name: [value for value in own if value is not None] for name, own in values.items()}
        return {name: max(own) for name, own in held.items() if own}

    return PastFlow(
        commit=past.commit,
        dirty=past.dirty,
        time=flow.started,
        verdict=str(past.verdict),
        gaps=largest(CONVERGENCE, EVALUATIONS),
        speedups=largest(THROUGHPUT, ["speed"]),
        emulated=past.emulated,
        alike=all(getattr(past, key) == getattr(reported, key) for key in ("parameters", "steps", "hardware")),
    )


def _recorded(run: Any) -> Recorded:
    tags, info = run.data.tags, run.info
    decisions: dict[str, Any] = {
        kind: Decision.from_json(long_tags.read(key, tags)) for kind in DECISIONS if tags.get(key := f"fp8gate.{kind}")
    }
    held = outbox.held(info.run_id)
    evidence = Evidence.from_json(json.loads(held) if held else long_tags.read(EVIDENCE_TAG, tags))
    if evidence.progress is None:
        # The first release kept it among the run's metrics only.
        evidence = replace(evidence, progress=run.data.metrics.get(f"{BASELINE}/{CONVERGENCE}/progress"))
    return _with_evidence(run, replace(evidence, **decisions))


def _with_evidence(run: Any, evidence: Evidence) -> Recorded:
    info = run.info
    return Recorded(info.run_id, evidence, info.start_time / 1000, run.data.metrics, info.lifecycle_stage != "active")
