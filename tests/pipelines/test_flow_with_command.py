"""The example trainers through `engine=command`, healthy and with bugs planted in their scripts."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fp8gate.pipelines.jobs.arm import train
from fp8gate.pipelines.jobs.engine import survey
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.stage import judge_conformance
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import Request, fork_at, read_arm
from fp8gate.validation.findings import Report, Status
from fp8gate.validation.pairs import Pair
from fp8gate.validation.rules.pairing import judge_arms

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow

CACHE_THE_CAST = """
import copy
from torchao.float8.float8_linear import Float8Linear

def forward(layer, x, healthy=Float8Linear.forward):
    if not hasattr(layer, "cast"):
        scale = 448 / layer.weight.detach().float().abs().max()
        layer.cast = ((layer.weight.detach().float() * scale).to(torch.float8_e4m3fn).float() / scale).to(layer.weight)
    cached = copy.copy(layer)
    cached._parameters = {"weight": layer.cast + (layer.weight - layer.weight.detach()), "bias": None}
    return healthy(cached, x)

Float8Linear.forward = forward

def convert("""
BUGS = {
    "skipped layers": ("lambda _, name: ", 'lambda _, name: ".1." not in name and ', "the converter skipped"),
    "ignored flag": (
        "def convert(model, recipe):\n",
        "def convert(model, recipe):\n    return\n",
        "ignores the FP8 flag",
    ),
    "quantised once": ("def convert(", CACHE_THE_CAST, "quantised only once"),
}
SHARD_NOT_GATHERED = """
    for module in model.blocks:
        module.set_reshard_after_backward(False)
    fp8gate.attach(model)"""


def copy_of(example, folder, old=None, new=None):
    shutil.copytree(EXAMPLES / example, folder)
    if old:
        script = (folder / "train.py").read_text()
        assert script.count(old) == 1
        (folder / "train.py").write_text(script.replace(old, new))
    return folder


def first_failure(folder, monkeypatch):
    return next(each for each in conformance(folder, monkeypatch) if each.status is Status.FAIL)


def conformance(folder, monkeypatch):
    """What the flow's conformance stage finds in a short run."""
    monkeypatch.chdir(folder)
    config = load_config(["train.steps=16"], folder / "fp8gate.yaml")
    arm = folder.parent / "home" / "arms" / "arm"
    setup = survey(None, config)
    train(lambda steps: None, config, setup, ArmJob(request=Request("tensorwise", 0, 16)), arm)
    return judge_conformance(read_arm(arm))


def committed(folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Train"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD^{tree}"], cwd=folder, text=True).strip()


def fp8gate(folder, *arguments):
    report, environment = folder.parent / "report.json", os.environ | {"FP8GATE_HOME": str(folder.parent / "home")}
    command = [sys.executable, "-m", "fp8gate", *arguments, "--json", str(report)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=3000)
    return json.loads(report.read_text()), done.stdout + done.stderr


@pytest.mark.parametrize(("example", "ranks"), [("hf_trainer", 1), ("fsdp2", 2)])
def test_an_example_gets_an_attested_pass(tmp_path, example, ranks):
    folder = copy_of(example, tmp_path / "repo")
    tree = committed(folder)
    report, output = fp8gate(folder, "run", "--commit", "HEAD")
    assert report["verdict"] == "pass", output
    assert report["setup"]["backends"] == {"tensorwise": "torchao"}
    for arm in (read_arm(Path(each["folder"])) for each in report["arms"]):
        manifest = arm.manifest
        assert (manifest["attested"], manifest["tree"], manifest["seed"]) == (True, tree, arm.request.seed)
        assert manifest["topology"]["ranks"] == ranks
        assert manifest["tokens"] in (150 * 4 * 64, 150 * 4 * 65)
        assert (manifest["fp8_share"] > 0.6) == (arm.request.precision == "tensorwise")
    gate, output = fp8gate(folder, "gate", "--profile", "smoke")
    assert gate["verdict"] == "pass", output


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("example", ["hf_trainer", "fsdp2"])
def test_a_planted_bug_fails_with_its_cause(tmp_path, monkeypatch, example, bug):
    old, new, cause = BUGS[bug]
    assert cause in first_failure(copy_of(example, tmp_path / "repo", old, new), monkeypatch).message


