"""Seeing a run diverge while it trains, in constant memory."""

import itertools
import math
import statistics
from dataclasses import dataclass, field

from fp8gate.validation.rules.detectors import DIVERGENCE_PERCENT, SD_PER_MAD, SPIKE_SDS

WINDOW = 25
"""Steps. Their median has a quarter of one batch's noise."""
MEDIAN_NOISE = 1.25 / math.sqrt(WINDOW)
"""The SD of a window's median, in SDs of its normal values."""


@dataclass
class Guard:
    """All its state is in these fields, so that a checkpoint can hold it."""

    patience: int
    """Steps for which the loss may stay above its ceiling. A spike that ends sooner is no divergence."""
    recent: list[float] = field(default_factory=list)
    ceiling: float = math.inf
    """The lowest median so far, plus the rise that counts as divergence."""
    rising_since: int | None = None
    """The first of the unbroken run of losses above the ceiling."""
    onset: int | None = None
    """Where the present trouble began."""
    reason: str | None = None
    """Set once the run has diverged."""

    def see(self, step: int, loss: float, gradient_norm: float) -> None:
        if self.reason:
            return
        if not (math.isfinite(loss) and math.isfinite(gradient_norm)):
            self.onset = self.onset or self.rising_since or step
            self.reason = f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step {step}"
            return
        self.recent = [*self.recent[1 - WINDOW :], loss]
        self.rising_since = (self.rising_since or step) if loss > self.ceiling else None
        if len(self.recent) < WINDOW:
            return
        level = statistics.median(self.recent)
        if level > self.ceiling:
            self.onset = self.onset or self.rising_since or step
            if step - self.onset >= self.patience:
                rise = f"more than {DIVERGENCE_PERCENT:g}% above its lowest"
                self.reason = f"the loss has stayed {rise} from step {self.onset} to step {step}"
            return
        self.onset = None
        jumps = [abs(after - before) for before, after in itertools.pairwise(self.recent)]
        noise = SD_PER_MAD * statistics.median(jumps) / math.sqrt(2) * MEDIAN_NOISE
        # Twice the usual allowance: the lowest of a long run's medians lies several SDs under their level.
        self.ceiling = min(self.ceiling, level + max(abs(level) * DIVERGENCE_PERCENT / 100, 2 * SPIKE_SDS * noise))

    @property
    def calm(self) -> bool:
        """Whether the latest step shows no sign of trouble."""
        return not (self.reason or self.onset or self.rising_since)
