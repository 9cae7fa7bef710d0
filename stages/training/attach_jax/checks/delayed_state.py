"""Does delayed scaling's state come out of a step as the recipe says? Each rule is for one tensor of one layer."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from fp8gate.kernels.bounds import BF16_ROUNDING
from fp8gate.kernels.scales import scale_for
from fp8gate.stages.training.attach_jax.checks.recipes import Floats, JaxRecipe, mistaken_format

SAME_RUN = 2 * BF16_ROUNDING
"""Relative, between two amaxes of one tensor in one program: the compiler may skip a rounding to BF16 in either."""
COPIED = 1e-6
"""Relative: what copying FP32 state in by an addition, or averaging equal copies, can change."""
OVERWRITE = "copy the collection _overwrite_with_gradient from its gradient, untouched by clipping and the optimiser"
COMBINE = "combine the new states by their maximum"


@dataclass(frozen=True, eq=False)
class Row:
    history: Floats
    descale: float | None
    """None if the state holds no scale."""
    rounding: float = COPIED
    """Relative, of the type that it is stored in."""

    def equals(self, other: "Row") -> bool:
        return np.array_equal(self.history, other.history, equal_nan=True) and self.descale == other.descale


@dataclass
class Casts:
    """Those of the tensor in one step, over micro-batches, devices and uses of its layer."""

    amaxes: list[float] = field(default_factory=list)
    descales: list[float] = field(default_factory=list)
    recomputed: int = 0
    """How many of them repeat another."""
    widest: float = 0.0
    """The largest amax on any device. A device may record that, or its own."""


class StateRule:
    def __init__(self, declared: JaxRecipe, role: str) -> None:
        self._declared, self._role, self._orders = declared, role, declared.history_orders

    def misscaled(self, before: Row, casts: Casts, *, chained: bool) -> str | None:
        """If `chained`, a cast's scale may already follow the step's earlier casts."""
        due = self._descale_for(before.history, before)
        if due is None:
            return None
        least = most = due
        if chained:
            kept = min(float(order(before.history)[len(casts.amaxes) :].max(initial=0)) for order in self._orders)
            options = [self._descale_for(np.array([each]), None) for each in (kept, casts.widest)]
            least, most = options[0] or 0.0, max(due, options[1] or 0.0)
        play = 1 + (self._declared.scale_roundings + 0.5) * BF16_ROUNDING
        for used in casts.descales:
            if not least / play <= used <= most * play and (before.history.any() or not _near(used, 1 / due, play - 1)):
                top = float(before.history.max()) / used if used else 0.0
                cause = mistaken_format(top, self._declared.recipe.format(self._role), play)
                return f"is cast with a descale of {used:.6g}, where its amax history calls for {due:.6g}{cause}"
        return None

    def misadvanced(self, before: Row, after: Row, casts: Casts, tolerance: float, *, whole: bool) -> str | None:
        """`tolerance` is relative, for the new amax. Unless `whole`, the step had more casts than these."""
        amax = max(casts.amaxes)
        least, most = amax / (1 + tolerance), max(amax, casts.widest) * (1 + tolerance) if whole else math.inf
        wrong_scale = None
        for order in self._orders:
            old, new = order(before.history), order(after.history)
            # A trainer may advance the state once, or once for each micro-batch.
            for pushes in range(1, min(max(len(casts.amaxes) - casts.recomputed, 1), len(old)) + 1):
                if (
                    _same(new[: len(new) - pushes], old[pushes:], after.rounding)
                    and least <= new[-pushes:].max() <= most
                ):
                    latest = np.concatenate([old[pushes - 1 :], new[-pushes:]])
                    if (problem := self._wrong_scale(before, after, latest[:-1], new)) is None:
                        return None
                    wrong_scale = wrong_scale or problem
        return wrong_scale or self._cause(before, after, casts, tolerance)

    def _descale_for(self, history: Floats, stored: Row | None) -> float | None:
        """A history that is all zero, or not finite, leaves the scale as it is."""
        largest = float(history.max())
        if not 0 < largest < math.inf:
            return stored.descale if stored else None
        return 1 / float(scale_for(torch.tensor(largest), self._declared.recipe.base, self._role))

    def _wrong_scale(self, before: Row, after: Row, *histories: Floats) -> str | None:
        """flax stores the descale that the step used. Others store the next one, or its inverse."""
        dues = [each for history in histories if (each := self._descale_for(history, before)) is not None]
        stored, tolerance = after.descale, 4 * after.rounding
        if stored is None or any(
            _is_copy(stored, d, before.descale, tolerance) for due in dues for d in (due, 1 / due)
        ):
            return None
        found = f"has a descale of {after.descale:.6g}, where its amax history calls for {dues[0]:.6g}"
        return f"{found}: the old scale is kept" if after.descale == before.descale else found

    def _cause(self, before: Row, after: Row, casts: Casts, tolerance: float) -> str:
        amax, newest = max(casts.amaxes), self._newest(before, after)
        if _same(after.history, before.history, 0):
            return f"had amax {amax:.4g}, but its amax history did not advance: the old scales are kept; {OVERWRITE}"
        found = f"had amax {amax:.4g}, but its history got {newest:.4g}"
        factor = self._factor(before, after)
        if (
            factor is not None
            and not _near(factor, 1, COPIED)
            and _near(newest, factor * amax, tolerance)
            and factor < 1
        ):
            cause = f"its state is multiplied by {factor:.5g}, as when scales are clipped like gradients"
            return f"{found}: {cause}; {OVERWRITE}"
        if factor is not None and round(factor) > 1 and _near(factor, round(factor), COPIED):
            return f"{found}: its state is summed over {round(factor)} micro-batches, devices or uses; {COMBINE}"
        if _near(newest, amax, tolerance):
            return f"had its amax history changed by more than this step's entry; {OVERWRITE}"
        if len(set(casts.amaxes)) > 1:
            kinds = {
                "only the last micro-batch's or device's amax is kept": casts.amaxes[-1],
                "only the first micro-batch's or device's amax is kept": casts.amaxes[0],
                "its amaxes are averaged over micro-batches or devices": float(np.mean(casts.amaxes)),
            }
            nearest = min(kinds, key=lambda kind: abs(kinds[kind] - newest))
            if _near(newest, kinds[nearest], tolerance):
                return f"{found}: {nearest}; {COMBINE}"
        return f"{found}; {OVERWRITE}"

    def _newest(self, before: Row, after: Row) -> float:
        """By the order in which the older entries fit best, flax's among equals."""
        fits = [_same(order(after.history)[:-1], order(before.history)[1:], after.rounding) for order in self._orders]
        return float(self._orders[fits.index(max(fits))](after.history)[-1])

    def _factor(self, before: Row, after: Row) -> float | None:
        due = self._descale_for(before.history, before)
        factor = after.descale / due if due and after.descale is not None else math.nan
        return factor if math.isfinite(factor) else None


def _near(value: float, due: float, tolerance: float) -> bool:
    return abs(value - due) <= tolerance * abs(due)


def _is_copy(stored: float, due: float, old: float | None, tolerance: float) -> bool:
    """A trainer may copy a scale in by adding its difference from the old one, which rounds it in steps of that."""
    start = np.float32(old or 0)
    added = (float(start + (np.float32(due * (1 + side * tolerance)) - start)) for side in (-1, 0, 1))
    return any(_near(stored, each, tolerance) for each in (due, *added))


def _same(one: Floats, other: Floats, rounding: float) -> bool:
    largest = np.abs(other[np.isfinite(other)]).max(initial=0)
    return bool(np.allclose(one, other, rtol=0, atol=rounding * largest, equal_nan=True))
