import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fp8gate.conf.schema import LayersConfig
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.linear_layers import Layout, replace_conv1d
from fp8gate.stages.training.precision import Precision
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
EVERY_LAYER = LayersConfig(include=("*",), exclude=())
TINY = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": True}
HUB_CONFIGS = {
    "gpt2": TINY | {"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 2},
    "llama": TINY
    | {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 72,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Copies an example, applies edits to its files, and plans it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def plan(example, *overrides, edits=()):
        shutil.copytree(EXAMPLES / example, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "__*"))
        for name, old, new in edits:
            text = (tmp_path / name).read_text()
            assert old in text
            (tmp_path / name).write_text(text.replace(old, new))
        for file in tmp_path.glob("*.py"):
            monkeypatch.delitem(sys.modules, file.stem, raising=False)
        return LocalEngine(
            load_config(["device=cpu", "train.evaluation_batches=1", *overrides], tmp_path / "fp8gate.yaml")
        )

    yield plan
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def in_model(plan):
    plan.rehearse()
    (backend,) = plan.backends.values()
    findings = check_model(lambda config: plan.trainer(config, seed=0, backend=backend), plan.config)
    return Report(findings).verdict, {each.check: each for each in findings}


@pytest.mark.parametrize(
    ("example", "layers"), [("own_model", "4 of 5"), ("diffusion", "8 of 12"), ("own_layers", "2 of 3")]
)
def test_the_examples_conform(project, example, layers):
    verdict, found = in_model(project(example))
    assert verdict == "pass"
    assert found["audit"].message.startswith(layers)


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("module.fp8 = recipe is not None", "module.fp8 = False", "audit"),
        ("return dy @ weight,", "return 1.02 * dy @ weight,", "layers"),
        ("dy, torch.float8_e5m2", "dy, torch.float8_e4m3fn", "layers"),
    ],
)
def test_a_bug_in_the_users_own_layer_or_hook_fails(project, old, new, check):
    verdict, found = in_model(project("own_layers", edits=[("my_layers.py", old, new)]))
    assert (verdict, found[check].status) == ("fail", "fail")


def test_own_layers_that_claim_delayed_scaling_are_held_to_it(project):
    verdict, found = in_model(project("own_layers", "recipes=[delayed]"))
    assert (verdict, found["layers"].status) == ("fail", "fail")


def test_an_undeclared_fp8_class_is_never_swapped_for_ours(project):
    with pytest.raises(CannotJudge, match="a MyLinear with its own forward"):
        project("own_layers", "own_layers=null", "layers.exclude=['3']").rehearse()


@pytest.mark.parametrize(
    ("example", "edit", "message"),
    [
        ("own_model", ("fp8gate.yaml", "my_project.Mixer", "my_project.Mixre"), "cannot load model.*Mixre"),
        ("own_model", ("fp8gate.yaml", "optimiser:", "optimizer:"), "did you mean optimiser"),
        ("own_model", ("fp8gate.yaml", "direction: higher", "direction: up"), "'higher' or 'lower'"),
        ("own_model", ("my_project.py", "nn.Linear(width, 256)", "nn.Linear(width, 256).half()"), "must be FP32"),
        ("diffusion", ("diffusion.py", "images[count:]", "images[:count]"), "held-out examples are among"),
        ("diffusion", ("diffusion.py", "time), noise)", "time), noise, reduction='none')"), "scalar tensor"),
        ("diffusion", ("fp8gate.yaml", "loss:\n  _target_: diffusion.noise_loss", ""), "name your own under `loss`"),
    ],
)
def test_a_mistake_in_the_project_is_named(project, example, edit, message):
    with pytest.raises(CannotJudge, match=message):
        project(example, edits=[edit]).rehearse()


def hub_plan(folder, config, *overrides):
    (folder / "config.json").write_text(json.dumps(config))
    usual = ["model=hf", f"model.name={folder}", "recipes=[tensorwise]", "train.evaluation_batches=1", "device=cpu"]
    return LocalEngine(load_config([*usual, *overrides]))


@pytest.mark.parametrize(("name", "layers"), [("gpt2", "4 of 5"), ("llama", "7 of 8")])
def test_a_hugging_face_model_with_tied_weights_conforms(tmp_path, name, layers):
    verdict, found = in_model(hub_plan(tmp_path, HUB_CONFIGS[name]))
    assert (verdict, found["recompute"].status) == ("pass", "pass")
    assert found["audit"].message.startswith(layers)


def test_widths_that_a_backend_cannot_take_stay_in_bf16_and_are_listed(tmp_path):
    verdict, found = in_model(hub_plan(tmp_path, HUB_CONFIGS["llama"], "backend=torchao"))
    assert (verdict, found["coverage"].status) == ("pass", "warn")
    assert "72 x 64 does not divide by 16" in found["coverage"].message


def test_remote_code_runs_only_when_asked(tmp_path):
    (tmp_path / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(CannotJudge, match=r"model\.trust_remote_code"):
        hub_plan(tmp_path, {"model_type": "novel", "auto_map": {"AutoConfig": "remote.Config"}}).rehearse()
    assert not (tmp_path / "ran").exists()


def test_conv1d_becomes_the_same_function():
    from transformers.pytorch_utils import Conv1D

    model, x = nn.Sequential(Conv1D(6, 4)), torch.randn(3, 4)
    nn.init.normal_(model[0].bias)
    before = model(x)
    torch.testing.assert_close(replace_conv1d(model)(x), before)
    assert type(model[0]) is nn.Linear


def test_a_layer_under_two_names_is_replaced_under_both():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, nn.ReLU(), shared)
    Precision(model, torch.device("cpu"))
    assert model[0] is model[2] is not shared


def test_layers_that_a_stand_in_would_change_are_left_alone():
    model = nn.ModuleDict(
        {
            "a": nn.Linear(4, 4),
            "b": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "c": nn.MultiheadAttention(4, 1),
        }
    )
    selected, left_out = Layout(model).select(EVERY_LAYER, 1)
    assert (selected, list(left_out)) == (["a"], ["b", "c.out_proj"])
