"""The model's own softmax and norms, put to the test for sums in FP32."""

import functools
from dataclasses import replace

import torch
from torch import Tensor, nn

from fp8gate.stages.conformance.alone.layer_runner import activation_dtype
from fp8gate.stages.conformance.alone.reduction_check import check_reductions
from fp8gate.stages.training.models.llama import Attention
from fp8gate.validation.findings import Finding, Status, first_worst
from fp8gate.validation.stage_names import CONFORMANCE

KEYS = 256
"""A square, so that attention's 1 / sqrt(width) is exact."""


def check_model_reductions(model: nn.Module, device: torch.device, subject: str) -> list[Finding]:
    """Every RMSNorm, and the built-in attention. A model with none of one is on record as not checked."""
    plain_softmax = functools.partial(torch.softmax, dim=-1)
    found: dict[str, list[Finding]] = {"softmax": [], "norm": []}
    for name, module in model.named_modules():
        if isinstance(module, Attention):
            check, softmax, norm = "softmax", functools.partial(_softmax_of, module), _plain_norm
            width, dtype = KEYS, activation_dtype(device)
        elif type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None:
            check, softmax, norm = "norm", plain_softmax, module
            width, dtype = module.get_parameter("weight").shape[-1], torch.float32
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


def _named(finding: Finding, module: str) -> Finding:
    return finding if finding.status is Status.PASS else replace(finding, message=f"{module}: {finding.message}")


def _softmax_of(attention: Attention, logits: Tensor) -> Tensor:
    """With unit vectors as keys and values, attention returns the softmax of its queries."""
    identity = torch.eye(KEYS, dtype=logits.dtype, device=logits.device)[None, None]
    return attention.attend(logits[None, None], identity * KEYS**0.5, identity, causal=False)[0, 0]


def _plain_norm(x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:])
