import functools
import json
import shlex

import pytest

from fp8gate.pipelines.cli import main
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.alone.suites import save_layer
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.conformance.in_model.router import check_mixtures
from fp8gate.stages.tools.faults.catalogue import FAULTS
from fp8gate.stages.tools.faults.trial import FaultyEngine, run_model_trial
from fp8gate.stages.tools.faults.workloads import with_workload
from fp8gate.stages.training.arm import train_arm
from fp8gate.stages.training.engines.local import LocalEngine

SMALL = ["model.layers=1", "train.steps=20", "train.evaluations=1", "train.evaluation_batches=1", "device=cpu"]


def plan_with(fault):
    own = f"recipes=[{fault.recipe}]", f"flavour={fault.flavour}", f"model={fault.model}"
    return FaultyEngine(load_config([*SMALL, *own]), fault)


def in_model(plan, evidence=None):
    (backend,) = plan.backends.values()
    return check_model(lambda config: plan.trainer(config, seed=0, backend=backend), plan.config, evidence)


def test_every_kind_is_injected():
    assert sorted({fault.kind for fault in FAULTS.values()}) == list(range(1, 40))


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("cast-truncates", "layers"),
        ("forward-in-e5m2", "layers"),
        ("output-2-percent-large", "layers"),
        ("output-tile-zeroed", "layers"),
        ("last-k-tile-dropped", "layers"),
        ("softmax-sum-in-bf16", "softmax"),
        ("norm-sum-in-bf16", "norm"),
        ("old-bytes-new-scale", "layers"),
        ("history-not-primed", "scales"),
        ("recompute-in-bf16", "recompute"),
        ("history-pushed-twice", "recompute"),
        ("history-lost-on-resume", "resume"),
        ("weights-quantised-once", "layers"),
        ("masters-through-fp8", "masters"),
        ("layers-not-converted", "audit"),
        ("experts-not-converted", "audit"),
        ("head-converted", "audit"),
    ],
)
def test_the_checks_inside_the_model_catch_it_without_the_backends_own(name, check):
    assert check in [each.check for each in in_model(plan_with(FAULTS[name])) if each.status == "fail"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["recipes=[delayed]"],
        ["recipes=[mxfp8]", "flavour=fnuz"],
        ["recipes=[rowwise]", "backend=torchao"],
        ["recipes=[delayed]", "train.accumulation=2"],
    ],
)
def test_a_healthy_model_passes_them(overrides):
    assert {each.status for each in in_model(LocalEngine(load_config(SMALL + overrides)))} == {"pass"}


def test_a_failure_names_its_layer_gemm_step_and_size_and_can_be_replayed(tmp_path):
    plan = plan_with(FAULTS["one-wgrad-shrinks-late"])
    with plan.trainer(plan.config, seed=0, backend=plan.backends["tensorwise"]) as trainer:
        _, findings = train_arm(trainer, lambda step, metrics: None, functools.partial(save_layer, tmp_path))
    (failure,) = (each for each in findings if each.status == "fail")
    assert failure.message.startswith("blocks.0.mlp.down wgrad, first seen at step 20: ")
    assert "too small" in failure.message
    assert "not so in fprop or dgrad" in failure.message
    assert failure.value == pytest.approx(0.1, abs=0.005)
    # The fault is in the wiring, so the backend alone gets these tensors right.
    assert main(shlex.split(failure.details["replay"])[1:]) == 0


@pytest.mark.parametrize(
    ("name", "check", "text"),
    [("token-to-wrong-expert", "routing", "expert 0 got"), ("router-in-bf16", "router", "as in BF16")],
)
def test_a_fault_in_the_routing_is_caught_though_it_hurts_both_arms(name, check, text):
    plan = plan_with(FAULTS[name])
    trainer = plan.trainer(plan.config, seed=0, backend=plan.backends["tensorwise"])
    findings = check_mixtures(trainer.model, trainer.evaluate, "tensorwise")
    (failure,) = (each for each in findings if each.status == "fail")
    assert failure.check == check
    assert text in failure.message


def test_each_set_up_with_experts_or_ranks_gets_one_healthy_twin():
    from fp8gate.pipelines.selftest import Case, _twins

    names = ["rare-race", "token-to-wrong-expert", "router-in-bf16", "dispatch-to-wrong-expert"]
    twins = _twins([Case(each.recipe, "ocp", 0, each, each.model, each.check) for each in map(FAULTS.get, names)])
    assert [(each.fault, each.model, each.check) for each in twins] == [
        (None, "moe", None),
        (None, "tiny", FAULTS[names[-1]].control),
    ]
    assert all((each.part is None) == bool(each.check) == bool(each.control) for each in FAULTS.values())


