"""Mistakes in a set-up are errors with their cure, found in the first arms. They leave no failure behind."""

import json
import shutil
from dataclasses import replace

import pytest

from fp8gate.pipelines.first_arms import with_missing_files
from fp8gate.pipelines.jobs.arm import train
from fp8gate.pipelines.jobs.engine import survey
from fp8gate.pipelines.settings import load_config
from fp8gate.pipelines.target import Arguments, open_target
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import Request, read_arm
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.rules.set_up import require_fit

from .conftest import EXAMPLES
from .test_flow_wiring import MadeUpWorkers, project, run  # noqa: F401

COMMAND = '["{python}", train.py, "--precision={precision}", "--seed={seed}", "--steps={steps}"'
MISTAKES = {
    "one step too many": ("range(1, args.steps + 1)", "range(args.steps + 1)", "stop one step earlier"),
    "FP32": ("torch.bfloat16):", "enabled=False):", "run every arm under torch.autocast"),
    "the same order": (
        "Generator().manual_seed(args.seed)",
        "Generator().manual_seed(0)",
        "does not change the data's",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_real_trainers_mistake_is_named_with_its_cure(tmp_path, monkeypatch, mistake):
    old, new, cure = MISTAKES[mistake]
    monkeypatch.chdir(repo := shutil.copytree(EXAMPLES / "plain_trainer", tmp_path / "repo"))
    script = (repo / "train.py").read_text()
    assert script.count(old) == 1
    (repo / "train.py").write_text(script.replace(old, new))
    (repo / "fp8gate.yaml").write_text(f"engine: {{kind: command, command: {COMMAND}]}}\nrecipes: [tensorwise]")
    config = load_config(["train.steps=10"], repo / "fp8gate.yaml")
    setup, arms = survey(None, config), []

    def check_in_turn():
        for seed in range(2):
            folder = tmp_path / "home" / "arms" / str(seed)
            train(lambda steps: None, config, setup, ArmJob(request=Request("bf16", seed, 10)), folder)
            arms.append(read_arm(folder))
            require_fit(arms)

    with pytest.raises(CannotJudge, match=cure):
        check_in_turn()
    assert len(arms) == 1 + (mistake == "the same order")


class Mistaken(MadeUpWorkers):
    """Another trainer, whose manifests have these keys."""

    def __init__(self, **manifest):
        super().__init__()
        self.manifest = manifest

    def write_arm(self, config, job, folder):
        super().write_arm(config, job, folder)
        file = folder / "manifest.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | self.manifest))


@pytest.mark.parametrize(("manifest", "arms"), [({"steps_done": 41}, 1), ({"first_batch": "same"}, 2)])
def test_a_mistake_costs_only_the_baselines_that_show_it_and_fails_no_commit(run, project, manifest, arms):  # noqa: F811
    project.commit(f"engine: {{kind: command, command: {COMMAND}]}}", notes=str(arms))
    outcome = run(workers := Mistaken(**manifest), "stages=[convergence,stability,throughput]")
    assert (outcome.report.verdict, len(outcome.report.errors)) == ("error", 1)
    assert workers.calls.total() == workers.trained("bf16") == arms
    assert project.gate("--profile", "smoke") == 3


def test_a_crash_of_the_first_baseline_spends_no_more_arms_than_ran_beside_it(run, project):  # noqa: F811
    project.commit("device: cpu")
    workers = MadeUpWorkers(troubles={"bf16 seed 0, 40 steps": [CannotJudge("no such metric")]})
    assert run(workers, "stages=[convergence,stability]").report.errors == ["bf16 seed 0, 40 steps: no such metric"]
    assert workers.calls.total() == 2


def test_a_file_that_git_ignores_is_named_under_commit_only(new_project):
    own = new_project()
    (own.repo / "data").mkdir()
    own.commit("data: {kind: text, path: data}", **{".gitignore": "data\n", "data/my corpus.bin": "", "train.py": ""})
    with own.here(), open_target(Arguments(repo=own.repo, commit="HEAD")) as target:
        for error, path in (
            ("FileNotFoundError: No such file or directory: 'data/my corpus.bin'", "data/my corpus.bin"),
            (f"cannot read {target.directory}/data.", "data"),
            ("data is not a file or folder", "data"),
        ):
            assert f"by its absolute path, {own.repo / path}, in data.path" in with_missing_files(error, target)
            assert with_missing_files(error, replace(target, out_of_bounds=None)) == error
        unrelated = f"File 'train.py', line 3: out of memory; see {own.home}/log and {own.repo}/train.py"
        assert with_missing_files(unrelated, target) == unrelated