def test_weights_that_fsdp2_does_not_gather_again_fail(tmp_path, monkeypatch):
    folder = copy_of("fsdp2", tmp_path / "repo", "\n    fp8gate.attach(model)", SHARD_NOT_GATHERED)
    masters = next(each for each in conformance(folder, monkeypatch) if each.check == "masters")
    assert masters.status is Status.FAIL
    assert "the shard that the optimiser updates" in masters.message


def test_compiled_blocks_with_an_fp8_all_gather_pass(tmp_path, monkeypatch):
    compiled = 'model.blocks = nn.Sequential(*(torch.compile(each, backend="aot_eager") for each in model.blocks))'
    folder = copy_of("fsdp2", tmp_path / "repo", "    for module in (*", f"    {compiled}\n    for module in (*")
    script = (folder / "train.py").read_text()
    (folder / "train.py").write_text(script.replace('{"emulate"', '{"enable_fsdp_float8_all_gather": True, "emulate"'))
    found = {each.check: each for each in conformance(folder, monkeypatch)}
    assert {check for check, each in found.items() if each.status is not Status.PASS} == set(), found
    assert found["audit"].message.startswith("8 of 9 linear layers")


@pytest.mark.gpu
def test_megatron_without_a_fresh_cast_of_its_weights_fails(tmp_path, monkeypatch):
    pytest.importorskip("megatron.core")
    line = "        gpt.set_is_first_microbatch()  # Has Transformer Engine cast the updated weights.\n"
    assert "quantised only once" in first_failure(copy_of("megatron", tmp_path / "repo", line, ""), monkeypatch).message


def test_calibration_states_the_odds_and_rejects_its_control(tmp_path):
    (folder := tmp_path / "repo").mkdir()
    small = ["recipes=[tensorwise]", "train.steps=40", "parity.least_progress=5", "train.evaluation_batches=4"]
    report, output = fp8gate(folder, "calibrate", "--pairs", "3", "workers=1", *small)
    found = {each["check"]: each for each in report["findings"]}
    assert report["verdict"] == "pass", output
    assert 0 < found["noise"]["value"] < found["noise"]["details"]["largest"]
    assert found["odds"]["details"]["largest_sd"] <= found["odds"]["value"] <= found["odds"]["details"]["no_gap"]
    assert found["control"]["message"].startswith("the probes reject the degraded control")
    assert not (tmp_path / "home" / "mlflow.db").exists()


def test_the_hugging_face_example_forks_from_its_baselines_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := copy_of("hf_trainer", tmp_path / "tree"))
    config, trunk = load_config(["train.steps=24"], folder / "fp8gate.yaml"), tmp_path / "home" / "trunks" / "one"
    setup, arms = survey(None, config), []
    for precision, variant, steps in (("bf16", "", (4, 8)), ("bf16", fork_at(8), ()), ("tensorwise", fork_at(8), ())):
        job = ArmJob(request=Request(precision, 0, 24, variant), trunk=trunk, saved_steps=steps)
        train(lambda steps: None, config, setup, job, arm := tmp_path / "home" / "arms" / str(len(arms)))
        arms.append(read_arm(arm))
    baseline, resumed, fork = (arm.final("held_out/loss") for arm in arms)
    assert baseline == resumed != fork
    assert (arms[2].manifest["bf16_steps"], arms[2].manifest["steps_done"]) == (8, 16)
    assert Report(arms[2].findings + judge_arms([], [Pair(arms[2], arms[0])])).verdict == "pass"


@pytest.mark.gpu
def test_megatron_with_fused_accumulation_conforms(tmp_path, monkeypatch):
    pytest.importorskip("megatron.core")
    found = {each.check: each for each in conformance(copy_of("megatron", tmp_path / "repo"), monkeypatch)}
    assert [each.message for each in found.values() if each.status not in (Status.PASS, Status.WARN)] == []
    assert found["layers"].status is found["gradient_sums"].status is Status.PASS, found


@pytest.mark.gpu
def test_megatron_that_overwrites_main_grad_with_each_micro_batch_fails(tmp_path, monkeypatch):
    pytest.importorskip("megatron.core")
    line = "            loss += share.detach()\n"
    folder = copy_of("megatron", tmp_path / "repo", line, line + "            gpt.set_is_first_microbatch()\n")
    failure = first_failure(folder, monkeypatch)
    assert failure.check == "gradient_sums", failure
    assert "the sum of its 2 parts" in failure.message
