"""An experiment with one run for each commit and recipe, so that MLflow's list of runs reads as a table of results.

It is for people. The gate reads only the flows' own experiment, so editing or deleting a row changes no verdict.
"""

import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fp8gate.pipelines.tracking import run_page
from fp8gate.pipelines.tracking import tracker as tracking
from fp8gate.validation.digests import digest
from fp8gate.validation.findings import Status, Verdict
from fp8gate.validation.report import Outcome
from fp8gate.validation.report.outcome import bounds

if TYPE_CHECKING:
    from mlflow import MlflowClient

TRAINING_VIEW = "workflowType=machine_learning"
VIEW = "fp8gate"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
ROW_TAG = "fp8gate.row"
"""A digest of what a row stands for. A later flow's row takes the place of an earlier one with the same."""
FLOW_TAG = "fp8gate.flow"
COLUMNS = {
    "tags.`verdict`": 100,
    "tags.`change`": 185,
    "tags.`worst_layer`": 175,
    "metrics.`gap`": 80,
    "metrics.`gap_lower`": 110,
    "metrics.`gap_upper`": 110,
    "metrics.`speedup`": 100,
    "metrics.`fp8_share`": 105,
    "tags.`timing`": 100,
    "tags.`subject`": 220,
}
"""Those that the view shows, with their widths in pixels."""
DIGITS = 3


def experiment_name() -> str:
    return f"{tracking.experiment_name()} results"


def page() -> str:
    """The table's address within MLflow's pages. Until it has a row, that of the flows."""
    client = tracking.reading_client()
    with tracking.reaching_mlflow():
        for name, view in ((experiment_name(), f"&viewStateShareKey={VIEW}"), (tracking.experiment_name(), "")):
            if (found := client.get_experiment_by_name(name)) and found.lifecycle_stage == "active":
                return f"#/experiments/{found.experiment_id}/runs?{TRAINING_VIEW}{view}"
    return ""


def add(tracker: tracking.Tracker, outcome: Outcome) -> None:
    """A row for each of a finished flow's recipes."""
    client, facts, evidence = tracker.client, outcome.facts, tracker.evidence
    address = f"#/experiments/{tracker.experiment}/runs/{tracker.run_id}?{TRAINING_VIEW}"
    link = f"\n\n[The flow, with its arms and reports]({address})"
    shared = tracking.SOURCE | {
        FLOW_TAG: tracker.run_id,
        run_page.DESCRIPTION_TAG: run_page.description(outcome, link),
        "mlflow.source.git.commit": facts.commit or "",
        "subject": facts.commit_subject[:250],
    }
    source = (facts.commit or "no-commit")[:10] + " dirty" * facts.dirty
    with tracking.reaching_mlflow():
        experiment = _experiment(client)
        for recipe in outcome.recipes:
            tags = shared | _tags(outcome, recipe)
            if facts.commit and tracker.counts and not facts.dirty:
                key = [facts.commit, recipe, facts.profile, facts.stages, evidence.workload]
                tags[ROW_TAG] = digest(key if facts.folder in (None, ".") else [*key, facts.folder])
                _remove_earlier(client, experiment, tags)
            tags = {key: value for key, value in tags.items() if value}
            run = client.create_run(experiment, tags=tags, run_name=f"{source} {recipe}").info.run_id
            points = [(name, 0, round(value, DIGITS)) for name, value in _metrics(outcome, recipe)]
            parameters = {"commit": facts.commit, "recipe": recipe, "profile": facts.profile, "margin": facts.margin}
            parameters |= {"backend": evidence.backends.get(recipe), "hardware": evidence.hardware.get("name")}
            parameters |= {"layers": facts.config.get("layers", {}), "folder": facts.folder}
            tracking.log_values(client, run, [each for each in points if math.isfinite(each[2])], parameters)
            passed = outcome.row(recipe)[-1].status == Verdict.PASS
            client.set_terminated(run, "FINISHED" if passed else "FAILED")


def _experiment(client: "MlflowClient") -> str:
    tracking.make_experiment(client, experiment_name())
    experiment = tracking.experiment_to_write(client, experiment_name())
    if VIEW_TAG not in client.get_experiment(experiment).tags:
        layout = {"selectedColumns": list(COLUMNS), "columnOrder": list(COLUMNS), "columnWidths": COLUMNS}
        client.set_experiment_tag(experiment, VIEW_TAG, json.dumps(layout))
    return experiment


def _remove_earlier(client: "MlflowClient", experiment: str, tags: dict[str, str]) -> None:
    """A failure stands until it is waived, so only another failure takes its row."""
    for earlier in client.search_runs([experiment], f"tags.`{ROW_TAG}` = '{tags[ROW_TAG]}'"):
        if earlier.data.tags.get("verdict") != Verdict.FAIL.upper() or tags["verdict"] == Verdict.FAIL.upper():
            client.delete_run(earlier.info.run_id)


def _tags(outcome: Outcome, recipe: str) -> dict[str, str]:
    errors, culprit = outcome.facts.layer_errors.get(recipe, {}), outcome.culprit(recipe)
    # A stored report holds None for an error that is not finite.
    coarsest = max(errors, key=lambda layer: math.inf if errors[layer] is None else errors[layer], default="")
    tags = {
        "verdict": outcome.row(recipe)[-1].text + " (no evidence)" * outcome.facts.no_evidence,
        "worst_layer": culprit.details["layer"] if culprit else coarsest,
    }
    if any(each.subject == recipe for each in outcome.speeds):
        tags["timing"] = "emulated" if outcome.is_emulated(recipe) else "real"
    for each in (each for each in outcome.changes if each.subject == recipe):
        # The bounds may allow a rise by the whole margin.
        unseen = "unclear" if (each.details.get("upper") or 0.0) > (outcome.facts.margin or math.inf) else "no worse"
        tags["change"] = unseen if each.status is Status.PASS else f"WORSE than {each.details['commit'][:10]}"
    return tags


def _metrics(outcome: Outcome, recipe: str) -> Iterator[tuple[str, float]]:
    own = {each.check: each for each in outcome.report.findings if each.subject == recipe and each.value is not None}
    measured = {"gap": outcome.gap_of(recipe), "speedup": own.get("speed"), "net_speedup": own.get("net_speed")}
    for name, finding in measured.items():
        if finding and finding.value is not None:
            yield from zip((name, f"{name}_lower", f"{name}_upper"), (finding.value, *bounds(finding)), strict=True)
    # A failed audit's value is an error, not a share.
    if (audit := own.get("audit")) and audit.status is not Status.FAIL:
        yield "fp8_share", audit.value or 0.0
    if errors := [each for each in outcome.facts.layer_errors.get(recipe, {}).values() if each is not None]:
        yield "largest_layer_error", max(errors)
