"""HTML, SVG and XML in which every string is text unless it was built here."""

import html
import re
from collections.abc import Iterable

UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
"""What XML or UTF-8 cannot hold, and what would reorder the text around it."""


class Markup(str):
    """Already escaped."""


def printable(text: object) -> str:
    return UNPRINTABLE.sub("\ufffd", str(text))


def join(parts: Iterable[object]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else html.escape(printable(part)) for part in parts))


def tag(element: str, /, *children: object, **attributes: object) -> Markup:
    """`class_` stands for `class`, and `stroke_width` for `stroke-width`. An attribute of None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{element}{written}>{join(children)}</{element}>")


def _attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else html.escape(printable(value))
