"""The two files through which a flow and `attach` talk: the order for an arm, and each rank's record of it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fp8gate.validation.atomic_files import write_json
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

ATTESTATION_SCHEMA = 1
OUTPUT_VARIABLE = "FP8GATE_OUTPUT"
"""Names an arm's output folder in the command's environment."""
FOLDER = ".fp8gate"
"""Within the output folder."""
ORDER = "order.json"
UNJUDGED, ACCEPTED = "unjudged", "accepted"
"""The checks that list, in `details.places`, FP8 work that no probe judged, and what the user accepts unchecked."""


@dataclass(frozen=True, kw_only=True)
class Order:
    """What the trainer was asked to do."""

    precision: str | None
    """`bf16` or a recipe's name; None leaves it to each layer's own configuration."""
    recipe: dict[str, Any] | None = None
    steps: int | None = None
    bf16_steps: int = 0
    interval: int
    include: list[str]
    exclude: list[str]
    tree: str | None = None
    sources: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each Python file that is being judged, by its path in the tree."""
    degrade: bool = False
    """Whether this is a calibration's control."""
    accept: list[str] = field(default_factory=list)
    """Patterns of the modules and parameters that may go unchecked."""
    attention: list[str] = field(default_factory=list)
    """Patterns of the modules that are to be judged as attention."""
    blocks_in_bf16: list[int] = field(default_factory=lambda: [0, 0])
    """How many at the model's start, and at its end."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """What one rank saw."""

    rank: int
    ranks: int
    tree: str | None
    foreign: list[str]
    """Why the code that ran is not the tree's; empty if it is."""
    seed: int
    config: dict[str, Any]
    config_hash: str
    first_batch: str | None
    steps: int
    tokens: int
    parameters: int
    topology: dict[str, Any]
    hardware: dict[str, str]
    versions: dict[str, str]
    variables: dict[str, str]
    backends: list[str]
    emulated: bool
    fp8_flops: float
    flops: float
    step_seconds: float | None
    """The median over the steps after the warm-up that were not probed."""
    probe_seconds: float
    findings: list[Finding]
    metrics: list[dict[str, Any]]


def write_order(output: Path, order: Order) -> None:
    _write(output, ORDER, asdict(order))


def write_record(output: Path, record: Record) -> None:
    _write(output, f"rank-{record.rank}.json", asdict(record))


def read_order(output: Path) -> Order | None:
    file = output / FOLDER / ORDER
    return Order(**_read(file, Order)) if file.exists() else None


def read_records(output: Path) -> list[Record]:
    """Those of every rank, or none if the trainer did not call `attach`."""
    stored = [_read(file, Record) for file in (output / FOLDER).glob("rank-*.json")]
    records = [replace(Record(**each), findings=list(map(Finding.from_json, each["findings"]))) for each in stored]
    ranks = max((record.ranks for record in records), default=0)
    if missing := sorted(set(range(ranks)) - {record.rank for record in records}):
        raise CannotJudge(
            f"rank {missing[0]} of {ranks} left no record in {output / FOLDER}; "
            "call attach on every rank, and let every node write to that folder"
        )
    return sorted(records, key=lambda record: record.rank)


def _write(output: Path, name: str, content: Mapping[str, Any]) -> None:
    (output / FOLDER).mkdir(parents=True, exist_ok=True)
    write_json(output / FOLDER / name, {"schema": ATTESTATION_SCHEMA, **content})


def _read(file: Path, kind: type[Order] | type[Record]) -> dict[str, Any]:
    try:
        stored = json.loads(file.read_bytes())
        if stored["schema"] != ATTESTATION_SCHEMA:
            raise CannotJudge(f"{file} has schema {stored['schema']!r}; use one fp8gate for the flow and the trainer")
        stored = {"accept": [], "attention": [], "blocks_in_bf16": [0, 0]} | stored  # The first release had none.
        return {each.name: stored[each.name] for each in fields(kind)}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CannotJudge(f"{file} is damaged ({type(error).__name__}: {error})") from error
