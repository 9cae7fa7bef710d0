"""One run as its log tells it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fp8gate.validation.curve import Curve, Steps
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import names
from fp8gate.validation.wording import some

NAMES_LISTED = 12


class NotALog(CannotJudge):
    """The file holds no series at all, as opposed to a damaged one."""


def listing(items: Iterable[str]) -> str:
    return some(map(repr, items), NAMES_LISTED)


@dataclass(frozen=True)
class Note:
    """Something that the reader dropped or doubts."""

    message: str
    blocks: bool = False
    """The log may hide a failure, so no comparison can pass on it."""
    series: str | None = None
    """None if it concerns the whole log."""
    early: bool = False
    """The run may have ended early. That holds back a pass unless it is known to have taken all its steps."""


ENDS_IN_TRACEBACK = Note("a traceback follows the last step", early=True)


@dataclass(frozen=True, eq=False)
class Log:
    name: str
    format: str
    curves: dict[str, Curve]
    """Every series that is named like a loss or was asked for. None is empty."""
    axes: dict[str, str]
    """What each curve's steps count: step, samples, tokens or epoch."""
    losses: dict[str, bool]
    """The series that are the model's loss, each with whether it is held out."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The series that could not be read, each with the reason."""
    others: tuple[str, ...] = ()
    """The names of series that were seen but not read."""
    notes: tuple[Note, ...] = ()
    seed: str | None = None
    planned: int | None = None
    """The steps that the run was to take, if the log tells."""
    finished: bool = False
    """The trainer says that it took all its steps."""
    at_target: bool = False
    """The run stopped by design on reaching a target, as MLPerf's runs do."""
    hidden_nans: dict[str, Steps] = field(default_factory=dict)
    """By loss, the steps at which the run was dead although the logged value is finite."""

    def revealed(self) -> Self:
        """The log as it is judged, with NaN at each of `hidden_nans`."""
        curves = dict(self.curves)
        for name in self.hidden_nans.keys() & curves.keys():
            dead = np.isin(curves[name].steps, self.hidden_nans[name])
            curves[name] = replace(curves[name], values=np.where(dead, np.nan, curves[name].values))
        return replace(self, curves=curves) if self.hidden_nans else self

    def curve(self, metric: str) -> Curve:
        """The series of that name. A common name, such as `val_loss`, also finds the same loss under another."""
        known = [*self.curves, *self.damaged]
        found = [metric] if metric in known else [name for name in known if names.key(name) == names.key(metric)]
        if len(found) > 1:
            raise CannotJudge(f"{self.name}: {metric!r} could be {listing(found)}; give the exact name")
        if found:
            return self._intact(found[0])
        if names.key(metric) in ("loss", "trainloss") and (curve := self.training()):
            return curve
        if names.key(metric) in ("valloss", "evalloss") and (curve := self.held_out()):
            return curve
        raise CannotJudge(f"{self.name} has no values for {metric!r}; {self.contents()}")

    def held_out_names(self) -> list[str]:
        """The held-out losses with the best claim to stand for the run: one, unless it has several data sets."""

        def rank(name: str) -> tuple[bool, ...]:
            words = names.words(name)
            # Lightning's `val_loss_step` is one batch's, and MaxText's `total_loss` is a sum.
            return "test" in words, not names.is_plain(name), "bpb" in words, "step" in words, "total" in words

        held_out = [name for name, held in self.losses.items() if held]
        best = min(map(rank, held_out), default=None)
        return [name for name in held_out if rank(name) == best]

    def held_out(self) -> Curve | None:
        found = self.held_out_names()
        if len(found) > 1:
            raise CannotJudge(f"{self.name} has several held-out losses: {listing(found)}; choose one with --metric")
        return self._intact(found[0]) if found else None

    def training(self) -> Curve | None:
        """The training loss; of several, the one logged most often."""
        found = [name for name, held in self.losses.items() if not held]
        if plain := [name for name in found if names.is_plain(name)]:
            points = {name: len(curve.steps) for name, curve in self.curves.items()}
            return self._intact(min(plain, key=lambda name: (name in points, -points.get(name, 0), len(name), name)))
        return self._intact(found[0]) if len(found) == 1 else None

    def contents(self) -> str:
        known = [*self.curves, *self.damaged, *self.others]
        return f"its series are {listing(known)}" if known else "it has no series"

    def _intact(self, name: str) -> Curve:
        if name in self.damaged:
            raise CannotJudge(f"{self.name}: {self.damaged[name]}")
        return self.curves[name]
