"""The model's own softmax and norms, put to the test for sums in FP32."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from fp8gate.stages.conformance.alone.layer_runner import activation_dtype
from fp8gate.stages.conformance.alone.reduction_check import NORM_INPUT_SIZE, ROWS, check_reductions
from fp8gate.stages.conformance.sample_tensors import stream
from fp8gate.stages.training.models.llama import Attention
from fp8gate.stages.training.probes.gemm_check import error_and_gain
from fp8gate.validation.findings import Finding, Status, first_worst
from fp8gate.validation.stage_names import CONFORMANCE

KEYS = 256
"""A square, so that attention's 1 / sqrt(width) is exact."""
NARROWEST = 8
OTHER_FUNCTION = 0.03
"""Relative RMS against a plain RMSNorm. A sum in BF16 gives 0.001, and one in E4M3 about 0.015."""


def check_model_reductions(model: nn.Module, device: torch.device, subject: str) -> list[Finding]:
    """Every plain RMSNorm, and the built-in attention. A model with none of one is on record as not checked."""
    plain_softmax = functools.partial(torch.softmax, dim=-1)
    found: dict[str, list[Finding]] = {"softmax": [], "norm": []}
    norm: Callable[[Tensor], Tensor]
    for name, module in model.named_modules():
        if isinstance(module, Attention):
            check, softmax, norm = "softmax", functools.partial(_softmax_of, module), _plain_norm
            width, dtype = KEYS, activation_dtype(device)
        elif type(module).__name__.endswith("RMSNorm") and (plain := _as_plain_norm(module, device)):
            check, softmax, (norm, width), dtype = "norm", plain_softmax, plain, torch.float32
        else:
            continue
        both = check_reductions(softmax, norm, device, width=width, dtype=dtype, subject=subject)
        found[check] += [_named(each, name) for each in both if each.check == check]
    return [
        first_worst(findings)
        if findings
        else Finding(CONFORMANCE, check, subject, Status.SKIPPED, f"no {check} of a known kind", required=False)
        for check, findings in found.items()
    ]


def _as_plain_norm(module: nn.Module, device: torch.device) -> tuple[Callable[[Tensor], Tensor], int] | None:
    """The module without its bias, and its width; None unless it is an RMSNorm of one argument over one whole axis."""
    weight, shape = getattr(module, "weight", None), getattr(module, "normalized_shape", ())
    shape = weight.shape if isinstance(weight, Tensor) else shape
    if not (isinstance(shape, tuple) and len(shape) == 1 and shape[0] >= NARROWEST):
        return None
    # Rising magnitudes and a mean tell it from a norm by groups, and from one that centres its input.
    x = 1 + torch.randn(ROWS, shape[0], generator=stream(0, "norm")) * torch.logspace(0, 1, shape[0])
    x = (x + x.std()).to(device) * NORM_INPUT_SIZE
    try:
        with torch.no_grad():
            bias = module(torch.zeros_like(x))
            got, exact = (module(x) - bias).double(), _plain_norm(x).double()
            weights = (got * exact).sum(0) / exact.square().sum(0)
            is_plain = got.shape == x.shape and error_and_gain(got, exact * weights)[0] < OTHER_FUNCTION and got.any()
    except Exception:  # It takes other arguments, or another shape.
        return None
    return (lambda x: module(x) - bias, shape[0]) if is_plain and not bias.diff(dim=0).any() else None


def _named(finding: Finding, module: str) -> Finding:
    return finding if finding.status is Status.PASS else replace(finding, message=f"{module}: {finding.message}")


def _softmax_of(attention: Attention, logits: Tensor) -> Tensor:
    """With unit vectors as keys and values, attention returns the softmax of its queries."""
    identity = torch.eye(KEYS, dtype=logits.dtype, device=logits.device)[None, None]
    return attention.attend(logits[None, None], identity * KEYS**0.5, identity, causal=False)[0, 0]


def _plain_norm(x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:])
