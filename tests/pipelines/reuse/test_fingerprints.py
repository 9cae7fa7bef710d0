import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import fp8gate
from fp8gate.pipelines.reuse import fingerprints
from fp8gate.pipelines.reuse.arm_fingerprints import folder_name
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.training.environment import code_digest
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import Request

TOKENS = ["data=tokens", "data.path=here"]
SETUP = Setup(
    hardware={"name": "H100"},
    versions={"transformer_engine": "2.12.0"},
    variables={},
    code_digest="code",
    data_digest="data",
    workload_digest=None,
    parameters=1,
    epochs=None,
    backends={"blockwise": "te"},
    emulated=(),
)
ARMS = {"bf16": Request("bf16", 0, 150), "blockwise": Request("blockwise", 0, 150)}


def invalidated(overrides=(), **setup):
    before, after = (load_config(TOKENS), SETUP), (load_config([*TOKENS, *overrides]), replace(SETUP, **setup))
    return {name for name, request in ARMS.items() if folder_name(request, *before) != folder_name(request, *after)}


@pytest.mark.parametrize(
    ("override", "arms"),
    [
        ("train.learning_rate=1e-3", {"bf16", "blockwise"}),
        ("model.layers=3", {"bf16", "blockwise"}),
        ("data.vocabulary=999", {"bf16", "blockwise"}),
        ("optimiser={_target_:torch.optim.SGD}", {"bf16", "blockwise"}),
        ("flavour=fnuz", {"blockwise"}),
        ("recipe.blockwise.amax_floor=1e-4", {"blockwise"}),
        ("layers.exclude=[]", {"blockwise"}),
        ("recipe.delayed.history=16", set()),
        ("parity.margin=0.5", set()),
        ("data.path=moved", set()),
        ("workers=3", set()),
    ],
)
def test_a_setting_invalidates_the_arms_that_it_can_change(override, arms):
    assert invalidated([override]) == arms


@pytest.mark.parametrize("key", ["hardware", "versions", "variables", "code_digest", "data_digest", "workload_digest"])
def test_so_does_the_environment(key):
    assert invalidated(**{key: "other"}) == set(ARMS)


@pytest.mark.parametrize(
    "name",
    ["kernels/linear.py", "pipelines/jobs/arm.py", "validation/rules/live_divergence.py", "validation/logs/console.py"],
)
def test_so_does_any_of_fp8gates_own_code(name, tmp_path, monkeypatch):
    shutil.copytree(Path(fp8gate.__file__).parent, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    before = code_digest.__wrapped__()
    monkeypatch.setattr(fp8gate, "__file__", str(tmp_path / "copy" / "__init__.py"))
    assert code_digest.__wrapped__() == before
    with (tmp_path / "copy" / name).open("a") as file:
        file.write("CHANGED = True\n")
    assert code_digest.__wrapped__() != before


def test_backends_share_the_baseline():
    assert invalidated(backends={"blockwise": "native"}) == {"blockwise"}


def changed(overrides=(), **setup):
    def keys(config, setup):
        job = fingerprints.of_job("conformance", ["blockwise"], config, setup)
        whole = {name: getattr(fingerprints, f"of_{name}")(config, setup) for name in ("flow", "workload", "trials")}
        return whole | {"job": job}

    usual, first = replace(SETUP, hardware={"name": "H100", "device": "cuda"}), [*TOKENS, "recipes=[blockwise]"]
    before, after = keys(load_config(first), usual), keys(load_config([*first, *overrides]), replace(usual, **setup))
    return {name for name in before if before[name] != after[name]}


@pytest.mark.parametrize(
    ("overrides", "setup", "keys"),
    [
        (["workers=3"], {}, set()),
        (["parity.margin=0.5", "stages=[conformance]"], {}, {"flow"}),
        (["parity.seeds=[4,5,6]"], {}, {"flow", "job"}),
        (["probes.interval=7"], {}, {"flow", "job"}),
        (["throughput.rounds=9"], {}, {"flow", "job"}),
        (["recipe.blockwise.amax_floor=1e-4"], {}, {"flow", "job", "trials"}),
        ([], {"workload_digest": "a helper module changed"}, {"flow", "job", "trials"}),
        ([], {"versions": {"transformer_engine": "2.13.0"}}, {"flow", "job", "trials"}),
        ([], {"backends": {"blockwise": "native"}}, {"flow", "job", "trials"}),
        ([], {"data_digest": "other"}, {"flow", "job", "trials", "workload"}),
        (["model.layers=3"], {}, {"flow", "job", "trials", "workload"}),
    ],
)
def test_what_makes_another_flow_job_trial_or_workload(overrides, setup, keys):
    assert changed(overrides, **setup) == keys
