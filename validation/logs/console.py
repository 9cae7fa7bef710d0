"""What trainers print: a step and named numbers on a line, behind any colours, ranks and timestamps."""

import math
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from fp8gate.validation.logs import mllog, names, numbers
from fp8gate.validation.logs.log import Note
from fp8gate.validation.logs.recording import CUT_SHORT, Recording

MOST_LINE_CHARACTERS = 10_000
"""Longer lines are dumps of configs or samples; a line of Megatron's has about 400."""
MOST_NAME_CHARACTERS = 60
NO_LOSS_ON_THIS_RANK = -1.0
"""What torchtitan prints on pipeline stages other than the last."""

_COLOUR = re.compile(r"(?:\x1b|#033|\\x1b|\\033)\[[\d;?]*[A-Za-z]")
_NUMBER = r"[-+]?(?:(?:\d+(?:[.,]\d+|\.)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_VALUE = rf"""["']?(?: *[:=] *| +)["']?(?:tensor\(\[?)?({_NUMBER})(?![\w%]|\.\d)"""
_COUNT = r"""["']? *[:=#]? *\[? *(\d{1,3}(?:,\d{3})+(?![\d.])|\d{1,18}(?:\.\d+)?(?:e\+\d\d?)?)(?!\w|\.\d)"""
# These match lines in lower case. Each starts with plain letters, which the regex engine finds fastest.
_LOSS = re.compile(rf"(loss(?:[_/][a-z][\w/]{{0,40}}| value)?){_VALUE}")
_OTHER_LOSS = re.compile(rf"(trl|tel|bpb){_VALUE}")
_GLOBAL_STEP = re.compile(rf"global[_ ]step{_COUNT}")
_STEP = re.compile(rf"(step|iter(?:ation)?)(?<![a-z_/]step)(?<![a-z_/]iter){_COUNT}")
_LLMC_STEP = re.compile(r"(?<!\w)s:(\d{1,18}) ")
_MEGATRON_STEP = re.compile(r"iteration +(\d{1,18})/ *\d+ \|")
_MEGATRON_HELD_OUT = re.compile(r"validation(\S*) loss at iteration (\d{1,18})([^|]*)\|")
_MEGATRON_NANS = re.compile(r"nan iterations: +[1-9]")
_MEGATRON_NAN_GRADIENT = re.compile(r"grad norm: nan.*skipped iterations: +0")
_MEGATRON_SEED = re.compile(r"(?<!\w)seed \.{3,} (\d+)")
_HELD_OUT_LINE = re.compile(r"(?<![\w/.-])(val|valid|validate|validation|eval|evaluation|test)\b[a-z \]:|-]{0,16}$")
_BARE_HELD_OUT = re.compile(rf"(?:^|[\]:] *)(val(?:idation)? loss){_VALUE}\s*$")
_BARE_COLUMNS = re.compile(rf"(\d{{1,18}}) (train|val) ({_NUMBER})\s*$")
_NAME_BACKWARDS = re.compile(r"[\w/-]*(?: [\w/-]*[a-z](?![\w/.-])){0,2}")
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
    for number, line in enumerate(lines, 1):
        if mllog.MARKER in line:
            events.add(line, number)
        elif len(line) <= MOST_LINE_CHARACTERS:
            reader.add((_COLOUR.sub("", line) if "\x1b" in line or "033[" in line else line).lower(), number)
    official = events.finish()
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
        self._step = 0
        self._nan_iterations = False
        others = ["[ _/-]?".join(map(re.escape, names.words(name))) for name in also if not names.mentions_loss(name)]
        self._asked = re.compile(rf"(?<!\w)({'|'.join(others)})\)?{_VALUE}".replace("[ _/-]?", r"[\W_]{0,2}"))
        self._asks = any(others)

    def add(self, line: str, number: int) -> None:
        if "consumed samples" in line and (found := _MEGATRON_STEP.search(line)):
            self._megatron(line, number, int(found[1]))
        elif "loss at iteration" in line and (found := _MEGATRON_HELD_OUT.search(line)):
            self._megatron_held_out(line, number, found)
        elif "loss" in line or "trl:" in line or "tel:" in line or "bpb" in line or self._asks:
            self._any_trainer(line, number)
        elif found := _BARE_COLUMNS.match(line):
            self._add(f"{found[2]} loss", int(found[1]), line, number, found, 3)
        if "seed ..." in line and (found := _MEGATRON_SEED.search(line)):
            self.recording.seed = found[1]

    def _megatron(self, line: str, number: int, step: int) -> None:
        fields = self._fields(line)
        for name, found in fields:
            self._add(name, step, line, number, found)
        nans = _MEGATRON_NANS.search(line)
        if "loss: " not in line and (nans or _MEGATRON_NAN_GRADIENT.search(line)):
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
            count = found[1]
        elif found := _STEP.search(line):
            count = found[2]
            if found.start() and (held_out := _HELD_OUT_LINE.search(line, max(0, found.start() - 30), found.start())):
                prefix = "eval " if held_out[1] == "eval" else "test " if held_out[1] == "test" else "validation "
            elif found[1] == "iter" and ", time " in line:
                prefix = "iter "  # nanoGPT also prints an estimate, which it calls `train loss`.
        else:
            if found := _BARE_HELD_OUT.search(line):
                self._add(found[1], self._step, line, number, found)
            return
        try:
            self._step = numbers.parse_step(count, commas_group=True)
        except ValueError:
            return
        for name, found in fields:
            if prefix and not names.is_held_out(name) and names.mentions_loss(name):
                name = prefix + name
            if "reduced_train_loss" in line and names.is_held_out(name):
                # NeMo repeats the last evaluation on every line.
                series = self.recording.series(name)
                if series and series.recent and series.recent[-1] == found[2]:
                    continue
            if found[2].startswith("-1.0") and float(found[2]) == NO_LOSS_ON_THIS_RANK and "memory:" in line:
                continue
            self._add(name, self._step, line, number, found)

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

    def _add(self, name: str, step: int, line: str, number: int, found: re.Match[str], group: int = 2) -> None:
        if not (series := self.recording.series(name)):
            return
        text = found[group]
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
    return (backwards[::-1] + end).strip(" -/")
