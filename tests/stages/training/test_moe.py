import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fp8gate.conf.schema import LayersConfig
from fp8gate.pipelines.cli import main
from fp8gate.pipelines.settings import load_config, load_policy, options
from fp8gate.stages.conformance.in_model.experts import check_experts
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.training.arm import Probes, train_arm
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.linear_layers import Layout
from fp8gate.stages.training.models.moe import Mixture, MoeDecoder, RouterChoice, imbalance_of
from fp8gate.stages.training.probes.routing import RoutingWatch
from fp8gate.validation.arms import Arm, Request
from fp8gate.validation.curve import Curve
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.rules.routing import judge_routing

SMALL = ["model=moe", "model.layers=1", "train.evaluations=1", "train.evaluation_batches=1", "device=cpu"]


def plan_of(*overrides):
    return LocalEngine(load_config([*SMALL, *overrides]))


def candidate(plan, config=None):
    return plan.trainer(config or plan.config, seed=0, backend=plan.backends[plan.config.recipes[0]])


@pytest.mark.parametrize("profile", options("policy"))
def test_each_profile_gets_a_model_that_suits_its_policy(profile):
    with torch.device("meta"):
        model = MoeDecoder(load_config([f"profile={profile}", "model=moe"]).model, 256)
    least = load_policy(profile, None, default="release").least_parameters
    assert least <= sum(each.numel() for each in model.parameters()) <= max(3 * least, 10**6)


def test_a_size_on_the_command_line_wins_over_the_profiles():
    assert load_config(["model=moe", "model.experts=6"]).model.experts == 6


@pytest.mark.parametrize("override", ["model.top_k=5", "model.experts=1", "model.balancing_weight=-1"])
def test_a_bad_setting_is_named(override):
    with pytest.raises(CannotJudge, match=override.split("=")[0].removeprefix("model.")):
        load_config(["model=moe", override])


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_mixture_and_its_gradients_equal_a_dense_sum(top_k):
    torch.manual_seed(0)
    mixture, x = Mixture(load_config(["model=moe", f"model.top_k={top_k}"]).model), torch.randn(2, 9, 128)
    nn.init.normal_(mixture.router.weight, std=0.1)
    probabilities = (x @ mixture.router.weight.T).softmax(-1)
    gates = probabilities * (probabilities >= probabilities.sort().values[..., -top_k, None])
    gates = gates / gates.sum(-1, keepdim=True) if top_k > 1 else gates
    dense = 0
    for expert, (first, second) in enumerate(zip(mixture.gate_up, mixture.down, strict=True)):
        gate, up = first(x).chunk(2, -1)
        dense = dense + gates[..., expert, None] * second(nn.functional.silu(gate) * up)
    got, due = ([y, *torch.autograd.grad(y.square().sum(), list(mixture.parameters()))] for y in (mixture(x)[0], dense))
    torch.testing.assert_close(got, due, rtol=1e-4, atol=1e-5)


def test_the_balancing_loss_runs_from_one_to_the_number_of_experts():
    chosen = torch.arange(8).view(1, 8, 1) % 4
    assert imbalance_of(RouterChoice(torch.full((1, 8, 4), 0.25), chosen, None)) == 1
    assert imbalance_of(RouterChoice(torch.eye(4)[[0] * 8][None], chosen * 0, None)) == 4


def test_the_balancing_loss_counts_in_training_only():
    plans = [plan_of(f"model.balancing_weight={weight}") for weight in (0, 2)]
    without, with_it = (plan.trainer(plan.config, seed=0, backend=None) for plan in plans)
    assert without.evaluate() == with_it.evaluate()
    assert 2 <= with_it.step()["train/loss"] - without.step()["train/loss"] < 3


def test_every_expert_is_probed_and_counts_in_the_share_of_flops():
    metrics = {}
    trainer = candidate(plan_of("recipes=[blockwise]", "train.steps=2"))
    manifest, findings = train_arm(trainer, lambda step, row: metrics.update(row))
    assert {each.status for each in findings} == {"pass"}
    assert {f"layers/blocks.0.mlp.down.{expert}/wgrad/gain" for expert in range(4)} <= set(metrics)
    # Multiply-adds for a token: two experts' three matrices and four of attention; then scores, head and router.
    in_fp8, rest = (2 * 3 + 4) * 128**2, 2 * 64 * 128 + 256 * 128 + 4 * 128
    assert manifest["fp8_share"] == pytest.approx(in_fp8 / (in_fp8 + rest))


@pytest.mark.parametrize("recipe", ["delayed", pytest.param("mxfp8", marks=pytest.mark.slow)])
def test_the_invariants_hold_when_experts_go_without_tokens(recipe):
    plan = plan_of(f"recipes=[{recipe}]", "model.experts=12", "train.batch_size=2", "train.sequence_length=2")
    findings = {each.check: each for each in check_model(functools.partial(candidate, plan), plan.config)}
    assert findings["layers"].details["unseen"]
    assert [each.message for each in findings.values() if each.status not in ("pass", "warn")] == []


def test_a_wrong_gradient_in_one_expert_is_named():
    trainer = candidate(plan_of("recipes=[tensorwise]", "train.bf16_warmup=0"))
    trainer.model.get_parameter("blocks.0.mlp.down.2.weight").register_hook(lambda gradient: 0.97 * gradient)
    (probes := Probes(trainer)).step(lambda *_: None)
    (failure,) = (each for each in probes.findings("convergence") if each.status == "fail")
    assert failure.message.startswith("blocks.0.mlp.down.2.weight gradient")


