"""Parity by forks: the gap of a whole FP8 run, estimated from candidates that leave their baseline later.

Each seed has three forks. Their gaps are extended back to the step at which the whole run enters FP8, in two ways: by
the straight line through the last two, which is quiet, and by the parabola through all three, which is noisier but
follows a bend. A pass needs both under the margin, so it does not rest on a bend being too small to detect.

No fork sees harm that is done before it. So a pass also needs the whole runs surely under a ceiling, which starts at
twice the margin. That holds whatever shape a harm has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fp8gate.validation.curve import Floats
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.parity import GROSS_GAP_PERCENT, RISK_PER_LOOK, Estimate
from fp8gate.validation.stage_names import CONVERGENCE

USE_WHOLE = "parity.design=whole"
TOO_FEW_WHOLE = "the whole runs do not yet exclude a large harm before the first fork"
WHOLE_OVER = "the whole runs' mean is over the margin"
QUIET_LINE = 0.5
"""Of the whole runs' SD. A noisier line saves no seeds, and hides the bend that would show it to be too low."""


def extended(steps: Sequence[int], gaps: Floats, to: float) -> Floats:
    """For each row of `gaps`, the polynomial through its points, at the step `to`."""
    weights = [math.prod((to - other) / (step - other) for other in steps if other != step) for step in steps]
    return np.asarray(gaps @ weights)


@dataclass(frozen=True, kw_only=True, eq=False)
class ForkedGaps:
    """One recipe's gaps under one evaluation. There are at least two seeds, and two whole runs."""

    start: int
    """The BF16 steps of the whole run."""
    steps: Sequence[int]
    """The BF16 steps of each fork, rising."""
    gaps: Floats
    """`[seeds, forks]`"""
    whole: Floats
    """The whole runs' gaps, of the first seeds."""
    risk: float = RISK_PER_LOOK

    @cached_property
    def on_line(self) -> Floats:
        return extended(self.steps[1:], self.gaps[:, 1:], self.start)

    @cached_property
    def on_parabola(self) -> Floats:
        return extended(self.steps, self.gaps, self.start)

    def estimate(self, values: Floats) -> Estimate:
        return parity.paired(values, self.risk)

    @cached_property
    def bend(self) -> Estimate:
        """By how much the parabola ends above the line.

        This and `unseen` raise doubts, so they keep one look's risk: wider bounds would make a pass easier.
        """
        return parity.paired(self.on_parabola - self.on_line)

    @cached_property
    def unseen(self) -> Estimate:
        """By how much the whole runs end above the parabola: harm that is done before the first fork only."""
        return parity.paired(self.whole - self.on_parabola[: len(self.whole)])

    @property
    def noisy(self) -> bool:
        """Whether the noise goes on after the forks, so that only the whole runs can vouch for a pass."""
        return self.estimate(self.on_line).sd > QUIET_LINE * self.estimate(self.whole).sd

    def decide(self, margin: float) -> tuple[Status, str | None]:
        """The status, and the doubt about the forks that keeps it open, if there is one."""
        whole = self.estimate(self.whole)
        if whole.against(margin) is Status.FAIL or whole.mean > max(margin, GROSS_GAP_PERCENT):
            return Status.FAIL, None
        statuses = {self.estimate(each).against(margin) for each in (self.on_line, self.on_parabola)}
        status = statuses.pop() if len(statuses) == 1 else Status.INCONCLUSIVE
        if whole.against(margin) is Status.PASS:
            if status is Status.FAIL:
                return Status.INCONCLUSIVE, "the forks are over the margin, but the whole runs are under it"
            return status, None
        if status is not Status.FAIL and (doubt := self._doubt(whole, margin)):
            return Status.INCONCLUSIVE, doubt
        # A few whole runs often lie close together by chance, so this is not raised while more seeds are needed anyway.
        if status is Status.PASS and self.noisy:
            sd = self.estimate(self.on_line).sd
            return Status.INCONCLUSIVE, f"the line's SD of {sd:.2g} is not well under the whole runs' {whole.sd:.2g}"
        if status is Status.PASS and not whole.upper < parity.ceiling(margin, len(self.gaps)):
            return Status.INCONCLUSIVE, TOO_FEW_WHOLE
        return status, None

    def _doubt(self, whole: Estimate, margin: float) -> str | None:
        if self.unseen.lower > 0:
            return f"the whole runs end {self.unseen.mean:.3f} above what the forks predict"
        # A curve that is seen to bend may bend further before the first fork, so the bend counts twice.
        if self.bend.lower > 0 and not self.estimate(2 * self.on_parabola - self.on_line).upper < margin:
            return f"the gap grows faster than a line towards the start, by {self.bend.mean:.3f}"
        return None if whole.mean < margin else WHOLE_OVER


