"""The examples that split a model, and torchtitan's trainer, each as one arm of `engine=command`."""

import shutil
from pathlib import Path

import pytest

from fp8gate.pipelines.jobs.arm import train
from fp8gate.pipelines.jobs.engine import survey
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.stage import judge_conformance
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import Request, read_arm
from fp8gate.validation.findings import Report

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 3
pytestmark = pytest.mark.slow


@pytest.fixture
def judged(tmp_path, monkeypatch):
    def run(example, file, *overrides, change=None):
        monkeypatch.chdir(folder := shutil.copytree(EXAMPLES / example, tmp_path / "repo"))
        if change:
            name, old, new = change
            text = (folder / name).read_text()
            assert text.count(old) == 1
            (folder / name).write_text(text.replace(old, new))
        config = load_config([f"train.steps={STEPS}", *overrides], folder / file)
        job, place = ArmJob(request=Request(config.recipes[0], 0, STEPS)), tmp_path / "home" / "arms" / "arm"
        train(lambda steps: None, config, survey(None, config), job, place)
        arm = read_arm(place)
        assert arm.manifest["attested"], arm.manifest["foreign"]
        # Without these, the stability stage is inconclusive.
        assert {"saturation", "underflow"} <= {name.rpartition("/")[2] for name in arm.curves}
        return Report(judge_conformance(arm)), arm.manifest

    return run


@pytest.mark.parametrize(("ranks", "flag"), [(2, ""), (4, ""), (2, ", --pipeline")])
def test_a_split_model_gets_an_attested_pass(judged, ranks, flag):
    change = ("fp8gate.yaml", "train.py", f"train.py{flag}")
    report, manifest = judged("parallel", "fp8gate.yaml", f"engine.ranks={ranks}", change=change)
    assert report.verdict == "pass", [each.message for each in report.findings if each.status != "pass"]
    assert manifest["topology"]["ranks"] == ranks
    assert manifest["fp8_share"] > 0.6


def test_torchtitan_gets_an_attested_pass(judged):
    pytest.importorskip("torchtitan")
    report, manifest = judged("torchtitan", "on_cpu.yaml")
    assert report.verdict == "pass", [each.message for each in report.findings if each.status != "pass"]
    assert manifest["backend"] == "torchao"


def test_torchtitan_fails_if_it_is_left_to_emulate_another_recipe(judged):
    pytest.importorskip("torchtitan")
    report, _ = judged("torchtitan", "on_cpu.yaml", change=("train.py", "converter.torchao_config = ", ""))
    audit = next(each for each in report.findings if each.check == "audit")
    assert audit.status == "fail"
    assert "should run rowwise_with_gw_hp but is configured for tensorwise" in audit.message
