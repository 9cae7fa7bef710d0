"""What trainers print: a step and named numbers on a line, behind any colours, ranks and timestamps."""

import math
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from fp8gate.validation.logs import names, numbers
from fp8gate.validation.logs.console import hugging_face, mllog, nemo
from fp8gate.validation.logs.console.endings import Endings
from fp8gate.validation.logs.console.patterns import BROKEN_GRADIENT, NUMBER, VALUE
from fp8gate.validation.logs.console.templates import COLOUR, MOST_TEMPLATES, Template, Trail, pattern
from fp8gate.validation.logs.dead_runs import LEAST_DEAD_POINTS
from fp8gate.validation.logs.log import Note
from fp8gate.validation.logs.recording import CUT_SHORT, Recording

MOST_LINE_CHARACTERS = 10_000
"""Longer lines are dumps of configs or samples; a line of Megatron's has about 400."""
MOST_NAME_CHARACTERS = 60
NO_LOSS_ON_THIS_RANK = -1.0
"""What torchtitan prints on pipeline stages other than the last."""

_OTHER_SPACE = re.compile(r"[^\S \n]")
_DIGIT = re.compile(r"\d")
_COUNT = r"""["']? *[:=#]? *["'\[]? *(\d{1,3}(?:,\d{3})+(?![\d.])|\d{1,18}(?:\.\d+)?(?:e\+\d\d?)?)(?!\w|\.\d)"""
# These match lines in lower case. Each starts with plain letters, which the regex engine finds fastest.
_LOSS = re.compile(rf"(loss(?:[_/][a-z][\w/]{{0,40}}| value)?){VALUE}")
_OTHER_LOSS = re.compile(rf"(trl|tel|bpb){VALUE}")
_GLOBAL_STEP = re.compile(rf"global[_ ]step(?:/max_steps)?{_COUNT}")
_STEP = re.compile(rf"(step|iter(?:ation)?)(?<![a-z_/]step)(?<![a-z_/]iter){_COUNT}")
_LLMC_STEP = re.compile(r"(?<!\w)s:(\d{1,18}) ")
_MEGATRON_STEP = re.compile(r"iteration +(\d{1,18})(?=/ *\d+ \|)")
_MEGATRON_HELD_OUT = re.compile(r"validation(\S*) loss at iteration (\d{1,18})([^|]*)\|")
_MEGATRON_COUNTS = re.compile(r"(skipped|nan) iterations: +(\d+)")
_MEGATRON_SEED = re.compile(r"(?<!\w)seed \.{3,} (\d+)")
_HELD_OUT_LINE = re.compile(r"(?<![\w/.-])(val|valid|validate|validation|eval|evaluation|test)\b[a-z \]:|-]{0,16}$")
_BARE_HELD_OUT = re.compile(rf"(?:^|[\]:] *)(val(?:idation)? loss){VALUE}\s*$")
_BARE_COLUMNS = re.compile(rf"(?:\[\w+\]:| *\d+:)? *(\d{{1,18}}) (train|val) ({NUMBER})\s*$")
_NAME_BACKWARDS = re.compile(r"[\w/-]*(?: [\w/-]*[a-z](?![\w/.-])){0,2}")
_EARLIER_VALUE = re.compile(r".*\b(?:nan|inf) ")
_HELD_OUT_TAG = re.compile(r"(?:/ *\d+)?[ \]:|,-]*[\[(]?(val|valid|validation|eval|test)[\]):| ]+(?![\]):| \d])")
_TOTAL = re.compile(r" *(?:/|of) *(\d{1,3}(?:,\d{3})+(?![\d.])|\d{1,18})(?![\w.])")
_AT_STEP = re.compile(rf"([a-z]+ loss) (?:at|after|@) (?:step|iter(?:ation)?) (\d{{1,18}}) *[:=] *({NUMBER})(?!\w)")
_NAMED_LOSS = re.compile(r"""(?<![\w/])(?:(?:train|val|eval)\w*[_/ ])?loss["']? *[:=] *[^\s\d]""")
_OLMO_STEP = re.compile(r"\[step=(\d{1,18})(?=/)[^\]]*\]\s*$")
_OLMO_METRIC = re.compile(r"(?:^|[:\]]) {2,}([a-z][\w/ .()-]{0,120})=(\S+)\s*$")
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
    templates: dict[bytes, Template] = {}
    for number, line in enumerate(lines, 1):
        if len(line) > MOST_LINE_CHARACTERS:
            if reader.step and _LOSS.search(line):
                reader.recording.leave_out(number, f"more than {MOST_LINE_CHARACTERS:,} characters")
            continue
        key = pattern(line)
        template = templates.get(key)
        if template and template.holds(line):
            if template.step:
                reader.step = int(line[template.step])
                template.apply(line, reader.step)
            continue
        learn = len(templates) < MOST_TEMPLATES or key in templates
        template = events.add(line, number) if mllog.MARKER in line else reader.add(line, number, learn=learn)
        if learn and template:
            templates[key] = template
        elif key in templates:
            del templates[key]  # This line may have changed what the template took for granted.
    printed, official = reader.finish(), events.finish()
    if official.is_empty():
        return printed
    official.notes += [note for note in (*printed.notes, *printed.omissions()) if note.blocks or note.early]
    official.stopped_by_nan = printed.stopped_by_nan
    if reader.first_non_finite is not None:
        message = f"the console lines between its events show a non-finite loss at step {reader.first_non_finite}"
        official.notes.append(Note(message, blocks=True))
    return official


