import pytest
import torch

from fp8gate.conf.decoder import DECODERS
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.throughput.measure import measure_speed
from fp8gate.stages.throughput.production_width import describe, shape_to_time, widened
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.models.llama import _rotate, _rotation

QUICK = ["device=cpu", "recipes=[tensorwise]", "throughput.rounds=3", "throughput.steps=1", "model.width=64"]


@pytest.mark.parametrize(
    ("settings", "on_fp8_hardware", "expected"),
    [
        ([], True, "one layer of width 4096, FFN 14336, 4 x 4096 tokens"),
        (["model=moe"], True, "one layer of width 4096, FFN 7168 in each of 4 experts, 4 x 4096 tokens"),
        (["throughput.model=llama3-70b"], False, "one layer of width 8192, FFN 28672, 4 x 8192 tokens"),
        ([], False, None),
        (["throughput.model=own"], True, None),
        (["model.width=8192"], True, None),
        (["model=hf", "model.name=some/model"], True, None),
    ],
)
def test_only_a_narrow_built_in_model_on_fp8_hardware_is_widened_unasked(settings, on_fp8_hardware, expected):
    config = load_config(settings)
    shape = shape_to_time(config, on_fp8_hardware=on_fp8_hardware)
    assert (shape and describe(widened(config, shape))) == expected


def test_the_named_shape_is_what_is_timed():
    baseline, candidate = measure_speed(
        LocalEngine(load_config([*QUICK, "throughput.model=tiny"])), None, ["tensorwise"]
    )
    assert candidate.message.endswith("timed: one layer of width 128, FFN 384, 4 x 128 tokens")
    rates = baseline.details
    assert rates["tokens_per_second"] * rates["step_seconds"] == pytest.approx(4 * DECODERS["tiny"].width)


@pytest.mark.slow
def test_compiled_contenders_run_compiled_and_the_faster_bf16_counts(monkeypatch):
    calls = []

    def counted(graph, inputs):
        def run(*arguments):
            calls.append(graph)
            return graph(*arguments)

        return run

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=counted, **options))
    samples = {"bf16": [3.0, 3.1, 2.9], "bf16, eager": [2.0, 2.0, 2.0], "tensorwise": [1.0, 1.0, 1.0]}

    def timed(steps, device, before, **_):
        for name, step in steps.items():
            before(name)
            calls.clear()
            step()
            assert bool(calls) == (name != "bf16, eager")
        return samples

    monkeypatch.setattr("fp8gate.stages.throughput.measure.eager_samples", timed)
    config = load_config([*QUICK, "model.layers=1", "throughput.compile=true"])
    _, candidate = measure_speed(LocalEngine(config), None, ["tensorwise"])
    assert (candidate.value, candidate.details["timed"]) == (pytest.approx(2), "the whole model, compiled")


def test_the_compiled_rotation_is_the_eager_one(monkeypatch):
    x, rotation = torch.randn(2, 5, 3, 8), _rotation(5, 8, torch.device("cpu"))
    eager = _rotate(x, rotation)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(_rotate(x, rotation), eager)
