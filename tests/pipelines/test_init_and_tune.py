"""From a model that has layers which FP8 cannot take to a gated pass, by the real commands."""

import json
import shutil

import pytest

from fp8gate.conf.command import PLACEHOLDERS
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.training.engines.command.arguments import choices_in, filled
from fp8gate.stages.training.engines.command.arm import order_for
from fp8gate.validation.arms import Request

from .conftest import EXAMPLES

SMALL = [
    *("model.sinks=2", "device=cpu", "workers=1", "stages=[convergence]"),
    *("train.steps=30", "train.learning_rate=3e-3", "train.evaluations=1", "train.evaluation_batches=8"),
]
POLICY = "profile: smoke\nstages: [convergence]\nleast_steps: 30\nleast_probes: 2\n"


@pytest.mark.slow
def test_init_points_to_tune_whose_settings_pass_the_gate(new_project):
    project = new_project()
    shutil.copy(EXAMPLES / "plain_trainer" / "model.py", project.repo)
    project.policy.write_text(POLICY)

    def fp8gate(*arguments):
        return project.finish(project.spawn(*arguments, "--json", project.report))

    code, output, _ = fp8gate("init", *SMALL)
    assert (code, "blocks.0.down" in output, "`fp8gate tune`" in output) == (1, True, True), output
    project.commit()
    code, output, report = fp8gate("tune")
    assert code == 0, output
    assert json.loads(report["settings"][1].partition("=")[2])[5:] == ["blocks.0.down", "blocks.1.down"]
    assert project.gate("--policy", project.policy) == 3
    code, output, _ = fp8gate("run", *report["settings"])
    assert (code, project.gate("--policy", project.policy)) == (0, 0), output


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_every_placeholder_is_filled_in(name):
    assert filled(f"--option={{{name}}} {{x2}}", {name: "value"}) == "--option=value {x2}"


def test_a_candidates_command_gets_the_choices_and_a_baselines_does_not(tmp_path):
    command = ["train", "{seed}", "{steps}", "{precision}", "{exclude}", "{bf16_gemms}"]
    (file := tmp_path / "own.yaml").write_text(json.dumps({"engine": {"kind": "command", "command": command}}))
    config = load_config(["layers.exclude=[head,'a.*']", "recipe.rowwise.wgrad=bf16"], file)
    orders = (order_for(config, config.engine, Request(name, 0, 9), None, {}) for name in ("rowwise", "bf16"))
    assert [list(choices_in(each).values()) for each in orders] == [["head,a.*", "wgrad"], ["", ""]]