def test_masters_that_never_leave_fp8_fail():
    plan = plan_with(FAULTS["masters-kept-in-fp8"])
    _, findings = train_arm(plan.trainer(plan.config, seed=0, backend=plan.backends["blockwise"]), lambda *_: None)
    assert [each.check for each in findings if each.status == "fail"] == ["masters"]


@pytest.mark.parametrize("name", ["baseline-in-fp8", "baseline-in-fp16"])
def test_a_baseline_in_another_precision_fails_its_audit(name):
    plan = plan_with(FAULTS[name])
    _, (audit, *_) = train_arm(plan.trainer(plan.config, seed=0, backend=None), lambda step, metrics: None)
    assert (audit.status, audit.subject) == ("fail", "bf16")


def test_a_correct_but_coarse_recipe_ranks_its_layers_and_the_config_can_exclude_them():
    coarse = [*SMALL, "recipes=[tensorwise]", "recipe.tensorwise.amax_floor=1e7"]
    found = {
        each.check: each for each in in_model(LocalEngine(load_config([*coarse, "layers.exclude=[head,'*.mlp.*']"])))
    }
    assert (found["layers"].status, found["signal"].status) == ("pass", "fail")
    assert found["audit"].message.startswith("2 of 5 linear layers")


def selftest(tmp_path, monkeypatch, *arguments):
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path))
    code = main(["selftest", "--device", "cpu", "--json", str(tmp_path / "report.json"), *arguments])
    return code, json.loads((tmp_path / "report.json").read_text())["findings"]


def test_the_command_says_which_check_caught_each_fault(tmp_path, monkeypatch, capsys):
    faults = ["--faults", "rare-race", "gradient-scale-frozen", "backend-hidden"]
    code, findings = selftest(tmp_path, monkeypatch, *faults, "--controls", "1")
    assert (code, [each["status"] for each in findings]) == (0, ["pass"] * 4)
    assert [bool(each["details"]["caught_by"]) for each in findings] == [True, True, True, False]
    assert "Caught 3 of 3 faults" in capsys.readouterr().out


def test_a_miss_and_a_false_alarm_both_fail():
    from fp8gate.pipelines.selftest import Case, _judge
    from fp8gate.stages.tools.faults.trial import FaultTrial
    from fp8gate.validation.findings import Finding, Status

    doubt = FaultTrial(Finding("conformance", "casts", "x", Status.INCONCLUSIVE, "unsure"), 1.0)
    faulty, healthy = Case("rowwise", "ocp", 0, FAULTS["rare-race"]), Case("rowwise", "ocp", 0)
    assert {_judge(*each).status for each in [(faulty, FaultTrial(None, 1.0)), (faulty, doubt), (healthy, doubt)]} == {
        "fail"
    }


@pytest.mark.slow
def test_the_whole_selftest(tmp_path, monkeypatch):
    code, findings = selftest(tmp_path, monkeypatch)
    assert code == 0
    passed = [each["check"] for each in findings if each["status"] == "pass"]
    assert passed.count("fault") == len(FAULTS)
    assert passed.count("control") > 10


def test_a_fault_of_the_step_must_be_caught_under_attach_too():
    from fp8gate.pipelines.selftest import Case, _judge
    from fp8gate.stages.tools.faults.trial import FaultTrial
    from fp8gate.validation.findings import Finding, Status

    alarm, case = (
        Finding("x", "update", "x", Status.FAIL, "wrong"),
        Case("tensorwise", "ocp", 0, FAULTS["micro-batch-lost"]),
    )
    assert [_judge(case, FaultTrial(alarm, 1.0, attached=each)).status for each in ([alarm], [])] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("workload", "optimiser"), [("lora", "adam-in-fp8"), ("called-twice", "amsgrad"), ("own-noise", "nesterov")]
)
def test_a_varied_healthy_model_raises_no_alarm_in_the_loop_or_under_attach(workload, optimiser):
    trial = run_model_trial(with_workload(load_config([*SMALL, "recipes=[delayed]"]), workload, optimiser), seed=0)
    assert (trial.alarm, trial.attach_alarm) == (None, None)
    assert trial.attached
