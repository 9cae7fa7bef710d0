"""Whether a softmax and an RMSNorm keep their sums in FP32.

A sum that is rounded moves a whole row by one factor, while rounding the output moves each element by its own.
So the mean error of a row shows the first, even under a BF16 output that is coarser than the effect.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fp8gate.stages.conformance.sample_tensors import in_bf16, stream
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.stage_names import CONFORMANCE

ROWS = 256
BF16_NOISE = 1.7e-3
"""Relative RMS error of one rounding to BF16."""
ELEMENT_ROUNDINGS = 3
"""To BF16, that one element may go through: its numerator, the quotient, and the product with a weight."""
ROW_NOISE_FACTOR = 1.75
"""Times the RMS that the elements' own errors leave in a row's mean: 256 rows measure that to about 5%."""
BF16_SIGNIFICANDS = 128
"""Equal significands round alike, so a row's mean averages no more independent errors than this."""
FP32_SUM = 2.0**-16
"""Relative: room for an FP32 sum in any order, and a fast exponential or square root. BF16's is 100 times that."""
NORM_INPUT_SIZE = 64.0
"""RMS of the norm's inputs, under which an epsilon up to 1e-3 moves nothing."""


def check_reductions(
    softmax: Callable[[Tensor], Tensor],
    norm: Callable[[Tensor], Tensor],
    device: torch.device | str,
    *,
    width: int = 1024,
    dtype: torch.dtype = torch.float32,
    subject: str = "model",
    seed: int = 0,
) -> list[Finding]:
    """Both callables take `[rows, width]` of `dtype` and reduce over the last axis. The norm may have weights.

    With a BF16 result, a sum that is only rounded once to BF16 shows from a width of about 64 on.
    """
    random = stream(seed, "reductions")
    noise, spread = torch.randn(ROWS, width, generator=random), 1 + torch.rand(ROWS, 1, generator=random)
    logits, x = in_bf16(noise * spread), in_bf16(noise * spread * NORM_INPUT_SIZE)
    with torch.no_grad():
        probabilities, normed = (
            f(given.to(device, dtype)).double().cpu() for f, given in ((softmax, logits), (norm, x))
        )
    exact = x.double() / x.double().square().mean(1, keepdim=True).sqrt()
    weights = (normed * exact).sum(0) / exact.square().sum(0)
    return [
        _judge("softmax", "denominator", probabilities, logits.double().softmax(1), subject),
        _judge("norm", "mean square", normed, exact * weights, subject),
    ]


def _judge(check: str, total: str, got: Tensor, exact: Tensor, subject: str) -> Finding:
    used = exact != 0
    errors = torch.where(used, got / exact - 1, 0.0)
    by_row = errors.sum(1) / used.sum(1)
    drift = by_row.square().mean().sqrt().item()
    scatter = (errors - by_row[:, None])[used].square().mean().sqrt().item()
    most_scatter = 1.5 * math.sqrt(ELEMENT_ROUNDINGS) * BF16_NOISE
    averaging = math.sqrt(1 / got.shape[1] + 1 / BF16_SIGNIFICANDS)
    limit = FP32_SUM + ROW_NOISE_FACTOR * averaging * min(most_scatter, scatter)
    if drift <= limit and scatter <= most_scatter:
        message = f"The {check}'s {total} is summed in FP32 (rows are off by {drift:.1e}, limit {limit:.1e})."
        return Finding(CONFORMANCE, check, subject, Status.PASS, message, drift, limit)
    if drift <= limit:
        message = f"The {check}'s values are off by {scatter:.1e} (limit {most_scatter:.1e}): more than BF16 explains."
        return Finding(CONFORMANCE, check, subject, Status.FAIL, message, scatter, most_scatter)
    message = f"The {check}'s rows are off by {drift:.1e} (limit {limit:.1e}): sum its {total} in FP32 and keep it so."
    return Finding(CONFORMANCE, check, subject, Status.FAIL, message, drift, limit)
