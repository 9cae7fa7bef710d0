"""The conformance stage on FP8 hardware."""

import pytest

from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.recipes import RECIPES, recipe_named
from fp8gate.stages.conformance.alone.suites import check_backend

pytestmark = pytest.mark.gpu
RUNS = {
    "te": ("delayed", "tensorwise", "blockwise"),
    "native": ("delayed", "tensorwise", "rowwise", "blockwise"),
    "torchao": ("tensorwise", "rowwise"),
    "emulated": ("mxfp8",),
}
LIBRARIES = {"te": "transformer_engine", "torchao": "torchao"}


@pytest.mark.parametrize(("name", "recipe"), [(name, recipe) for name in RUNS for recipe in RUNS[name]])
def test_every_backend_conforms(name, recipe):
    pytest.importorskip(LIBRARIES.get(name, "torch"))
    backend = open_backend(name, RECIPES[recipe], "cuda")
    try:
        findings = check_backend(backend)
    finally:
        backend.close()
    for each in findings:
        print(name, recipe, each.status, each.check, each.message, each.details)
    assert [each.message for each in findings if each.status not in ("pass", "warn")] == []


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("torchao", recipe_named("rowwise_with_gw_hp")),
        ("native", recipe_named("rowwise_with_gw_hp")),
        ("native", recipe_named("blockwise", wgrad="bf16")),
        ("te", recipe_named("tensorwise", dgrad="bf16", wgrad="bf16")),
        ("te", recipe_named("blockwise", dgrad="dequantised", wgrad="dequantised")),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_every_backend_conforms_with_wgrad_in_bf16(name, recipe):
    pytest.importorskip(LIBRARIES.get(name, "torch"))
    backend = open_backend(name, recipe, "cuda")
    try:
        findings = check_backend(backend)
    finally:
        backend.close()
    assert [each.message for each in findings if each.status not in ("pass", "warn")] == []
