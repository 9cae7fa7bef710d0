"""What `port` writes, loaded by transformers and compressed-tensors, against what the stage predicts."""

import numpy as np
import pytest
import torch

from fp8gate.conf.workload import HuggingFaceConfig
from fp8gate.stages.serving import served_model as served_module
from fp8gate.stages.serving import variants
from fp8gate.stages.serving.checkpoint.activation_ranges import calibrate
from fp8gate.stages.serving.checkpoint.find_scales import find_scales
from fp8gate.stages.serving.checkpoint.reader import open_checkpoint
from fp8gate.stages.serving.served_model import Fp8Layer, Served, Variant
from fp8gate.stages.training.models.hugging_face import load_model

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
CPU = torch.device("cpu")


@pytest.fixture
def batch(tokens):
    return torch.from_numpy(np.load(tokens)[-256:].astype(np.int64)).view(4, 64)


def predict(llama, folder, batch, name):
    config = HuggingFaceConfig(kind="hf", name=str(llama), pretrained=True, trust_remote_code=False, config={})
    served, checkpoint = Served(load_model(config, None), CPU), open_checkpoint(folder)
    cached = list(calibrate(served, [batch]).cache)
    model = variants.read_model(served, checkpoint, find_scales(checkpoint), cached)
    return served, model.variants([name], cached, CPU)[name]


def load(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    return model


@pytest.mark.parametrize(
    ("options", "variant"),
    [
        (["--weights", "tensor", "--calibrate"], "ocp_kv"),
        (["--weights", "channel", "--no-kv-cache", "--calibrate"], "ocp"),
        (["--weights", "channel"], "ocp"),
        (["--weights", "tensor", "--exclude", "*.0.self_attn.q_proj"], "ocp"),
        (["--weights", "block"], "ocp"),
    ],
)
@torch.no_grad()
def test_transformers_gives_the_predicted_logits(llama, tokens, batch, port, tmp_path, monkeypatch, options, variant):
    data = [tokens, "--calibration-tokens", 2048, "--sequence-length", 64] if "--calibrate" in options else []
    assert port(llama, tmp_path / "fp8", "--to", "ocp", *options, *data)["code"] == 0
    # Without BF16's rounding on either side, the casts see the same numbers.
    monkeypatch.setattr(served_module, "rounded", lambda x: x.float())
    served, fp8 = predict(llama, tmp_path / "fp8", batch, variant)
    if "block" in options:
        # Without a GPU, transformers dequantises this layout's weights and casts no activation.
        fp8 = Variant({name: Fp8Layer(each.weight, None) for name, each in fp8.layers.items()})
    predicted, loaded = served.logits(batch, fp8), load(tmp_path / "fp8")(batch).logits
    # A cast that tips the other way changes all later positions, so a few may differ.
    assert (loaded - predicted).abs().median() < 0.01 * (served.logits(batch) - predicted).abs().median()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
@torch.no_grad()
def test_a_mixture_of_experts_is_calibrated_and_predicted(tokens, batch, port, tmp_path, monkeypatch, family):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    sizes |= {"num_local_experts": 4} if family == "Mixtral" else {"num_experts": 4, "moe_intermediate_size": 128}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**sizes))
    model.bfloat16().save_pretrained(bf16 := tmp_path / "bf16")
    calibration = ("--calibrate", tokens, "--calibration-tokens", 512)
    assert "16 activation and 2 KV" in port(bf16, tmp_path / "static", "--to", "ocp", *calibration)["printed"]
    assert len(predict(bf16, tmp_path / "static", batch, "fnuz_kv")[1].layers) == 16

    port(bf16, tmp_path / "block", "--to", "ocp", "--weights", "block")
    monkeypatch.setattr(served_module, "rounded", lambda x: x.float())
    served, fp8 = predict(bf16, tmp_path / "block", batch, "ocp")
    weights_only = Variant({name: Fp8Layer(each.weight, None) for name, each in fp8.layers.items()})
    torch.testing.assert_close(served.logits(batch), load(bf16)(batch).logits)
    torch.testing.assert_close(served.logits(batch, weights_only), load(tmp_path / "block")(batch).logits)


def test_transformers_casts_fnuz_weights_to_ocp_which_rounds_only_the_least(llama, port, tmp_path):
    port(llama, tmp_path / "fnuz", "--to", "fnuz")
    loaded, name = load(tmp_path / "fnuz").state_dict(), "model.layers.0.mlp.up_proj.weight"
    stored = open_checkpoint(tmp_path / "fnuz").tensors[name].read()
    assert (stored.dtype, loaded[name].dtype) == (torch.float8_e4m3fnuz, torch.float8_e4m3fn)
    assert (loaded[name].float() - stored.float()).abs().max() <= 2**-10
