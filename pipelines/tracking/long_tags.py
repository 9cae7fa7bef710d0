"""JSON in MLflow tags. A store need keep only 5,000 bytes of a tag, and cuts the rest off without a word."""

import json
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

TAG_BYTES = 5000


def split(key: str, text: str) -> dict[str, str]:
    """The tag `key`, and for a longer text also `key.2`, `key.3` and so on."""
    tags: dict[str, str] = {}
    while text:
        part = tags[_name(key, len(tags) + 1)] = text.encode()[:TAG_BYTES].decode(errors="ignore")
        text = text[len(part) :]
    return tags


def read(key: str, tags: Mapping[str, str]) -> Any:
    """The JSON object that `split` stored. Parts that remain from a longer, earlier value are ignored."""
    names = takewhile(tags.__contains__, (_name(key, number) for number in count(1)))
    return json.JSONDecoder().raw_decode("".join(tags[name] for name in names))[0]


def _name(key: str, number: int) -> str:
    return key if number == 1 else f"{key}.{number}"
