"""What changed between two flows' reports."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fp8gate.validation.findings import Finding, Report
from fp8gate.validation.report.flow_facts import FlowFacts

DESCRIBED = ("commit", "dirty", "config", "setup")
"""The keys of a report that say what ran."""


@dataclass(frozen=True)
class Change:
    """None on a side that lacks the key."""

    key: str
    a: Any
    b: Any


def changed_settings(a: Report, b: Report) -> list[Change]:
    """The commit, config, versions and hardware. The definition of a recipe that neither flow ran is left out."""
    sides = [dict(flatten({key: each.extra.get(key) for key in DESCRIBED})) for each in (a, b)]
    ran = tuple(f"config.recipe.{name}." for side in sides for name in side.get("config.recipes") or ())
    changes = [each for each in _paired(*sides) if each.a != each.b]
    return [each for each in changes if not each.key.startswith("config.recipe.") or each.key.startswith(ran)]


def paired_findings(a: Report, b: Report, checks: Collection[str]) -> list[tuple[Finding | None, Finding | None]]:
    """Those of `checks` that hold a value, and any other whose status changed or that stopped being made."""
    old, new = ({(each.subject, each.stage, each.check): each for each in side.findings} for side in (a, b))
    pairs = []
    for key in old | new:
        before, after = old.get(key), new.get(key)
        measured = key[2] in checks and any(each and each.value is not None for each in (before, after))
        statuses = {each.status if each else None for each in (before, after)}
        # A recipe that only one flow ran shows among the settings; its passes are no news.
        lone_pass = statuses == {"pass", None} and not all(any(key[0] == k[0] for k in side) for side in (old, new))
        if measured or (len(statuses) > 1 and not lone_pass):
            pairs.append((before, after))
    return pairs


def changed_layers(a: Report, b: Report) -> dict[str, list[Change]]:
    """For each recipe that both flows probed, every layer's error, the largest change first."""
    old, new = (FlowFacts.of(each).layer_errors for each in (a, b))
    return {name: sorted(_paired(old[name], new[name]), key=_size, reverse=True) for name in old if name in new}


def _size(change: Change) -> float:
    return float("inf") if change.a is None or change.b is None else float(abs(change.b - change.a))


def _paired(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Change]:
    return [Change(key, a.get(key), b.get(key)) for key in {**a, **b}]


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under dotted keys."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value
