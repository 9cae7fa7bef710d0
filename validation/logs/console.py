"""What trainers print: a step and named numbers on a line, behind any colours, ranks and timestamps."""

import math
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from fp8gate.validation.logs import mllog, names, numbers
from fp8gate.validation.logs.log import ENDS_IN_TRACEBACK, Note
from fp8gate.validation.logs.recording import CUT_SHORT, Recording
from fp8gate.validation.logs.templates import COLOUR, MOST_TEMPLATES, Template, Trail, pattern

MOST_LINE_CHARACTERS = 10_000
"""Longer lines are dumps of configs or samples; a line of Megatron's has about 400."""
MOST_NAME_CHARACTERS = 60
NO_LOSS_ON_THIS_RANK = -1.0
"""What torchtitan prints on pipeline stages other than the last."""

_OTHER_SPACE = re.compile(r"[^\S \n]")
_DIGIT = re.compile(r"\d")
_NUMBER = r"[-+]?(?:(?:\d+(?:[.,]\d+|\.)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_VALUE = rf"""["']?(?: *[:=] *| +)["']?(?:tensor\(\[?)?({_NUMBER})(?![\w%]|[.,]\d)"""
_COUNT = r"""["']? *[:=#]? *\[? *(\d{1,3}(?:,\d{3})+(?![\d.])|\d{1,18}(?:\.\d+)?(?:e\+\d\d?)?)(?!\w|\.\d)"""
# These match lines in lower case. Each starts with plain letters, which the regex engine finds fastest.
_LOSS = re.compile(rf"(loss(?:[_/][a-z][\w/]{{0,40}}| value)?){_VALUE}")
_OTHER_LOSS = re.compile(rf"(trl|tel|bpb){_VALUE}")
_GLOBAL_STEP = re.compile(rf"global[_ ]step{_COUNT}")
_STEP = re.compile(rf"(step|iter(?:ation)?)(?<![a-z_/]step)(?<![a-z_/]iter){_COUNT}")
_LLMC_STEP = re.compile(r"(?<!\w)s:(\d{1,18}) ")
_MEGATRON_STEP = re.compile(r"iteration +(\d{1,18})/ *\d+ \|")
_MEGATRON_HELD_OUT = re.compile(r"validation(\S*) loss at iteration (\d{1,18})([^|]*)\|")
_MEGATRON_NANS = re.compile(r"nan iterations: +(\d+)")
_MEGATRON_NAN_GRADIENT = re.compile(r"grad norm: nan.*skipped iterations: +0")
_MEGATRON_SEED = re.compile(r"(?<!\w)seed \.{3,} (\d+)")
_HELD_OUT_LINE = re.compile(r"(?<![\w/.-])(val|valid|validate|validation|eval|evaluation|test)\b[a-z \]:|-]{0,16}$")
_BARE_HELD_OUT = re.compile(rf"(?:^|[\]:] *)(val(?:idation)? loss){_VALUE}\s*$")
_BARE_COLUMNS = re.compile(rf"(?:\[\w+\]:| *\d+:)? *(\d{{1,18}}) (train|val) ({_NUMBER})\s*$")
_NAME_BACKWARDS = re.compile(r"[\w/-]*(?: [\w/-]*[a-z](?![\w/.-])){0,2}")
_EARLIER_VALUE = re.compile(r".*\b(?:nan|inf) ")
_HELD_OUT_TAG = re.compile(r"(?:/ *\d+)?[ \]:|,-]*[\[(]?(val|valid|validation|eval|test)[\]):| ]+(?![\]):| \d])")
_NAN_ERROR = re.compile(r"found (?:nan|inf) in|unexpected result (?:nan|inf)|loss is (?:nan|inf)\b")
_FAMILIES = {
    "consumed samples": "Megatron console",
    "reduced_train_loss": "NeMo console",
    "completed step": "MaxText console",
    " tps: ": "torchtitan console",
    " trl:": "llm.c log",
    " tok/s": "llm.c console",
    "step_avg": "modded-nanogpt console",
    ", mfu ": "nanoGPT console",
}


def read(lines: Iterable[str], also: Collection[str]) -> Recording:
    """If the output holds MLPerf events with a loss, they are read instead of the lines around them."""
    reader, events = _Reader(also), mllog.Reader(also)
    templates: dict[bytes, Template | None] = {}
    for number, line in enumerate(lines, 1):
        if len(line) > MOST_LINE_CHARACTERS:
            continue
        key = pattern(line)
        template = templates.get(key)
        if template and (template.zero is None or line[template.zero] == "0"):
            if template.step:
                reader.step = int(line[template.step])
                template.apply(line, reader.step)
            continue
        learn = key not in templates and len(templates) < MOST_TEMPLATES
        template = events.add(line, number) if mllog.MARKER in line else reader.add(line, number, learn=learn)
        if learn:
            templates[key] = template
    official = events.finish()
    if reader.crashed_after == reader.step:
        reader.recording.notes.append(ENDS_IN_TRACEBACK)
        official.notes.append(ENDS_IN_TRACEBACK)
    if official.is_empty():
        return reader.recording
    official.notes += [note for note in reader.recording.notes if note.blocks]
    if reader.first_non_finite is not None:
        message = f"the console lines between its events show a non-finite loss at step {reader.first_non_finite}"
        official.notes.append(Note(message, blocks=True))
    return official


class _Reader:
    def __init__(self, also: Collection[str]) -> None:
        self.recording = Recording("console", also)
        self.first_non_finite: int | None = None
        self.step = 0
        self.crashed_after: int | None = None
        self._nan_iterations = False
        self._trail = Trail()
        others = ["[ _/-]?".join(map(re.escape, names.words(name))) for name in also if not names.mentions_loss(name)]
        self._asked = re.compile(rf"(?<!\w)({'|'.join(others)})\)?{_VALUE}".replace("[ _/-]?", r"[\W_]{0,2}"))
        self._asks = any(others)

    def add(self, raw: str, number: int, *, learn: bool) -> Template | None:
        """Read a line. With `learn`, returns its template, unless its digits decide how it is read."""
        line = _OTHER_SPACE.sub(" ", COLOUR.sub("", raw)).lower()
        self._trail = trail = Trail()
        if "consumed samples" in line and (found := _MEGATRON_STEP.search(line)):
            self._megatron(line, number, found)
        elif "loss at iteration" in line and (found := _MEGATRON_HELD_OUT.search(line)):
            self._megatron_held_out(line, number, found)
            trail.regular = False
        elif "loss" in line or "trl:" in line or "tel:" in line or "bpb" in line or self._asks:
            self._any_trainer(line, number)
        if not trail.values and (found := _BARE_COLUMNS.match(line)):
            trail.step = found.span(1)
            self._add(f"{found[2]} loss", int(found[1]), line, number, found, group=3)
        if "seed ..." in line and (found := _MEGATRON_SEED.search(line)):
            self.recording.seed = found[1]
            trail.regular = False
        if line.endswith("traceback (most recent call last):\n"):
            self.crashed_after, trail.regular = self.step, False
        elif "error" in line and _NAN_ERROR.search(line):
            self.recording.notes.append(
                Note(f"the trainer reports a NaN or infinity after step {self.step}", blocks=True)
            )
        return trail.template(raw, line) if learn else None

    def _megatron(self, line: str, number: int, head: re.Match[str]) -> None:
        step = self.step = int(head[1])
        self._trail.step = head.span(1)
        fields = self._fields(line)
        for name, found in fields:
            self._add(name, step, line, number, found)
        has_loss = any(names.is_loss(name) for name, _ in fields)
        counted = _MEGATRON_NANS.search(line)
        nans = bool(counted and counted[1] != "0")
        self._trail.zero = counted.start(1) if counted else None
        self._trail.regular &= has_loss and not nans
        if not has_loss and (nans or _MEGATRON_NAN_GRADIENT.search(line)):
            # Megatron leaves a NaN loss out of the line, as it does the loss of skipped iterations.
            if series := self.recording.series("lm loss"):
                series.add(step, math.nan)
                self.first_non_finite = self.first_non_finite or step
        elif nans and not self._nan_iterations:
            self._nan_iterations = True
            self.recording.notes.append(Note(f"Megatron counts NaN iterations at step {step}", blocks=True))

    def _megatron_held_out(self, line: str, number: int, head: re.Match[str]) -> None:
        step, where = int(head[2]), head[3].strip()
        final = where.startswith("on ")
        split = "test" if "test" in where else "validation"
        for name, found in self._fields(line):
            name = f"{name.removesuffix(' value')} {split}{head[1]} {'' if final else where}".strip()
            series = self.recording.series(name)
            # The closing evaluation repeats the last step on other batches; not every run gets that far.
            if not (final and series and series.steps and series.steps[-1] == step):
                self._add(name, step, line, number, found)

    def _any_trainer(self, line: str, number: int) -> None:
        fields = self._fields(line)
        if not fields or "completed eval step" in line:
            return
        prefix = ""
        if found := ("global" in line and _GLOBAL_STEP.search(line)) or ("l:" in line and _LLMC_STEP.search(line)):
            count, self._trail.step = found[1], found.span(1)
        elif found := _STEP.search(line):
            count, self._trail.step = found[2], found.span(2)
            before = _HELD_OUT_LINE.search(line, max(0, found.start() - 30), found.start())
            if held_out := before or _HELD_OUT_TAG.match(line, found.end()):
                prefix = "eval " if held_out[1] == "eval" else "test " if held_out[1] == "test" else "validation "
            elif found[1] == "iter" and ", time " in line:
                prefix = "iter "  # nanoGPT also prints an estimate, which it calls `train loss`.
        else:
            if found := _BARE_HELD_OUT.search(line):
                self._add(found[1], self.step, line, number, found)
            return
        if found.end() == len(line) and len(count) < len(str(self.step)):
            self.recording.notes.append(CUT_SHORT)
            return
        self._trail.regular &= count.isdecimal()
        try:
            self.step = numbers.parse_step(count, commas_group=True)
        except ValueError:
            return
        if any(names.is_held_out(name) for name, _ in fields):
            prefix = ""  # The line names its own losses.
        for name, found in fields:
            if prefix and names.mentions_loss(name):
                name = prefix + name
            if found[2].startswith("-") and "memory:" in line:
                self._trail.regular = False
                if numbers.parse_number(found[2]) == NO_LOSS_ON_THIS_RANK:
                    continue
            # NeMo repeats the last evaluation on every line.
            repeats = "reduced_train_loss" in line and names.is_held_out(name)
            self._add(name, self.step, line, number, found, repeats=repeats)

    def _fields(self, line: str) -> list[tuple[str, re.Match[str]]]:
        matches = list(_LOSS.finditer(line))
        if not matches or "bpb" in line:
            matches += _OTHER_LOSS.finditer(line)
        fields = []
        for found in matches:
            start = found.start()
            before = _NAME_BACKWARDS.match(line[max(0, start - MOST_NAME_CHARACTERS) : start][::-1])
            fields.append((_name(before[0] if before else "", found[1]), found))
        if self._asks:
            fields += [(found[1], found) for found in self._asked.finditer(line)]
        return fields

    def _add(
        self,
        name: str,
        step: int,
        line: str,
        number: int,
        found: re.Match[str],
        *,
        group: int = 2,
        repeats: bool = False,
    ) -> None:
        text = found[group]
        self._trail.regular &= "," not in text and not _DIGIT.search(name)
        if not (series := self.recording.series(name)):
            return
        self._trail.values.append((series, found.span(group), repeats))
        if repeats and series.recent and series.recent[-1] == text:
            return
        if not series.steps and self.recording.format == "console":
            self.recording.format = next((family for mark, family in _FAMILIES.items() if mark in line), "console")
        if not line.endswith("\n") and found.end(group) == len(line) and numbers.looks_cut(text, series.recent):
            self.recording.notes.append(CUT_SHORT)
            return
        series.add_cell(step, text, "line", number)
        if text[-1] in "nfy" and self.first_non_finite is None and names.is_loss(name):
            self.first_non_finite = step


@lru_cache(maxsize=4096)
def _name(backwards: str, end: str) -> str:
    return (_EARLIER_VALUE.sub("", backwards[::-1]) + end).strip(" -/")
