import pytest
import torch

from fp8gate.kernels.backends import Unsupported, open_backend
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import ROLES, recipe_named
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.tools.faults.catalogue import FAULTS
from fp8gate.stages.tools.faults.trial import FaultyEngine
from fp8gate.stages.training.arm import train_arm
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.validation.findings import Status

pytestmark = pytest.mark.gpu

RUNS = {
    "te": ["delayed", "tensorwise", "blockwise"],
    "native": ["delayed", "tensorwise", "rowwise", "blockwise"],
    "torchao": ["tensorwise", "rowwise"],
    "emulated": ["mxfp8"],
}
CASES = [(backend, recipe) for backend, recipes in RUNS.items() for recipe in recipes]


def bad(findings):
    return [each.message for each in findings if each.status not in (Status.PASS, Status.WARN)]


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_layers_conform_inside_the_model_and_the_invariants_hold(name, recipe):
    config = load_config(["profile=commit", f"backend={name}", f"recipes=[{recipe}]"])
    plan = LocalEngine(config)
    findings = check_model(lambda each: plan.trainer(each, seed=0, backend=plan.backends[recipe]), config)
    print(*(each.message for each in findings if each.status is Status.WARN), sep="\n")
    assert not bad(findings)
    assert {"layers", "audit", "resume", "recompute", "accumulation"} <= {each.check for each in findings}


@pytest.mark.parametrize("recipe", RUNS["te"])
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_transformer_engines_bytes_and_scales_equal_the_emulations(recipe, role, dtype):
    backend = open_backend("te", recipe_named(recipe), "cuda")
    random = torch.Generator("cuda").manual_seed(0)
    for size in (1e-30, 1e-6, 1.0, 1e20):
        x = size * torch.randn(512, 1024, generator=random, device="cuda") ** 3
        x[128:256, :256] = 0
        scale = torch.full((1, 1), 7.3 / size, device="cuda") if recipe == "delayed" else None
        theirs, ours = backend.quantise(x.to(dtype), role, scale), quantise(x.to(dtype), backend.recipe, role, scale)
        assert torch.equal(theirs.descale, ours.descale)
        assert torch.equal(theirs.data.view(torch.uint8), ours.data.view(torch.uint8))


def test_what_hopper_lacks_is_refused_by_name_and_emulated_by_default():
    for name in ("te", "native"):
        with pytest.raises(Unsupported, match="mxfp8"):
            open_backend(name, recipe_named("mxfp8"), "cuda")
        with pytest.raises(Unsupported, match="has no fnuz"):
            open_backend(name, recipe_named("tensorwise", flavour="fnuz"), "cuda")
    chosen = {name: open_backend("auto", recipe_named(name), "cuda").name for name in ("blockwise", "rowwise", "mxfp8")}
    assert chosen == {"blockwise": "te", "rowwise": "native", "mxfp8": "emulated"}


MODEL_WITH_TE_LAYERS = """
import transformer_engine.pytorch as te
from torch import nn

def build():
    fused = te.LayerNormMLP(256, 512)
    return nn.Sequential(nn.Embedding(256, 256), te.Linear(256, 256), nn.GELU(), fused, nn.Linear(256, 256))
"""


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_a_model_keeps_its_own_transformer_engine_layers(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "with_te.py").write_text(MODEL_WITH_TE_LAYERS)
    (tmp_path / "own.yaml").write_text(f"model: {{_target_: with_te.build}}\nrecipes: [{recipe}]")
    plan = LocalEngine(config := load_config([], tmp_path / "own.yaml"))
    plan.rehearse()
    findings = check_model(lambda each: plan.trainer(each, seed=0, backend=plan.backends[recipe]), config)
    by_check = {each.check: each for each in findings}
    assert not bad(each for each in findings if each.required)
    assert by_check["audit"].message.startswith("3 of 4 linear layers")


@pytest.mark.parametrize("name", ["te", "torchao"])
def test_a_fault_in_one_of_the_librarys_layers_is_located(name):
    config = load_config([f"backend={name}", "recipes=[tensorwise]", "train.steps=20"])
    plan = FaultyEngine(config, FAULTS["one-wgrad-shrinks-late"])
    with plan.trainer(config, seed=0, backend=plan.backends["tensorwise"]) as trainer:
        _, findings = train_arm(trainer, lambda step, metrics: None)
    (failure,) = (each for each in findings if each.status is Status.FAIL)
    print(failure.message)
    assert failure.message.startswith("blocks.1.mlp.down wgrad, first seen at step 20: ")
    assert failure.value == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize(
    ("name", "recipe", "changes"),
    [
        ("torchao", "rowwise_with_gw_hp", []),
        ("native", "rowwise_with_gw_hp", []),
        ("te", "tensorwise", ["recipe.tensorwise.dgrad=bf16", "recipe.tensorwise.wgrad=bf16"]),
    ],
)
def test_wgrad_in_bf16_conforms_inside_the_model(name, recipe, changes):
    config = load_config(["profile=commit", f"backend={name}", f"recipes=[{recipe}]", *changes])
    plan = LocalEngine(config)
    assert not bad(check_model(lambda each: plan.trainer(each, seed=0, backend=plan.backends[recipe]), config))
