"""DeepSeek's latent attention. transformers' own cache holds what vLLM's does, so it is the oracle."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fp8gate.stages.serving.checkpoint.activation_ranges import calibrate
from fp8gate.stages.serving.layer_errors import layer_costs
from fp8gate.stages.serving.served_model import Served, Static, Variant

transformers = pytest.importorskip("transformers")
CPU = torch.device("cpu")
ATTENTION = [f"model.layers.{layer}.self_attn" for layer in range(2)]
BATCH = torch.arange(48)[None]


@pytest.fixture(params=["latent", "rotary"])
def deepseek(request):
    """The parameter names the part of the cache that holds the largest values."""
    torch.manual_seed(0)
    widths = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.DeepseekV3Config(**widths, **sizes, num_attention_heads=2, num_key_value_heads=2)
    model = transformers.DeepseekV3ForCausalLM(config).requires_grad_(False).eval()
    for name in ATTENTION:
        model.get_submodule(name).kv_b_proj.weight *= 10
        model.get_submodule(name).kv_a_proj_with_mqa.weight[16:] *= 64 if request.param == "rotary" else 1
    return model.bfloat16().float()


def through_own_cache(model, batch, cast=lambda tensor: tensor):
    """The logits, and the largest magnitude that each layer caches."""
    largest = []

    class Cache(transformers.DynamicCache):
        def update(self, latent, rotary, *arguments, **keywords):
            largest.append(max(float(latent.abs().max()), float(rotary.abs().max())))
            return super().update(cast(latent), cast(rotary), *arguments, **keywords)

    return model(batch, cache=Cache(config=model.config)).logits, largest


def test_port_scales_the_latent_and_the_rotary_key(deepseek, port, tmp_path):
    deepseek.save_pretrained(tmp_path / "bf16")
    np.save(tmp_path / "tokens.npy", np.tile(np.arange(48, dtype=np.uint16), 100))
    options = ["--calibrate", tmp_path / "tokens.npy", "--sequence-length", 48, "--calibration-tokens", 48]
    assert port(tmp_path / "bf16", tmp_path / "ocp", "--to", "ocp", *options)["code"] == 0
    written, (_, largest) = load_file(tmp_path / "ocp" / "model.safetensors"), through_own_cache(deepseek, BATCH)
    for which in "kv":
        covered = [448 * float(written[f"{name}.{which}_scale"]) for name in ATTENTION]
        assert covered == pytest.approx(largest, rel=0.02)


def test_the_stage_casts_what_is_cached(deepseek):
    clipping = Static(0.5 / 448, "e4m3")
    exact, clipped = (through_own_cache(deepseek, BATCH, cast)[0] for cast in (torch.clone, clipping))
    served, variant = Served(copy.deepcopy(deepseek), CPU), Variant(cache={f"{name}.k": clipping for name in ATTENTION})
    assert (served.logits(BATCH, variant) - clipped).norm() < 0.1 * (exact - clipped).norm()
    assert layer_costs(served, variant, [BATCH]).keys() == variant.cache.keys()


def test_half_a_cache_gives_no_scale(deepseek):
    deepseek.set_attn_implementation("eager")
    assert calibrate(Served(deepseek, CPU), [BATCH]).cache == {}
