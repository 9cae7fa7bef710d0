"""Conformance of the fused paths, healthy and with planted faults."""

import pkgutil

import pytest
import torch

from fp8gate.kernels.hopper import casts
from fp8gate.stages.conformance.alone import fused_check

from .conftest import NAMES, native


@pytest.fixture
def few_cases(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(fused_check, "MLPS", fused_check.MLPS[:1])
        monkeypatch.setattr(fused_check, "MIXTURES", (fused_check.Case(20, 128, 128, 3, 2),))


@pytest.mark.parametrize("name", NAMES)
def test_conformance_passes_each_fused_path(name, device, few_cases):
    found = [
        each for experts in (False, True) for each in fused_check.check_fused(native(name, device), experts=experts)
    ]
    checks = ["fused-mlp"] * (name in ("blockwise", "delayed")) + ["fused-experts"]
    assert [(each.check, each.status) for each in found] == [(check, "pass") for check in checks], found


def one_wrong_code(healthy):
    def cast(*arguments):
        cast, turned = healthy(*arguments)
        turned.data.view(torch.uint8)[3, 5] ^= 0x80
        return cast, turned

    return cast


def with_stale_history(healthy):
    return lambda states, amaxes: healthy(states[:1], amaxes[:3])


def with_unweighted_gradient(healthy):
    return lambda x, source=casts.ITSELF, extra=None, order=None: healthy(
        x, source, torch.ones_like(extra) if source == casts.WEIGHTED else extra, order
    )


def slightly_large(healthy):
    return lambda *arguments: healthy(*arguments) * 1.01


def with_large_results(healthy):
    return lambda *layers: slightly_large(healthy(*layers))


@pytest.mark.parametrize(
    ("name", "where", "fault", "message"),
    [
        ("blockwise", "swiglu.quantise_swiglu", one_wrong_code, "weight differs"),
        ("delayed", "swiglu.push_each", with_stale_history, "delayed.scale differs"),
        ("blockwise", "expert_mlp.Rows", with_unweighted_gradient, "gradient of input differs"),
        ("blockwise", "expert_mlp.SwigluExperts", with_large_results, "output of SwigluExperts differs"),
        ("blockwise", "hopper.mlp.sum_routes", slightly_large, "gradient of the dispatch is beyond"),
        ("blockwise", "hopper.mlp.dot_routes", slightly_large, "gradient of the weighted sum is beyond"),
    ],
)
def test_conformance_fails_a_wrong_fused_path(name, where, fault, message, device, few_cases, monkeypatch):
    monkeypatch.setattr(f"fp8gate.kernels.{where}", fault(pkgutil.resolve_name(f"fp8gate.kernels.{where}")))
    (finding,) = fused_check.check_fused(native(name, device), experts=not where.startswith("swiglu"))
    assert finding.status == "fail"
    assert message in finding.message
