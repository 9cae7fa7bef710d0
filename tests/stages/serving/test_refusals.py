"""`port` names what is wrong, writes nothing, and leaves its source alone."""

import json
import os
import pickle
import signal

import pytest
import torch

from fp8gate.pipelines.cli import main
from fp8gate.stages.serving.checkpoint.safetensors_io import Writer

FP8 = torch.ones(4, 4).to(torch.float8_e4m3fn)
SOUND = {"a.weight": FP8, "a.weight_scale": torch.tensor(1.0)}
BF16 = {"a.weight": torch.ones(4, 4).bfloat16()}


def contents(folder):
    return {each: each.is_file() and each.read_bytes() for each in folder.rglob("*") if each.name != "report.json"}


@pytest.fixture
def refused(port, tmp_path):
    def check(cause, source, *options, destination=tmp_path / "new" / "out"):
        before = contents(tmp_path)
        report = port(source, destination, "--to", "fnuz", *options)
        assert (report["code"], report["verdict"]) == (2, "error")
        assert cause in report["errors"][0]
        assert contents(tmp_path) == before

    return check


@pytest.mark.parametrize(
    ("cause", "tensors"),
    [
        ("a.weight is FP8 but has no scale", {"a.weight": FP8}),
        ("has two scales", SOUND | {"a.weight_scale_inv": torch.tensor(1.0)}),
        ("does not fit a.weight", SOUND | {"a.weight_scale": torch.ones(3, 1)}),
        ("does not fit a.weight", SOUND | {"a.weight_scale": torch.ones(2)}),
        ("negative, NaN or infinite", SOUND | {"a.weight_scale": torch.tensor(torch.nan)}),
        ("is I32", SOUND | {"a.weight_scale": torch.tensor(1).int()}),
        ("not known what it scales", SOUND | {"a.pre_quant_scale": torch.ones(4)}),
        ("only symmetric", SOUND | {"a.weight_zero_point": FP8[:1].clone()}),
        ("flavours are mixed", SOUND | {"b.weight": FP8.clone().view(torch.float8_e4m3fnuz)}),
        ("no tensor of an FP8 dtype", SOUND | {"a.weight": FP8.view(torch.uint8)}),
        ("cannot be adjusted", SOUND | {"a.input_scale": torch.tensor(3e38)}),
        ("b.weight holds NaN or infinity", BF16 | {"b.weight": torch.full((4, 4), torch.inf)}),
        ("nothing to quantise", {"embed.weight": torch.ones(4, 4)}),
        ("holds no tensor", {}),
    ],
)
def test_tensors(saved, refused, cause, tensors):
    refused(cause, saved(tensors))


@pytest.mark.parametrize(
    ("cause", "quantization"),
    [
        ("quantised with awq", {"quant_method": "awq"}),
        ("quantised to int4", {"config_groups": {"0": {"weights": {"type": "int", "num_bits": 4}}}}),
        ("config's blocks of [3, 3]", {"weight_block_size": [3, 3]}),
        ("two whole numbers", {"weight_block_size": "128"}),
        ("not a JSON object", "fp8"),
        ("where a JSON object belongs", {"config_groups": {"0": {"weights": "fp8"}}}),
    ],
)
def test_configs(saved, refused, cause, quantization):
    refused(cause, saved(SOUND | {"a.weight_scale": torch.ones(2, 2)}, config={"quantization_config": quantization}))


def test_a_file_cut_at_any_length_is_called_truncated(saved, refused):
    file = saved(SOUND) / "model.safetensors"
    whole = file.read_bytes()
    for length in (0, 5, 8, 9, 40, len(whole) - 20, len(whole) - 1):
        file.write_bytes(whole[:length])
        refused("is truncated", file.parent)
    file.write_bytes(whole + b"more")
    refused("damaged", file.parent)
    file.write_bytes(whole.replace(b"[4,4]", b"[4,5]"))
    refused("damaged", file.parent)


def test_pickles_are_never_loaded(tmp_path, refused):
    (folder := tmp_path / "source").mkdir()
    torch.save(BF16, folder / "pytorch_model.bin")
    refused("pytorch_model.bin is a pickle", folder)
    refused("is a pickle", folder / "pytorch_model.bin")
    (folder / "model.safetensors").write_bytes(pickle.dumps(list(range(99))))
    refused("is a pickle", folder)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("Git LFS", folder)


def test_shards(saved, refused):
    folder = saved(SOUND, {"b": torch.ones(1)})
    index = folder / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": places | {"c": places["b"]}}))
    refused("does not hold it", folder)
    index.write_text(json.dumps({"weight_map": places | {"b": "../elsewhere.safetensors"}}))
    refused("not a file beside it", folder)
    index.write_text(json.dumps({"weight_map": places}))
    refused("one of 2 shards", folder / places["b"])
    (folder / places["b"]).unlink()
    refused("is missing", folder)
    index.unlink()
    refused("holds 1 of 2", folder)


def test_destinations(saved, refused, port, tmp_path):
    source, taken = saved(SOUND, config={}), saved(BF16, name="taken")
    (tmp_path / "link").symlink_to(source)
    for destination in (source, source / "fnuz", tmp_path / "link" / "fnuz"):
        refused("the source is never changed", source, destination=destination)
    refused("exists already", source, destination=taken)
    refused("is not a folder", source, destination=taken / "model.safetensors" / "out")
    before = contents(source)
    assert main(["port", str(source), str(tmp_path / "out"), "--to", "ocp", "--json", str(source / "config.json")]) == 2
    (tmp_path / "out").mkdir()
    folder = (tmp_path / "out").stat().st_ino
    assert port(source, tmp_path / "out", "--to", "fnuz")["code"] == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert (tmp_path / "out").stat().st_ino == folder, "it could be a mount point"
    assert contents(source) == before


def test_options(saved, refused, tmp_path):
    bf16, fp8 = saved(BF16), saved(SOUND, name="fp8")
    refused("does not exist", tmp_path / "absent")
    refused("--weights does not apply", fp8, "--weights", "block")
    refused("add --calibrate", bf16, "--activations", "static")
    refused("add --calibrate", bf16, "--calibration-tokens", 5)
    refused("dynamic activations only", bf16, "--weights", "block", "--activations", "static", "--calibrate", fp8)
    refused("matches no layer", bf16, "--exclude", "b")
    refused("config.json", bf16, "--calibrate", fp8)
    refused("Conv1D", saved(BF16, config={"model_type": "gpt2"}, name="gpt2"))


def test_a_port_that_is_terminated_leaves_nothing(saved, port, tmp_path, monkeypatch):
    source = saved(SOUND)
    before = contents(tmp_path)
    monkeypatch.setattr(Writer, "finish", lambda self: os.kill(os.getpid(), signal.SIGTERM))
    assert port(source, tmp_path / "out", "--to", "fnuz")["code"] == 130
    assert contents(tmp_path) == before


def test_a_readers_cure_is_given_as_a_flag_and_users_text_is_left_alone(llama, refused, tmp_path):
    (data := tmp_path / "data.field.jsonl").write_text('{"body": "text"}\n')
    cause = "data.field.jsonl, line 1 has no field 'text', only body; choose one with --field"
    refused(cause, llama, "--calibrate", data)
