"""What MLflow's page of a flow's run shows besides its numbers: the summary, the dataset and the branch."""

import json

from fp8gate.pipelines.tracking.long_tags import TAG_BYTES
from fp8gate.pipelines.tracking.tracker import Tracker, reaching_mlflow, set_tags
from fp8gate.validation.report import Outcome, render_markdown

DESCRIPTION_TAG = "mlflow.note.content"
CUT_SHORT = "\n\nThe rest is in the artifact `summary.md`."
DIGEST_LENGTH, NAME_LENGTH = 32, 500
"""Within MLflow's limits for a dataset."""


def describe(tracker: Tracker, outcome: Outcome) -> None:
    from mlflow.entities import Dataset, DatasetInput, InputTag

    facts, digest = outcome.facts, tracker.evidence.data_digest
    branch = {"mlflow.source.git.branch": facts.branch} if facts.branch else {}
    with reaching_mlflow():
        set_tags(tracker.client, tracker.run_id, {DESCRIPTION_TAG: description(outcome)} | branch)
        if digest and (name := _data_name(outcome)):
            dataset = Dataset(name[:NAME_LENGTH], digest[:DIGEST_LENGTH], "local", json.dumps({"uri": name}))
            used = DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
            tracker.client.log_inputs(tracker.run_id, [used])


def description(outcome: Outcome, ending: str = "") -> str:
    """The summary. If it is too long for a tag, it is cut between lines: a user's text stays in its code span."""
    whole = render_markdown(outcome)
    if len((whole + ending).encode()) <= TAG_BYTES:
        return whole + ending
    start = whole.encode()[: TAG_BYTES - len(CUT_SHORT + ending)].decode(errors="ignore")
    return start.partition("\n\n### Reproduce")[0].rpartition("\n")[0].rstrip() + CUT_SHORT + ending


def _data_name(outcome: Outcome) -> str:
    """Another trainer's data is known only if `engine.inputs` names it."""
    engine, data = (outcome.facts.config.get(key, {}) for key in ("engine", "data"))
    if "inputs" in engine:
        return ", ".join(engine["inputs"])
    return str(data.get("path") or data.get("call", {}).get("_target_") or "Python's standard library")
