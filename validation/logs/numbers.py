"""Numbers as programs print them and spreadsheets save them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

BLANKS = frozenset({"", "-", "--", "n/a", "#n/a", "na", "null", "none"})
LARGEST_STEP = 2**62
EXACT_DECIMALS = 6
"""A loss cut after this many decimals is off by far less than any margin."""
_DIGITS = len(str(LARGEST_STEP))
_GROUP_MARKS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_OF_TOTAL = re.compile(r"\s*(\d{1,18}) *(?:/|of) *(\d{1,18})\s*")


def parse_number(text: str) -> float:
    """A lone comma is a decimal comma. Raises ValueError."""
    text = _GROUP_MARKS.sub("", unicodedata.normalize("NFKC", text).strip()).replace("\u2212", "-")
    if text.count(",") + text.count(".") > 1 and (grouped := _GROUPED.fullmatch(text)):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", "."))


def is_number(text: str) -> bool:
    try:
        parse_number(text)
    except ValueError:
        return False
    return True


def step_and_total(cell: object, *, commas_group: bool = False) -> tuple[int, int | None]:
    """A step alone, or one written as `10/500`. Raises ValueError with the reason."""
    if isinstance(cell, str) and (found := _OF_TOTAL.fullmatch(cell)):
        return int(found[1]), int(found[2])
    return parse_step(cell, commas_group=commas_group), None


def parse_step(cell: object, *, commas_group: bool = False) -> int:
    """A whole number from 0 up. Raises ValueError with the reason."""
    if isinstance(cell, str):
        text = cell.strip()
        if text.isdecimal() and len(text) < _DIGITS:
            return int(text)
        if _AMBIGUOUS.fullmatch(text):
            if not (commas_group and "," in text):
                raise ValueError(
                    f"the step {text!r} may hold a decimal or a thousands mark; save steps as plain digits"
                )
            text = text.replace(",", "")
        number: object = parse_number(text) if is_number(text) else None
    else:
        number = cell
    if (
        isinstance(number, int | float)
        and not isinstance(number, bool)
        and 0 <= number < LARGEST_STEP
        and not number % 1
    ):
        return int(number)
    raise ValueError(f"the step {str(cell)[:40]!r} is not a whole number from 0 up")


def plain_steps(cells: Sequence[Any]) -> list[int] | None:
    """The steps, if each cell is an integer or only digits."""
    kinds = set(map(type, cells))
    if kinds != {int} and not (kinds == {str} and all(map(str.isdecimal, cells)) and max(map(len, cells)) < _DIGITS):
        return None
    steps = list(map(int, cells))
    return steps if min(steps) >= 0 and max(steps) < LARGEST_STEP else None


def looks_cut(text: str, earlier: Sequence[str]) -> bool:
    """Whether a number at the very end of a file has lost digits, going by those before it in its series."""

    def tail(number: str) -> int:
        return len(number.strip().replace(",", ".").partition(".")[2])

    if not is_number(text):
        return True
    finite = [number for number in earlier if number.strip()[-1:].isdigit()]
    if not finite or text.strip()[-1:].isalpha():
        return False
    # Where trailing zeros are left off, one number in ten is a digit short, but only one in a hundred is two short.
    tails = sorted(map(tail, finite))
    least = max(tails[0], tails[len(tails) // 2] - 1)
    return tail(text) < (least if all("e" in number.lower() for number in finite) else min(least, EXACT_DECIMALS))
