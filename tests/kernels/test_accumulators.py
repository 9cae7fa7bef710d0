import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.kernels.accumulators import MODELS, Accumulation, dot
from fp8gate.kernels.formats import FORMATS

E4M3 = torch.float8_e4m3fn


def fp8(values, dtype=E4M3):
    return torch.tensor(values, dtype=torch.float32).to(dtype)


def random_codes(name, shape, random):
    """Finite codes: every one in half the rows, and normal data, whose sums cancel more, in the rest."""
    dtype = FORMATS[name].dtype
    codes = torch.randint(256, shape, generator=random, dtype=torch.uint8)
    codes[::2] = torch.randn(shape, generator=random).to(dtype).view(torch.uint8)[::2]
    return (codes * codes.view(dtype).float().isfinite()).view(dtype)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
@pytest.mark.parametrize(("card", "model"), [("h100", "hopper"), ("ada", "ada")])
def test_every_public_recording_is_reproduced(public_data, card, model, name):
    recorded = np.load(public_data / "tensor-cores" / f"{card}-{name}.npz")
    a, b = (torch.from_numpy(recorded[key]).view(FORMATS[name].dtype) for key in "ab")
    modelled = dot(a, b, torch.from_numpy(recorded["c"]), model)
    assert np.array_equal(modelled.numpy().view(np.int32), recorded["d"].view(np.int32))


@pytest.mark.parametrize("first", ["e4m3", "e5m2"])
@pytest.mark.parametrize("model", ["hopper", "ada", "blackwell", "cdna3"])
def test_models_equal_mmasim(model, first):
    nvidia, amd = pytest.importorskip("mmasim.nv_ptx"), pytest.importorskip("mmasim.amd")
    simulator = {
        "hopper": lambda: nvidia.WGMMA("Hopper", f"m64n8k32.f32.{first}.e4m3"),
        "ada": lambda: nvidia.MMA("Ada Lovelace", f"m16n8k32.f32.{first}.e4m3.f32"),
        "blackwell": lambda: nvidia.TCGen05MMA("Blackwell", f"m64n8k32.kind::f8f6f4.f32.{first}.e4m3"),
        "cdna3": lambda: amd.MFMA("CDNA3", f"f32_16x16x32_{'fp8' if first == 'e4m3' else 'bf8'}_fp8"),
    }[model]()
    random, flavour = torch.Generator().manual_seed(0), "fnuz" * (model == "cdna3")
    for k in (32, 256):
        a, b = (random_codes(name + flavour, (2000, k), random) for name in (first, "e4m3"))
        c = torch.randn(2000, generator=random) * 2.0 ** torch.randint(-30, 30, (2000,), generator=random)
        c[::3] = 0
        assert torch.equal(dot(a, b, c, model), simulator.dpa(a, b, c))


def test_hopper_keeps_thirteen_bits_below_the_largest_product():
    a = fp8([[128, 2**-6], [128, 2**-7]])
    assert dot(a, fp8([[1, 1]] * 2), torch.zeros(2), "hopper").tolist() == [128 + 2**-6, 128]


def test_promotion_saves_what_a_narrow_sum_drops():
    a, ones = fp8([[256] + [2**-6] * 255]), fp8([[1] * 256])
    assert dot(a, ones, torch.zeros(1), "hopper").item() == 256
    assert dot(a, ones, torch.zeros(1), "hopper", 128).item() == 256 + 128 * 2**-6
    assert dot(a, ones, torch.zeros(1), "fp32").item() == 256 + 255 * 2**-6


@given(st.sampled_from(MODELS), st.integers(0, 150), st.integers(1, 70), st.integers(0, 2**31))
def test_promotion_adds_separate_runs_in_fp32(model, k, every, seed):
    random = torch.Generator().manual_seed(seed)
    a, b = (random_codes("e4m3", (4, k), random) for _ in range(2))
    c = expected = torch.randn(4, generator=random)
    for start in range(0, k, every):
        expected = expected + dot(a[:, start : start + every], b[:, start : start + every], torch.zeros(4), model)
    assert torch.equal(dot(a, b, c, model, every), expected)


@pytest.mark.parametrize("model", MODELS)
def test_nan_and_infinity_propagate(model):
    a = fp8([[math.inf, 1], [math.inf, -math.inf], [math.nan, 1], [1, 1], [1, 1]], torch.float8_e5m2)
    c = torch.tensor([0, 0, 0, -math.inf, 1])
    expected = torch.tensor([math.inf, math.nan, math.nan, -math.inf, 3])
    torch.testing.assert_close(dot(a, fp8([[1, 1]] * 5), c, model), expected, rtol=0, atol=0, equal_nan=True)


def test_models_without_hardware_evidence_say_so():
    unchecked = {model for model in MODELS if "not checked on hardware" in str(Accumulation(model))}
    assert unchecked == {"blackwell", "cdna3"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "volta"}, "unknown accumulator"),
        ({"promote_every": 0}, "at least 1"),
        ({"b": fp8([[1]])}, "dot takes a"),
        ({"c": torch.zeros(1, dtype=torch.float64)}, "float32 c"),
        ({"a": torch.ones(1, 2)}, "FP8 dtype"),
    ],
)
def test_bad_arguments_are_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        dot(**{"a": fp8([[1, 1]]), "b": fp8([[1, 1]]), "c": torch.zeros(1), "model": "hopper"} | changes)
