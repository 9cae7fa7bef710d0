"""A commit's settings cannot make a pass worth less than the default gate asks for."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from fp8gate.pipelines.preparation import foreseen_refusals
from fp8gate.pipelines.reuse.tree_digests import WorkingFiles
from fp8gate.pipelines.runtime.git import Revision
from fp8gate.pipelines.settings import load_config, load_policy, options
from fp8gate.pipelines.tracking.flow_evidence import planned
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.gate.policy import judge
from fp8gate.validation.stage_names import STAGES

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
REVISION = Revision("c0", "t0")


def made_up_setup(config, share):
    train = config.train
    return Setup(
        hardware={"device": "cuda"},
        versions={},
        variables={},
        code_digest="",
        data_digest="",
        workload_digest=None,
        parameters=10**9,
        epochs=None,
        backends=dict.fromkeys(config.recipes, "te"),
        emulated=(),
        held_out_tokens=train.evaluation_batches * train.batch_size * train.sequence_length,
        fp8_share=share,
    )


def all_checks_pass(config, setup, progress=40.0):
    findings = [
        Finding(stage, "audit", name, Status.PASS, "", setup.fp8_share)
        for stage in config.stages
        for name in config.recipes
    ]
    findings.append(Finding("convergence", "progress", "bf16", Status.PASS, "", progress))
    return planned(config, setup, REVISION).concluded(Report(findings))


def gate(flow, tmp_path=None, policy=""):
    file = tmp_path and tmp_path / "policy.yaml"
    if file:
        file.write_text(policy)
    report = judge({"run": flow}, load_policy(flow.profile, file, default=""), subject="", command="")
    return report.verdict, report.findings[0].message


def weakenings(rng):
    """By the policy key that would allow it: the overrides, the share of FLOPs and the progress."""
    field = rng.choice(["forward_format=e5m2", "block_k=0", "weight_block_rows=0", "scale_rule=exact", "amax_floor=1"])
    held_out = rng.choice(["evaluation_batches", "batch_size"])
    return {
        "least_progress": ([f"parity.least_progress={rng.uniform(0, 5):.2f}"], 0.9, rng.uniform(5, 19.9)),
        "least_held_out_tokens": ([f"train.{held_out}=1"], 0.9, 40),
        "least_fp8_share": ([], rng.uniform(0.01, 0.49), 40),
        "least_fp8_step_share": ([f"train.bf16_warmup={rng.uniform(0.16, 0.2):.3f}"], 0.9, 40),
        "least_probes": ([f"probes.interval={rng.choice([499, 500, 10**6])}"], 0.9, 40),
        "allow_altered_recipes": ([f"recipe.blockwise.{field}"], 0.9, 40),
    }


@pytest.mark.parametrize("profile", options("policy"))
def test_weakening_one_setting_is_foreseen_and_refused_unless_a_policy_allows_it(profile, tmp_path):
    config = load_config([f"profile={profile}"])
    setup = made_up_setup(config, 0.9)
    assert gate(all_checks_pass(config, setup))[0] == "pass"
    assert foreseen_refusals(planned(config, setup, REVISION), config, setup) == []
    for key, (overrides, share, progress) in weakenings(random.Random(profile)).items():
        weak = load_config([f"profile={profile}", *overrides])
        setup = made_up_setup(weak, share)
        verdict, message = gate(flow := all_checks_pass(weak, setup, progress))
        assert (verdict, key in message) == ("inconclusive", True), overrides
        (foreseen,) = foreseen_refusals(planned(weak, setup, REVISION), weak, setup)
        assert key in foreseen
        assert gate(flow, tmp_path, f"{key}: {'true' if key.startswith('allow') else 0}")[0] == "pass"


@pytest.mark.parametrize(
    "overrides",
    [
        ["flavour=fnuz", "train.bf16_warmup=0.1", "parity.least_progress=0"],
        ["train.steps=100000", "probes.interval=5000", "train.batch_size=2", "train.bf16_warmup=0"],
        ["+recipe.mine={gradient_format:e5m2,history:16}", "recipes=[mine]", "recipe.delayed.history=16"],
    ],
)
def test_ordinary_settings_clear_the_floors(overrides):
    config = load_config(overrides)
    assert gate(all_checks_pass(config, made_up_setup(config, 0.7)))[0] == "pass"


@pytest.mark.parametrize(
    ("example", "overrides", "refusals"),
    [
        ("..", [], []),
        ("..", ["model=moe"], []),
        ("own_model", [], []),
        ("own_layers", [], []),
        ("diffusion", [], []),
        ("diffusion", ["data.held_out=16"], ["16 held-out examples"]),
        ("..", ["layers.include=['*0*']", "train.evaluation_batches=1"], ["GEMM FLOPs", "256 held-out tokens"]),
    ],
)
def test_the_survey_finds_the_held_out_size_and_the_share_in_fp8(example, overrides, refusals, monkeypatch):
    monkeypatch.chdir(EXAMPLES / example)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("fp8gate.stages.training.engines.local.survey_code", lambda *_: (None, None))
    config = load_config(["device=cpu", "recipes=[tensorwise]", *overrides], Path("fp8gate.yaml"))
    setup = LocalEngine(config).survey(WorkingFiles())
    found = foreseen_refusals(planned(config, setup, REVISION), config, setup)
    assert len(found) == len(refusals), found
    assert all(words in each for words, each in zip(refusals, found, strict=True))


def test_a_flow_on_a_cpu_is_emulated_whatever_its_layers_declare():
    config = load_config(["profile=release"])
    verdict, message = gate(all_checks_pass(config, replace(made_up_setup(config, 0.9), hardware={"device": "cpu"})))
    assert (verdict, "it emulated delayed" in message) == ("inconclusive", True)


def test_a_floor_that_evidence_cannot_show_binds_only_if_a_policy_insists(tmp_path):
    passed = {"verdict": "pass", "stages": dict.fromkeys(STAGES, "pass")}
    logs = Evidence(profile="smoke", dirty=False, margin=1.0, least_progress=1.0, steps=150, pairs=3, **passed)
    for policy, verdict in {
        "": "pass",
        "least_probes: 2": "pass",
        "least_probes: 4": "inconclusive",
        "least_held_out_tokens: 100000": "inconclusive",
        "least_fp8_share: 0.1": "inconclusive",
        "least_progress: 5": "inconclusive",
    }.items():
        assert gate(logs, tmp_path, f"allow_unattested: true\n{policy}")[0] == verdict, policy
    released = replace(logs, attested=True, engine="torch", least_progress=20.0, fp8_share=0.8)
    assert gate(released)[0] == "pass"
    assert gate(replace(released, fp8_share=0.1))[0] == gate(replace(released, least_progress=0))[0] == "inconclusive"
    with pytest.raises(CannotJudge, match="unknown key 'binding'"):
        gate(logs, tmp_path, "binding: []")


def test_a_flow_that_left_out_the_folders_model_counts_only_if_its_workload_is_pinned(tmp_path):
    config = load_config(["profile=smoke"])
    flow = replace(all_checks_pass(config, made_up_setup(config, 0.9)), passed_over="model")
    verdict, message = gate(flow)
    assert (verdict, "left out the model" in message) == ("inconclusive", True)
    assert gate(flow, tmp_path, f"workload: '{flow.workload}'")[0] == "pass"