class _Reader:
    def __init__(self, also: Collection[str]) -> None:
        self.recording = Recording("console", also)
        self.first_non_finite: int | None = None
        self.step = 0
        self._nan_iterations = self._in_blocks = False
        self._skipped: list[int] = []
        """The steps of Megatron's lines whose every iteration was skipped."""
        self._trail, self._endings = Trail(), Endings()
        self._hugging_face, self._nemo = hugging_face.Reader(self.recording), nemo.Reader(also)
        others = ["[ _/-]?".join(map(re.escape, names.words(name))) for name in also if not names.mentions_loss(name)]
        self._asked = re.compile(rf"(?<!\w)({'|'.join(others)})\)?{VALUE}".replace("[ _/-]?", r"[\W_]{0,2}"))
        self._asks = any(others)

    def add(self, raw: str, number: int, *, learn: bool) -> Template | None:
        """Read a line. With `learn`, returns its template, unless its digits decide how it is read."""
        line = _OTHER_SPACE.sub(" ", COLOUR.sub("", raw)).lower()
        self._trail = trail = Trail()
        taken = False
        if "%|" in line or "{'" in line or "dll " in line:
            taken = self._nemo.add(line, number) or self._hugging_face.add(line, number)
            trail.regular = not taken and "%|" not in line
        if not taken:
            self._read(line, number)
        if "seed ..." in line and (found := _MEGATRON_SEED.search(line)):
            self.recording.seed = found[1]
            trail.regular = False
        if not trail.values and self._endings.add(line, number, self._progress):
            trail.regular = False
        return trail.template(raw, line) if learn else None

    def finish(self) -> Recording:
        self._hugging_face.finish()
        self._note_skipped()
        recording = self.recording
        if not (bars := self._nemo.finish()).is_empty():
            bars.notes += [note for note in (*recording.notes, *recording.omissions()) if note.blocks]
            if not recording.is_empty():
                bars.notes.append(Note(f"only NeMo's own lines are read, not those with {recording.filled()[0]}"))
            recording = bars
        self._endings.finish(recording, self._progress)
        return recording

    @property
    def _progress(self) -> object:
        return self.step, self._nemo.step, len(self._hugging_face.records)

    def _read(self, line: str, number: int) -> None:
        trail = self._trail
        if "consumed samples" in line and (found := _MEGATRON_STEP.search(line)):
            self._megatron(line, number, found)
        elif "loss at iteration" in line and (found := _MEGATRON_HELD_OUT.search(line)):
            self._megatron_held_out(line, number, found)
            trail.regular = False
        elif "loss a" in line and (found := _AT_STEP.search(line)):
            self.step, trail.step = int(found[2]), found.span(2)
            self._add(found[1], self.step, line, number, found, group=3)
        elif "[step=" in line and "loss" not in line and (found := _OLMO_STEP.search(line)):
            self.step, trail.step, self._in_blocks = int(found[1]), found.span(1), True
            self._plan(line, found.end(1))
        elif found := _OLMO_METRIC.search(line):
            self._olmo_metric(line, number, found)
        elif "[mlperf] convergence reached" in line:
            self.recording.at_target = True
        elif "loss" in line or "trl:" in line or "tel:" in line or "bpb" in line or self._asks:
            self._any_trainer(line, number)
        if not trail.values and (found := _BARE_COLUMNS.match(line)):
            self.step, trail.step = int(found[1]), found.span(1)
            self._add(f"{found[2]} loss", self.step, line, number, found, group=3)
        if (trail.values or self._in_blocks) and "norm" in line and BROKEN_GRADIENT.search(line):
            self.recording.broken_gradients.append(self.step)
            trail.regular = False

    def _plan(self, line: str, after_step: int) -> None:
        """Note the total of a step that is written as `10/500`."""
        if found := _TOTAL.match(line, after_step):
            self.recording.planned = int(found[1].replace(",", ""))
            self._trail.fixed.append(found.span(1))

    def _olmo_metric(self, line: str, number: int, found: re.Match[str]) -> None:
        """OLMo prints the step, and under it one indented metric a line."""
        name = found[1]
        if not self._in_blocks:
            self._any_trainer(line, number)
        elif self.recording.wants(name) and (series := self.recording.series(name)):
            self.recording.format = "OLMo console"
            if not line.endswith("\n") and numbers.looks_cut(found[2], series.recent):
                self.recording.notes.append(CUT_SHORT)
            else:
                series.add_cell(self.step, found[2].replace(",", ""), "line", number)
        self._trail.regular &= not (self.recording.wants(name) or names.is_gradient_norm(name) or _DIGIT.search(name))

    def _megatron(self, line: str, number: int, head: re.Match[str]) -> None:
        step = self.step = int(head[1])
        self._trail.step = head.span(1)
        self._plan(line, head.end())
        counts = {found[1]: found for found in _MEGATRON_COUNTS.finditer(line)}
        self._trail.fixed += [found.span(2) for found in counts.values()]
        skipped, nans = (kind in counts and counts[kind][2] != "0" for kind in ("skipped", "nan"))
        # Where every iteration was skipped, the loss is left out, or since Megatron-Core 0.17 printed as 0.
        fields = [
            (name, found)
            for name, found in self._fields(line)
            if not ((skipped or nans) and names.is_loss(name) and numbers.parse_number(found[2]) == 0)
        ]
        for name, found in fields:
            self._add(name, step, line, number, found)
        has_loss = any(names.is_loss(name) for name, _ in fields)
        self._trail.regular &= has_loss and not (skipped or nans)
        if not has_loss and (nans or (not skipped and "grad norm: nan" in line)):
            if series := self.recording.series("lm loss"):
                series.add(step, math.nan)
                self.first_non_finite = self.first_non_finite or step
        elif not has_loss and skipped:
            self._skipped.append(step)
        elif nans and not self._nan_iterations:
            self._nan_iterations = True
            self.recording.notes.append(Note(f"Megatron counts NaN iterations at step {step}", blocks=True))

    def _note_skipped(self) -> None:
        """FP16 skips a step now and then. A run that does nothing else to its end is dead."""
        if not (self._skipped and (series := self.recording.series("lm loss"))):
            return
        skipped = list(dict.fromkeys(self._skipped))
        last = series.steps[-1] if series.steps else -1
        if len(ending := [step for step in skipped if step > last]) >= LEAST_DEAD_POINTS:
            series.add(ending[0], math.nan)
            message = f"Megatron skipped every step from {ending[0]} on, which is read as NaN"
            self.recording.notes.append(Note(message, blocks=True))
        else:
            message = f"left out {len(skipped)} of Megatron's lines, first at step {skipped[0]}, for skipped steps"
            self.recording.notes.append(Note(message))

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
        if "completed eval step" in line:
            return
        if not fields:
            if _STEP.search(line) and _NAMED_LOSS.search(line):
                self._leave_out(number, "a loss that is not a number", line)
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
            elif losses := [found[2] for name, found in fields if names.is_plain(name)]:
                self._leave_out(number, "a loss but no step", " ".join(losses))
            return
        if found.end() == len(line) and len(count) < len(str(self.step)):
            self.recording.notes.append(CUT_SHORT)
            return
        self._trail.regular &= count.isdecimal()
        try:
            self.step = numbers.parse_step(count, commas_group=True)
        except ValueError:
            self._leave_out(number, "a step that is not a whole number", line)
            return
        # NeMo 2 gives the total with its `iteration`. An evaluation's own count has the total of its batches.
        counter = _STEP.search(line) if found.re is _GLOBAL_STEP and not _TOTAL.match(line, found.end()) else None
        evaluates = prefix or (self.recording.planned and all(names.is_held_out(name) for name, _ in fields))
        if not evaluates and (not counter or counter[2] == count):
            self._plan(line, (counter or found).end())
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

    def _leave_out(self, number: int, holding: str, text: str) -> None:
        """What comes before the first step is settings or source code, and not a loss."""
        self._trail.regular = False
        if self.step:
            self.recording.leave_out(number, holding, text)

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
