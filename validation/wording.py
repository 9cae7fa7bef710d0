"""Pieces of text that many messages and reports share."""

from collections.abc import Iterable, Sequence


def some(items: Iterable[object], most: int, separator: str = ", ") -> str:
    """The first `most` items, as in "a, b and 3 more"."""
    texts = list(map(str, items))
    return separator.join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def markdown_table(rows: Sequence[Sequence[str]], *, aligned: bool = False) -> str:
    """The first row is the heading, and cells are already escaped. An `aligned` table reads well in a terminal too."""
    widths = [max(map(len, column)) if aligned else 0 for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * (width if aligned else 3) for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