@pytest.mark.parametrize("pattern", ["*.down", "*.down.2"])
def test_a_pattern_takes_a_group_of_experts_whole(pattern):
    selected, _ = Layout(MoeDecoder(load_config(SMALL).model, 256)).select(
        LayersConfig(include=("*mlp*",), exclude=(pattern,)), 1
    )
    assert selected == [f"blocks.0.mlp.gate_up.{expert}" for expert in range(4)]


def test_experts_in_one_stacked_tensor_are_reported_as_not_judged():
    model = nn.ModuleDict({"experts": nn.ParameterDict({"up": torch.zeros(4, 8, 8)}), "conv": nn.Conv1d(2, 2, 2)})
    assert list(Layout(model).select(LayersConfig(include=("*",), exclude=()), 1)[1]) == ["experts"]


def test_a_dense_model_gets_no_finding_and_no_metric_on_experts():
    plan = LocalEngine(load_config(["device=cpu", "train.evaluation_batches=1"]))
    assert check_experts(functools.partial(candidate, plan), plan.config) == []
    watch = RoutingWatch((trainer := candidate(plan)).model)
    with watch.watching():
        trainer.evaluate()
    assert watch.of_step() == watch.of_evaluation() == {}


def test_the_watch_measures_load_entropy_and_changed_routes():
    model = MoeDecoder(load_config(SMALL).model, 256)
    watch, router = RoutingWatch(model), model.blocks[0].mlp.router
    # Two passes of four tokens, which all choose expert 0. The last token's second expert differs.
    for seconds in ([1, 1, 2, 2], [1, 1, 2, 3]):
        router.logits = lambda x, seconds=seconds: 100 * (torch.eye(4)[0] + torch.eye(4)[seconds])[None]
        with watch.watching():
            model(torch.zeros(1, 4, dtype=torch.long))
    seen = {key.removeprefix("routing/blocks.0.mlp/"): value for key, value in watch.of_evaluation().items()}
    load = {"load/0": 0.5, "load/1": 0.25, "load/2": 0.25, "load/3": 0}
    assert seen == pytest.approx({"evenness": 2 / 3, "entropy": np.log(2), "changed_in_bf16": 1 / 8} | load)
    assert watch.of_step() == pytest.approx({"train/expert_evenness": 2 / 3})


def arm(seed, evenness=0.9, entropy=1.3, changed=0.01, dip=0.9):
    steps = np.arange(1, 101)
    series = {
        "train/expert_evenness": (steps, np.where((steps > 20) & (steps <= 40), dip, 0.9)),
        "routing/a.mlp/evenness": ([0, 50, 100], [0.5, 0.9, evenness]),
        "routing/a.mlp/entropy": ([0, 50, 100], [1.4, 1.3, entropy]),
        "routing/a.mlp/changed_in_bf16": ([50, 100], [0.01, changed]),
    }
    curves = {name: Curve(name, np.array(at), np.array(values)) for name, (at, values) in series.items()}
    return Arm(Path(), Request("blockwise", seed, 100), {}, curves, [])


@pytest.mark.parametrize(
    ("candidates", "statuses", "text"),
    [
        ([{}, {"evenness": 0.8}], ("pass", "pass"), "0.89 times as even"),
        ([{}, {"evenness": 0.5}], ("warn", "pass"), "in a.mlp at step 100 of seed 1"),
        ([{"evenness": 0.5}], ("warn", "pass"), "0.56 times"),
        ([{"evenness": 0.55}, {"evenness": 0.5}], ("fail", "pass"), "the routing collapses"),
        ([{"dip": 0.5}, {"dip": 0.4}], ("fail", "pass"), "over steps 21 to 40 of seed 1"),
        ([{"evenness": np.nan}, {}], ("warn", "pass"), "0.00 times"),
        ([{}, {"entropy": 0.9}], ("pass", "warn"), "0.69 times the baseline's"),
        ([{}, {"entropy": 1.7}], ("pass", "warn"), "1.31 times the baseline's"),
        ([{"changed": 0.2}, {}], ("pass", "warn"), "20.0% of the routes change"),
    ],
)
def test_load_and_routing_are_judged_against_the_baseline(candidates, statuses, text):
    findings = judge_routing([(arm(seed, **each), arm(seed)) for seed, each in enumerate(candidates)], "blockwise")
    assert tuple(each.status for each in findings) == statuses
    assert text in " ".join(each.message for each in findings)


def test_an_arm_without_a_record_of_its_routing_is_no_pass():
    blind = Arm(Path(), Request("blockwise", 0, 100), {}, {}, [])
    assert {each.status for each in judge_routing([(blind, arm(0))], "blockwise")} == {"skipped"}
    assert judge_routing([(blind, blind)], "blockwise") == []


@pytest.mark.slow
def test_a_flow_judges_experts_in_every_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    code = main(["run", *SMALL, "recipes=[blockwise]", "train.steps=50", "parity.margin=3", "--json", "report.json"])
    checks = {(each["stage"], each["check"]) for each in json.loads(Path("report.json").read_text())["findings"]}
    assert code == 0
    assert checks >= {("conformance", "grouped"), ("stability", "expert_load"), ("throughput", "speed")}
