"""Trainers print one line over and over with other digits, so where its numbers stand is worked out only once."""

import re
from dataclasses import dataclass, field

from fp8gate.validation.logs.recording import Series

MOST_TEMPLATES = 20_000
COLOUR = re.compile(r"(?:\x1b|#033|\\x1b|\\033)\[[\d;?]*[A-Za-z]")
_SAME_DIGITS = bytes.maketrans(b"123456789", b"000000000")


def pattern(line: str) -> bytes:
    """Equal for lines that differ in digits only."""
    return line.encode().translate(_SAME_DIGITS)


@dataclass(frozen=True, slots=True)
class Template:
    """Where the step and each series' value stand. Without a step, such lines hold nothing to read."""

    step: slice | None = None
    values: tuple[tuple[Series, slice, bool], ...] = ()
    """The flag marks a value that is printed again on every line until it changes."""
    fixed: tuple[tuple[slice, str], ...] = ()
    """Digits that must be the same for the template to hold, such as a count of skipped steps that is 0."""

    def holds(self, line: str) -> bool:
        for place, digits in self.fixed:  # noqa: SIM110 - this runs for every line, and `all` takes twice as long.
            if line[place] != digits:
                return False
        return True

    def apply(self, line: str, step: int) -> None:
        for series, place, repeats in self.values:
            text = line[place]
            if not (repeats and text == series.recent[-1]):
                series.recent.append(text)
                series.add(step, float(text))


@dataclass
class Trail:
    """What reading one line found, as spans in that line without its colours."""

    step: tuple[int, int] | None = None
    values: list[tuple[Series, tuple[int, int], bool]] = field(default_factory=list)
    fixed: list[tuple[int, int]] = field(default_factory=list)
    regular: bool = True
    """Any line of the same pattern would be read the same way."""

    def template(self, raw: str, line: str) -> Template | None:
        if not self.regular or (self.values and not self.step) or any(each.damage for each, _, _ in self.values):
            return None
        if not self.step:
            return Template()
        places = list(range(len(raw)))
        for colour in reversed(list(COLOUR.finditer(raw))):
            del places[colour.start() : colour.end()]
        spans = [self.step, *(span for _, span, _ in self.values), *self.fixed]
        if len(places) != len(line) or any(places[stop - 1] - places[start] >= stop - start for start, stop in spans):
            return None
        step, *cuts = (slice(places[start], places[stop - 1] + 1) for start, stop in spans)
        values = tuple((series, cut, repeats) for (series, _, repeats), cut in zip(self.values, cuts, strict=False))
        return Template(step, values, tuple((cut, raw[cut]) for cut in cuts[len(values) :]))
