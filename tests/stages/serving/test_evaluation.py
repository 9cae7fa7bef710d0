"""The serving stage on tiny models."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fp8gate.pipelines.cli import main
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.serving.checkpoint.activation_ranges import calibrate
from fp8gate.stages.serving.checkpoint.quantization_config import Scheme
from fp8gate.stages.serving.evaluation import evaluate, held_out_windows, judge_serving, require_servable
from fp8gate.stages.serving.layer_errors import layer_costs
from fp8gate.stages.serving.served_model import Served, Variant
from fp8gate.stages.serving.variants import quantise_model
from fp8gate.stages.training.kept_weights import WEIGHTS_FILE, save_weights
from fp8gate.stages.training.workload import open_workload
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Status, Verdict

CPU = torch.device("cpu")
OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FEW = ("serving.tokens=512", "serving.variants=[ocp_kv]")


@pytest.fixture
def opened(tokens):
    def open_(*overrides):
        data = ["data=tokens", f"data.path={tokens}", "data.vocabulary=64", "serving.calibration_tokens=1024"]
        config = load_config(["stages=[serving]", "train.sequence_length=32", *data, *overrides])
        return config, open_workload(config, CPU)

    return open_


@pytest.fixture
def pretrained(llama):
    return "model=hf", f"model.name={llama}", "model.pretrained=true"


@pytest.fixture
def judged(opened, pretrained):
    def judge(*overrides):
        findings = judge_serving(*opened(*pretrained, *overrides), CPU, "checkpoint")
        return Report(findings).verdict, {each.check: each for each in findings}

    return judge


@pytest.fixture(scope="module")
def ported(llama, tokens, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ported")
    calibration = ["--calibrate", str(tokens), "--calibration-tokens", "2048", "--sequence-length", "32"]
    assert main(["port", str(llama), str(folder / "ocp"), "--to", "ocp", *calibration]) == 0
    assert main(["port", str(folder / "ocp"), str(folder / "fnuz"), "--to", "fnuz"]) == 0
    return folder


@pytest.fixture
def tampered(ported, tmp_path):
    """`change(name, tensor)` gives the tensor to store, or None to drop it."""

    def tamper(change, flavour="ocp"):
        folder = shutil.copytree(ported / flavour, tmp_path / "tampered")
        (folder / "model.safetensors.index.json").unlink()
        for file in folder.glob("*.safetensors"):
            changed = {name: change(name, each.clone()) for name, each in load_file(file).items()}
            save_file({name: each for name, each in changed.items() if each is not None}, file)
        return f"serving.checkpoint={folder}"

    return tamper


def test_a_sound_checkpoint_passes_in_all_four_variants(judged, ported):
    verdict, found = judged(f"serving.checkpoint={ported / 'fnuz'}", "serving.tokens=4096")
    assert verdict is Verdict.PASS
    kl = {name: found[f"{name}/kl"].value for name in ("ocp", "ocp_kv", "fnuz", "fnuz_kv")}
    assert 0 < kl["ocp"] < kl["ocp_kv"]
    assert (kl["fnuz"], kl["fnuz_kv"]) == pytest.approx((kl["ocp"], kl["ocp_kv"]), rel=0.05)
    assert found["fnuz/accuracy"].limit == 0.3
    assert len(found["layers"].details["costs"]) == 14 + 4


def test_the_stage_quantises_bf16_as_port_does(judged, llama, port, tmp_path):
    port(llama, tmp_path / "fp8", "--to", "fnuz", "--weights", "tensor")
    same = ("serving.tokens=512", "serving.variants=[fnuz]")
    _, written = judged(f"serving.checkpoint={tmp_path / 'fp8'}", *same)
    _, own = judged(f"serving.checkpoint={llama}", "serving.weights=tensor", *same)
    assert own["fnuz/loss"] == written["fnuz/loss"]


@pytest.mark.parametrize(("flavour", "old", "new"), [("ocp", OCP, FNUZ), ("fnuz", FNUZ, OCP)])
@pytest.mark.parametrize("mend_zeros", [False, True])
def test_relabelled_bytes_fail(judged, tampered, flavour, old, new, mend_zeros):
    def relabel(name, tensor):
        if tensor.dtype != old:
            return tensor
        codes = tensor.view(torch.uint8)
        return (torch.where(codes == 0x80, 0, codes) if mend_zeros else codes).view(new)

    verdict, found = judged(tampered(relabel, flavour), *FEW)
    assert verdict is Verdict.FAIL
    assert f"{flavour.upper()} bytes labelled" in found["weights"].message
    # The data shows it too, without the check of the weights.
    assert Status.FAIL in {each.status for check, each in found.items() if check.startswith("ocp_kv/")}


@pytest.mark.parametrize(
    ("scale", "culprit"),
    [("1.mlp.down_proj.input_scale", "model.layers.1.mlp.down_proj"), ("0.self_attn.v_scale", "0.self_attn.v ")],
)
def test_a_scale_that_clips_fails_and_its_layer_is_named(judged, tampered, scale, culprit):
    verdict, found = judged(tampered(lambda name, each: each / 100 if name.endswith(scale) else each), *FEW)
    assert (verdict, found["weights"].status) == (Verdict.FAIL, Status.PASS)
    assert culprit in found["layers"].message.split(",")[0]


def test_damage_outside_fp8_is_seen(judged, tampered):
    assert judged(tampered(lambda name, each: each * 2 if name == "model.norm.weight" else each), *FEW)[0] == "fail"


@pytest.mark.parametrize(("dropped", "cause"), [("input_scale", "no input_scale"), ("model.norm.weight", "lacks")])
def test_an_incomplete_checkpoint_is_not_judged(judged, tampered, dropped, cause):
    with pytest.raises(CannotJudge, match=cause):
        judged(tampered(lambda name, each: None if name.endswith(dropped) else each), *FEW)


def test_a_changed_config_is_not_judged(judged, tampered, tmp_path):
    setting, file = tampered(lambda name, each: each), tmp_path / "tampered" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.5}))
    with pytest.raises(CannotJudge, match="rms_norm_eps"):
        judged(setting, *FEW)


@pytest.mark.parametrize("entry", ["model.layers.1.mlp.down_proj", "re:.*down_proj$"])
def test_an_fp8_layer_that_the_config_ignores_fails(judged, tampered, tmp_path, entry):
    setting, file = tampered(lambda name, each: each), tmp_path / "tampered" / "config.json"
    file.write_text(file.read_text().replace('"ignore": [', f'"ignore": ["{entry}",'))
    assert "down_proj is stored in FP8" in judged(setting, *FEW)[1]["config"].message


def test_a_bf16_layer_that_the_config_does_not_ignore_fails(judged, tampered):
    layer = "model.layers.0.mlp.down_proj."
    setting = tampered(
        lambda name, each: (each.bfloat16() if name.endswith("weight") else None) if layer in name else each
    )
    assert judged(setting, *FEW)[1]["config"].status is Status.FAIL


def test_missing_cache_scales_are_told(judged, tampered):
    _, found = judged(tampered(lambda name, each: None if name.endswith(("k_scale", "v_scale")) else each), *FEW)
    assert found["kv_scales"].status is Status.WARN


def test_a_cache_that_cannot_be_seen_is_no_pass(judged):
    verdict, found = judged(
        "+model.config.attn_implementation=eager", "serving.tokens=4096", "serving.variants=[ocp,ocp_kv]"
    )
    assert (verdict, found["ocp_kv"].status, found["ocp/loss"].status) == ("inconclusive", "skipped", "pass")


def test_the_layers_costs_are_near_those_measured_one_at_a_time(opened, pretrained):
    config, workload = opened(*pretrained, "serving.tokens=1024")
    served, windows = Served(workload.model(), CPU), held_out_windows(config, workload)
    seen, layers = calibrate(served, [windows]), [name for name in served.layout.plain if ".0." in name]
    whole = quantise_model(served, layers, Scheme(weights="channel"), seen).variants(["ocp"], [], CPU)["ocp"]
    estimated = layer_costs(served, whole, [windows[:, :-1]] * 4)
    alone = {name: Variant({name: each}) for name, each in whole.layers.items()}
    answers, _ = evaluate(served, alone, windows, lambda share: None)
    measured = {name: answers[name].kl.mean() for name in alone}
    assert sum(estimated.values()) == pytest.approx(sum(measured.values()), rel=0.5)
    assert np.corrcoef([[estimated[name], measured[name]] for name in alone], rowvar=False)[0, 1] > 0.9


@pytest.mark.parametrize("model", ["tiny", "moe"])
def test_an_untrained_built_in_model_runs_in_fp8_but_is_no_pass(opened, tmp_path, model):
    config, workload = opened(f"model={model}", *FEW)
    save_weights(workload.model().state_dict(), tmp_path)
    found = {each.check: each for each in judge_serving(config, workload, CPU, "recipe", tmp_path / WEIGHTS_FILE)}
    assert found["baseline"].status is Status.INCONCLUSIVE
    costs = found["layers"].details["costs"]
    assert costs["blocks.0.attention.k"] > 0
    assert any(cost > 0 for name, cost in costs.items() if "mlp.down" in name)


def test_what_cannot_be_served_is_refused_before_training(opened, ported, llama):
    for cause, *overrides in (
        ("add model=hf", f"serving.checkpoint={llama}"),
        ("name its BF16 weights", f"serving.checkpoint={ported / 'ocp'}", "model=hf", f"model.name={llama}"),
        ("at least 8 held-out windows", "serving.tokens=10"),
    ):
        with pytest.raises(CannotJudge, match=cause):
            require_servable(*opened(*overrides))


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["tiny", "moe"])
@pytest.mark.parametrize("source", ["bf16", "fp8"])
def test_a_gpu_measures_what_the_cpu_does(opened, port, tmp_path, model, source):
    settings = [f"model={model}", "serving.tokens=2048", f"serving.checkpoint={tmp_path / WEIGHTS_FILE}"]
    save_weights(opened(*settings)[1].model().state_dict(), tmp_path)
    if source == "fp8":
        port(tmp_path / WEIGHTS_FILE, tmp_path / "fp8", "--to", "fnuz", "--weights", "block")
        settings += [f"serving.baseline={tmp_path / WEIGHTS_FILE}", f"serving.checkpoint={tmp_path / 'fp8'}"]
    config, found = opened(*settings)[0], []
    for device in (CPU, torch.device("cuda")):
        findings = judge_serving(config, open_workload(config, device), device, "checkpoint")
        found.append({each.check: each.value for each in findings if each.check.endswith("/kl")})
    assert len(found[0]) == 4
    assert found[1] == pytest.approx(found[0], rel=0.25)