def judge_forks(
    forked: ForkedGaps,
    margin: float,
    *,
    subject: str,
    measured: str,
    check: str = "parity",
    hours_per_run: float | None = None,
) -> Finding:
    """Its value is the line's unless that is seen to bend. Its bounds enclose the line's and the parabola's."""
    status, doubt = forked.decide(margin)
    line, parabola, whole = map(forked.estimate, (forked.on_line, forked.on_parabola, forked.whole))
    values = forked.on_line if forked.bend.lower <= 0 <= forked.bend.upper else forked.on_parabola
    lower, upper = min(parabola.lower, line.lower), max(parabola.upper, line.upper)
    if status is Status.FAIL and not lower > margin:
        values, lower, upper = forked.whole, whole.lower, whole.upper
    shown, binding = forked.estimate(values), max(parabola, line, key=lambda each: each.upper)
    message = (
        f"{measured}: gap {shown.mean:+.3f}% [{lower:+.3f}, {upper:+.3f}], margin {margin:g}%; "
        f"{whole.runs} whole runs give {whole}"
    )
    details = {
        "lower": lower,
        "upper": upper,
        "sd": shown.sd,
        "runs": line.runs,
        "gaps": values.tolist(),
        "gaps_on_parabola": forked.on_parabola.tolist(),
        "design": "forks",
        "fork_steps": [forked.start, *forked.steps],
        "fork_gaps": forked.gaps.tolist(),
        "whole_gaps": forked.whole.tolist(),
        "line": line.mean,
        "parabola": parabola.mean,
        "early_harm_excluded": max(replace(forked.unseen, risk=forked.risk).upper, 0.0),
        "doubt": doubt,
    }
    if status is Status.FAIL:
        message += "; the candidate is worse by more than the margin"
    # Those two may be the whole runs' noise, which a verdict on whole runs alone would only feel more.
    elif doubt not in (None, TOO_FEW_WHOLE, WHOLE_OVER):
        message += f"; {doubt}, so the forks cannot decide: use {USE_WHOLE}"
    elif status is Status.INCONCLUSIVE:
        if doubt:
            message += f"; {doubt}, and a pass needs their bound under {parity.ceiling(margin, line.runs):.3g}%"
        advice, figures = parity.advise(binding, margin, hours_per_run, whole)
        message, details = f"{message}; {advice}", details | figures
        if binding.sd > whole.sd:
            message += f"; forks are no quieter than whole runs here, so see `fp8gate calibrate` or use {USE_WHOLE}"
    else:
        harm = details["early_harm_excluded"]
        message += f", which excludes a further harm of over {harm:.2f} before step {forked.steps[0]}"
        collapsed = whole.mean < parity.COLLAPSED_GAP_PERCENT
        status, doubt = parity.doubt_a_gain(whole.mean if collapsed else shown.mean, margin)
        message += f"; {doubt}" if doubt else ""
        details["doubt"] = doubt if status is Status.INCONCLUSIVE else None
    return Finding(CONVERGENCE, check, subject, status, message, shown.mean, margin, details=details)
