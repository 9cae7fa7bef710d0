"""Hugging Face's `Trainer`, which prints its metrics as a dictionary without a step, beside a progress bar."""

import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise

from fp8gate.validation.logs import names
from fp8gate.validation.logs.console.patterns import BAR, BROKEN_GRADIENT
from fp8gate.validation.logs.log import Note
from fp8gate.validation.logs.recording import CUT_SHORT, Recording

COUNTED = "record"
"""The axis where no progress bar tells the steps: the training losses are numbered from 1."""
_FIELD = re.compile(r"'([^']{1,60})': (?:'|tensor\(|np\.float\d+\()?([^,'})]*)")


@dataclass(frozen=True, slots=True)
class _Record:
    line: int
    values: dict[str, str]
    training: bool
    broken_gradient: bool


class Reader:
    def __init__(self, recording: Recording) -> None:
        self.records: list[_Record] = []
        self._recording = recording
        self._bars: list[tuple[int, int, int]] = []
        """The line, the count and the total of each."""
        self._summarised = False

    def add(self, line: str, number: int) -> bool:
        """Returns whether the line is such a dictionary. One that names its step is not."""
        self._bars += [(number, int(count), int(total)) for count, total in BAR.findall(line)]
        text = line.partition("{'")[2]
        fields = dict(_FIELD.findall(f"'{text}"))
        if any((rank := names.axis_rank(name)) and rank[1] == "step" for name in fields):
            return False
        if not (losses := [name for name in fields if names.is_loss(name)]):
            return False
        training = not all(map(names.is_held_out, losses))
        if "train_runtime" in fields:
            self._summarised = True  # Its `train_loss` is the mean over the whole run.
        elif "}" not in text:
            self._recording.notes.append(CUT_SHORT)
        elif training and not ("epoch" in fields or "learning_rate" in fields):
            return False
        else:
            values = {name: value for name, value in fields.items() if self._recording.wants(name)}
            self.records.append(_Record(number, values, training, bool(BROKEN_GRADIENT.search(text))))
        return True

    def finish(self) -> None:
        """Add the records to the recording. Lines that name their steps come first."""
        if not self.records:
            return
        recording, bars = self._recording, self._training_bars()
        steps, alone = self._steps(bars), recording.is_empty()
        axis = "step" if steps else COUNTED
        if not (steps or alone):
            for record in self.records:
                recording.leave_out(record.line, "a loss but no step", " ".join(record.values.values()))
            return
        taken = set(recording.filled())
        counted = accumulate(int(record.training) for record in self.records)
        for step, record in zip(steps or counted, self.records, strict=True):
            recording.broken_gradients += [step] * record.broken_gradient
            for name, value in record.values.items():
                if name not in taken and (series := recording.series(name, axis)):
                    series.add_cell(step, value, "line", record.line)
        if alone:
            recording.format = "Hugging Face console"
            self._note_ending(bars, counted=not steps)

    def _note_ending(self, bars: list[tuple[int, int, int]], *, counted: bool) -> None:
        recording = self._recording
        _, count, total = bars[-1] if bars else (0, 0, 0)
        recording.finished = count == total if bars else self._summarised
        if count < total:
            recording.notes.append(Note(f"its progress bar stops at {count} of {total}", early=True))
        if counted:
            recording.notes.append(Note("it tells no steps, so its losses are numbered; runs must log equally often"))
        else:
            recording.planned = total

    def _training_bars(self) -> list[tuple[int, int, int]]:
        """Evaluation and loading have bars too. Training's is the one that is drawn again after each record."""
        if not self._bars:
            return []
        lines = [line for line, _, _ in self._bars]
        records = [record for record in self.records if record.training] or self.records
        totals = Counter(self._bars[min(bisect_right(lines, record.line), len(lines) - 1)][2] for record in records)
        total = totals.most_common(1)[0][0]
        return [bar for bar in self._bars if bar[2] == total]

    def _steps(self, bars: list[tuple[int, int, int]]) -> list[int] | None:
        """Each record's step, by the bar after it or else the bar before it.

        The bar before may lag, as tqdm skips quick updates. Neither tells anything if the records were buffered.
        """
        lines = [line for line, _, _ in bars]
        for shift in (0, -1) if bars else ():
            places = (bisect_right(lines, record.line) + shift for record in self.records)
            steps = [bars[max(0, min(place, len(bars) - 1))][1] for place in places]
            training = [step for step, record in zip(steps, self.records, strict=True) if record.training] or steps
            gaps = Counter(later - earlier for earlier, later in pairwise(training))
            usual = gaps.most_common(1)[0][0] if gaps else training[0]
            # The first step may be logged out of turn, and so may the last.
            if usual > 0 and 0 not in gaps and all(step % usual == 0 for step in training[1:-1]):
                return steps
        return None
