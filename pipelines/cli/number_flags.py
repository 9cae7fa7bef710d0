"""Readers for the values of the flags that `bench` and `plan` take."""

import argparse
from collections.abc import Collection

LARGEST_COUNT = 2**24


def count(text: str, largest: int = LARGEST_COUNT) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= largest):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {largest}, got {text!r}")
    return int(text)


def positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = 0
    if not 1e-9 <= value <= 1e21:
        raise argparse.ArgumentTypeError(f"expected a positive number, such as 1.5 or 2e12; got {text!r}")
    return value


def add_names(parser: argparse.ArgumentParser, flag: str, choices: Collection[str], default: str) -> None:
    """A flag that takes some of `choices`, with commas between them. `default` says what its absence means."""

    def names(text: str) -> list[str]:
        given = list(dict.fromkeys(each.strip().lower() for each in text.split(",")))
        if unknown := [name for name in given if name not in choices]:
            raise argparse.ArgumentTypeError(f"unknown name {unknown[0]!r}; choose from {', '.join(choices)}")
        return given

    parser.add_argument(flag, type=names, metavar="NAME,...", help=f"of {', '.join(choices)} (default: {default})")
