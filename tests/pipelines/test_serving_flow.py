"""The serving stage in the real flow, from training to the gate."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp8gate.pipelines.cli import main

CONFIG = """
recipes: [tensorwise]
device: cpu
workers: 1
stages: [serving]
model: {layers: 1}
data: {kind: text, path: corpus.txt}
train: {steps: 40, learning_rate: 3.0e-3, evaluations: 1, evaluation_batches: 2}
serving: {tokens: 8192, calibration_tokens: 1024, accuracy_margin: 2.0}
"""
POLICY = "profile: smoke\nstages: [serving]\nleast_steps: 40\n"


@pytest.mark.slow
def test_the_trained_model_passes_and_its_relabelled_checkpoint_fails(new_project, tmp_path):
    from mlflow import MlflowClient

    project = new_project()
    project.commit(CONFIG, **{"corpus.txt": "".join(f"{n} squared is {n * n}.\n" for n in range(9000))})
    code, output, report = project.run()
    assert code == 0, output
    metrics = MlflowClient(f"sqlite:///{project.home / 'mlflow.db'}").get_run(report["mlflow_run"]).data.metrics
    assert metrics["tensorwise/serving/fnuz_kv/kl"] > 0
    project.policy.write_text(POLICY)
    assert project.gate("--policy", str(project.policy)) == 3, "the commit widened a margin"
    project.policy.write_text(POLICY + "largest_accuracy_margin: 2.0\n")
    assert project.gate("--policy", str(project.policy)) == 0

    trained, ported = Path(report["arms"][0]["folder"], "weights.safetensors"), tmp_path / "fp8.safetensors"
    assert main(["port", str(trained), str(ported), "--to", "ocp"]) == 0
    tensors = load_file(ported)
    in_fp8 = [name for name, each in tensors.items() if each.dtype == torch.float8_e4m3fn]
    save_file(tensors | {name: tensors[name].view(torch.float8_e4m3fnuz) for name in in_fp8}, tmp_path / "wrong")
    code, output, _ = project.run(f"serving.checkpoint={tmp_path / 'wrong'}", f"serving.baseline={trained}")
    assert code == 1, output
    assert "OCP bytes labelled FNUZ" in output
    assert project.gate("--policy", str(project.policy)) == 1
