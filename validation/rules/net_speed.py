"""Speed at equal quality: a faster step is worth less if the run needs more steps to reach the same loss."""

import math
from collections.abc import Sequence

from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules import parity
from fp8gate.validation.stage_names import THROUGHPUT

NET_SPEED = "net_speed"
LONGEST_EXPONENT = 50
"""Keeps `exp` finite where the loss barely falls."""


def loss_slope(losses: Sequence[float], longer_losses: Sequence[float], length_ratio: float) -> parity.Estimate:
    """By how many percent the final loss falls per unit of ln(tokens), from each seed's run and a longer one."""
    return parity.paired(parity.gap(losses, longer_losses) / math.log(length_ratio))


def judge_net_speed(speed: Finding, gap: Finding, slope: parity.Estimate) -> Finding:
    """Each bound joins three one-sided 99% bounds. A negative gap is taken as none: FP8 is never credited with it."""
    assert speed.value is not None
    assert gap.value is not None
    if not slope.mean > 0:
        message = "a longer baseline ends no lower, so more tokens would not close a gap; is the data repeated?"
        return Finding(THROUGHPUT, NET_SPEED, speed.subject, Status.INCONCLUSIVE, message, required=False)
    tokens = _tokens(gap.value, slope.mean)
    fewest, most = _tokens(gap.details["lower"], slope.upper), _tokens(gap.details["upper"], slope.lower)
    net, lower, upper = speed.value / tokens, speed.details["lower"] / most, speed.details["upper"] / fewest
    extra, least_extra, most_extra = (100 * (each - 1) for each in (tokens, fewest, most))
    message = (
        f"{net:.2f} times BF16's speed at equal quality [{lower:.2f}, {upper:.2f}]: "
        f"the gap costs {extra:.3g}% more tokens [{least_extra:.3g}, {most_extra:.3g}]"
    )
    if emulated := bool(speed.details.get("emulated")):
        message += "; emulated, so only the tokens mean anything"
    elif not lower > 1:
        message += "; FP8 does not pay here" if upper < 1 else "; FP8 is not shown to pay"
    details = {"lower": lower, "upper": upper, "extra_tokens": extra, "slope": slope.mean, "timing_emulated": emulated}
    details |= {"least_extra_tokens": least_extra, "most_extra_tokens": most_extra}
    status = Status.PASS if lower > 1 and not emulated else Status.WARN
    return Finding(THROUGHPUT, NET_SPEED, speed.subject, status, message, net, required=False, details=details)


def _tokens(gap: float, slope: float) -> float:
    """The multiple of the tokens that closes the gap."""
    if gap <= 0:
        return 1.0
    return math.exp(gap / slope) if slope * LONGEST_EXPONENT > gap else math.inf
