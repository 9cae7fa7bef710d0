"""FP8 checkpoints change flavour. ml_dtypes says what a byte is worth, and safetensors reads and writes the files."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.serving.checkpoint import safetensors_io
from fp8gate.stages.serving.checkpoint.flavours import to_flavour

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
CODES = torch.arange(256, dtype=torch.uint8).view(16, 16)
ONE, LEAST, FNUZ_240 = 0x38, 0x01, 0x7F


def worth(tensor):
    oracle = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."))
    return tensor.view(torch.uint8).numpy().view(oracle).astype(np.float64)


def dequantised(tensors, name="a.weight", scale="a.weight_scale", block=None):
    values, grid = worth(tensors[name]), tensors[scale].double().numpy()
    if block:
        grid = grid.repeat(block[0], -2).repeat(block[1], -1)[..., : values.shape[-2], : values.shape[-1]]
    return values * grid


def read(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def codes(values, dtype):
    return torch.tensor(values, dtype=torch.uint8).view(dtype)


def test_every_e4m3_code_keeps_its_value_there_and_back(saved, port, tmp_path):
    source = {"a.weight": CODES.view(OCP), "a.weight_scale": torch.tensor(0.0123)}
    there = port(saved(source), tmp_path / "fnuz", "--to", "fnuz")
    back = port(tmp_path / "fnuz", tmp_path / "ocp", "--to", "ocp")
    for report, flavour, dtype in ((there, "fnuz", FNUZ), (back, "ocp", OCP)):
        written = read(tmp_path / flavour)
        assert (report["code"], written["a.weight"].dtype) == (0, dtype)
        np.testing.assert_array_equal(dequantised(written), dequantised(source))
        assert report["tensors"]["a.weight"] == {"values": 256, "changed": 0, "largest_change": 0, "nans": 2}
        assert written["a.weight"].view(torch.uint8).flatten()[0x80] == 0


@pytest.mark.parametrize("dtype", [OCP, FNUZ, torch.float8_e5m2, torch.float8_e5m2fnuz])
def test_a_code_alone_under_its_scale_is_kept_unless_it_is_infinite(saved, port, tmp_path, dtype):
    source = {"a.weight": CODES.view(256, 1).view(dtype), "a.weight_scale": torch.full((256, 1), 0.3)}
    report = port(saved(source), tmp_path / "out", "--to", "ocp" if "fnuz" in str(dtype) else "fnuz")
    expected = dequantised(source)
    infinite = np.isinf(expected)
    np.testing.assert_array_equal(dequantised(read(tmp_path / "out")), np.where(infinite, np.nan, expected))
    assert report["tensors"]["a.weight"]["changed"] == infinite.sum() == (2 if dtype == torch.float8_e5m2 else 0)


def test_only_a_block_with_both_240_and_the_least_values_loses_any(saved, port, tmp_path):
    rows = [[FNUZ_240, ONE, ONE], [LEAST, LEAST, ONE], [FNUZ_240, LEAST, 0x83]]
    source = {"a.weight": codes(rows, FNUZ), "a.weight_scale": torch.full((3, 1), 4.0)}
    report = port(saved(source), tmp_path / "out", "--to", "ocp")
    change = np.abs(dequantised(read(tmp_path / "out")) - dequantised(source))
    assert change.tolist() == [[0, 0, 0], [0, 0, 0], [0, 4 * 2**-10, 4 * 2**-10]]
    assert report["tensors"]["a.weight"] == {"values": 9, "changed": 2, "largest_change": 4 * 2**-10, "nans": 0}
    assert "WARN  a.weight  2 of 9 values cannot be kept" in report["printed"]


@given(st.integers(0, 2**32 - 1), st.sampled_from([(1, 1), (8, 1), (2, 2), (8, 4)]))
def test_fnuz_to_ocp_is_exact_wherever_some_descale_allows(seed, grid):
    random = np.random.default_rng(seed)
    data = codes(random.choice([FNUZ_240, LEAST, 2, ONE, 0xFE], (8, 8), p=[0.03, 0.03, 0.3, 0.34, 0.3]), FNUZ)
    source = Quantised(data, torch.from_numpy(random.uniform(0.1, 9, grid)).float())
    ported, block = to_flavour(source, "ocp"), (8 // grid[0], 8 // grid[1])
    before, after = (worth(each.data) * np.kron(each.descale.double(), np.ones(block)) for each in (source, ported))

    def anywhere(mask):
        return mask.reshape(grid[0], block[0], grid[1], block[1]).any((1, 3))

    torn = anywhere(worth(data) == 240) & anywhere(worth(data) == 2**-10)
    assert (anywhere(before != after) == torn).all()


@pytest.mark.parametrize(
    ("shape", "grid", "block"),
    [((300, 200), (3, 2), (128, 128)), ((3, 130, 64), (3, 130, 2), (1, 32)), ((2, 300, 7), (2, 1, 1), (300, 7))],
)
def test_ragged_blocks_and_stacked_experts_in_small_pieces(saved, port, tmp_path, monkeypatch, shape, grid, block):
    monkeypatch.setattr(safetensors_io, "PIECE", 500)
    random = np.random.default_rng(0)
    data = random.integers(16, 127, shape)
    data.reshape(-1)[-1] = FNUZ_240
    data.reshape(-1)[0] = LEAST
    weights = {"mlp.down": codes(data, FNUZ), "norm": torch.randn(1001).bfloat16()}
    scales = {"mlp.down_scale_inv": torch.rand(grid) + 0.1}
    assert port(saved(weights, scales), tmp_path / "out", "--to", "ocp")["verdict"] == "pass"
    written, names = read(tmp_path / "out"), ("mlp.down", "mlp.down_scale_inv", block)
    np.testing.assert_array_equal(dequantised(written, *names), dequantised(weights | scales, *names))
    assert torch.equal(written["norm"], weights["norm"])
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in written.values())
    assert all(name in load_file(tmp_path / "out" / file) for name, file in index["weight_map"].items())


@pytest.mark.parametrize(
    ("stack", "stored"), [((), (2, 1, 3, 1)), ((), (2, 3, 1)), ((), (2, 3, 1, 1)), ((4,), (4, 2, 1, 3, 1))], ids=str
)
def test_a_grid_of_scales_may_keep_axes_of_one(saved, port, tmp_path, stack, stored):
    random = torch.Generator().manual_seed(0)
    weight, grid = torch.randn(*stack, 32, 48, generator=random).to(OCP), torch.rand(*stack, 2, 3, generator=random)
    source = saved({"a.weight": weight, "a.weight_scale": grid.view(stored)})
    expected = dequantised({"a.weight": weight, "a.weight_scale": grid}, block=(16, 16))
    for flavour in ("fnuz", "ocp"):
        assert port(source, tmp_path / flavour, "--to", flavour)["code"] == 0
        written = read(source := tmp_path / flavour)
        assert written["a.weight_scale"].shape == stored
        written["a.weight_scale"] = written["a.weight_scale"].view(grid.shape)
        np.testing.assert_array_equal(dequantised(written, block=(16, 16)), expected)


@pytest.mark.parametrize("pair", [("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")])
def test_the_pairs_of_qwens_linear_attention_are_one_layer_each(saved, port, tmp_path, pair):
    first, second = (f"model.linear_attn.{name}.weight" for name in pair)
    source = saved({first: torch.ones(4, 4), second: torch.full((4, 4), 7.0), "model.out.weight": torch.ones(4, 4)})
    port(source, tmp_path / "shared", "--to", "ocp", "--weights", "tensor")
    assert [float(read(tmp_path / "shared")[f"{name}_scale"]) for name in (first, second)] == [7 / 448] * 2
    report = port(source, tmp_path / "excluded", "--to", "ocp", "--exclude", f"*.{pair[1]}")
    assert list(report["tensors"]) == ["model.out.weight"]


def test_the_input_of_multi_token_prediction_stays_in_bf16(saved, port, tmp_path):
    wide = ["model.layers.61.eh_proj", "model.mtp_layers.0.input_proj", "model.mtp_linear_proj.0"]
    source = saved({f"{name}.weight": torch.ones(4, 4) for name in (*wide, "model.layers.61.o_proj")}, config={})
    assert list(port(source, tmp_path / "out", "--to", "ocp")["tensors"]) == ["model.layers.61.o_proj.weight"]
    assert set(wide) < set(json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["ignore"])


def test_static_scales_and_the_config_follow_and_nothing_else_does(saved, port, tmp_path):
    doubled = ["a.weight_scale", "a.input_scale", "attn.k_scale", "attn.v_scale", "attn.k_proj.output_scale"]
    source = {name: torch.tensor([0.25]) for name in (*doubled, "a.input_scale_ub", "logit_scale", "a.bias")}
    source |= {"a.weight": CODES[:4].view(OCP), "other.q_scale": torch.full((8,), 0.25), "empty": torch.ones(0, 3)}
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "static"}
    folder = saved(source, config={"quantization_config": quantization, "hidden_size": 16})
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("old")
    report = port(folder, tmp_path / "out", "--to", "fnuz")
    written = read(tmp_path / "out")
    for name in source.keys() - {"a.weight"}:
        assert torch.equal(written[name], source[name] * (2 if name in doubled else 1)), name
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config == {"quantization_config": quantization | {"fmt": "e4m3fnuz"}, "hidden_size": 16}
    assert {each.name for each in (tmp_path / "out").iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    assert "pytorch_model.bin" in report["printed"]
    assert "take OCP only" in report["printed"]


@pytest.mark.parametrize(("dtype", "scale", "flavour"), [(OCP, 60000.0, "fnuz"), (FNUZ, 3 * 2**-24, "ocp")])
def test_a_half_precision_scale_is_widened_where_it_must_be(saved, port, tmp_path, dtype, scale, flavour):
    source = {"a.weight": CODES[:7].view(dtype), "a.weight_scale": torch.tensor(scale).half()}
    port(saved(source), tmp_path / "out", "--to", flavour)
    np.testing.assert_array_equal(dequantised(read(tmp_path / "out")), dequantised(source))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_e8m0_scales_step_by_one_unless_they_are_at_their_end(saved, port, tmp_path, dtype):
    source = {"a.weight": codes([[ONE], [ONE]], FNUZ), "a.scale": codes([[127], [0]], dtype)}
    assert port(saved(source), tmp_path / "out", "--to", "ocp")["tensors"]["a.weight"]["changed"] == 0
    written = read(tmp_path / "out")
    assert written["a.scale"].view(torch.uint8).tolist() == [[126], [0]]
    assert worth(written["a.weight"]).tolist() == [[1.0], [0.5]]


def test_the_same_flavour_keeps_every_value(saved, port, tmp_path):
    source = {"a.weight": CODES.view(FNUZ), "a.weight_scale": torch.tensor(3.0)}
    port(saved(source), tmp_path / "out", "--to", "fnuz")
    np.testing.assert_array_equal(dequantised(read(tmp_path / "out")), dequantised(source))


@pytest.mark.parametrize("flavour", ["ocp", "fnuz"])
@pytest.mark.parametrize(("weights", "block"), [("tensor", (300, 260)), ("channel", (1, 260)), ("block", (128, 128))])
def test_bf16_is_quantised_as_the_oracle_does(saved, port, tmp_path, monkeypatch, weights, block, flavour):
    monkeypatch.setattr(safetensors_io, "PIECE", 5000)
    torch.manual_seed(0)
    exact = (torch.randn(300, 260) * torch.rand(300, 1)).bfloat16()
    wide = {name: torch.randn(8, 8).bfloat16() for name in ("embed_tokens.weight", "lm_head.weight", "mlp.gate.weight")}
    source = saved({"a.weight": exact} | wide) / "model.safetensors"
    assert port(source, tmp_path / "out.safetensors", "--to", flavour, "--weights", weights)["code"] == 0
    written, values = load_file(tmp_path / "out.safetensors"), exact.float().numpy()
    assert written["a.weight"].dtype == (OCP if flavour == "ocp" else FNUZ)
    assert all(torch.equal(written[name], each) for name, each in wide.items())
    expected = np.empty(values.shape)
    for row in range(0, 300, block[0]):
        for column in range(0, 260, block[1]):
            place = np.s_[row : row + block[0], column : column + block[1]]
            scale = np.float32(448) / np.abs(values[place]).max()
            expected[place] = (values[place] * scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) / scale
    np.testing.assert_allclose(dequantised(written, block=None if weights == "tensor" else block), expected, rtol=1e-6)


def test_layers_that_servers_fuse_share_their_scale_and_their_precision(saved, port, tmp_path):
    names = [f"{layer}.{each}_proj" for layer in "01" for each in "qkvo"]
    source = saved({f"{name}.weight": torch.full((4, 4), 1.0 + index) for index, name in enumerate(names)})
    port(source, tmp_path / "out", "--to", "ocp", "--weights", "tensor", "--exclude", "1.k_proj")
    scales = {name: round(448 * float(each)) for name, each in read(tmp_path / "out").items() if "scale" in name}
    expected = {"0.q": 3, "0.k": 3, "0.v": 3, "0.o": 4, "1.o": 8}
    assert scales == {f"{name}_proj.weight_scale": value for name, value in expected.items()}
