"""What `plan` takes from the records of `bench step` and `bench moe`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from fp8gate.conf.decoder import Decoder
from fp8gate.stages.tools.bench.step.cases import Case, Contender, Point, Rates
from fp8gate.stages.tools.capacity.job import BlockWork
from fp8gate.validation.errors import CannotJudge

T = TypeVar("T")
READABLE_SCHEMA = 1
PARTS = ("gemm", "attention", "other", "idle")


@dataclass(frozen=True, kw_only=True)
class Block:
    """One contender's measured block, beside the same block in BF16."""

    source: str
    hardware: str
    device_bytes: int | None
    work: BlockWork
    rates: Rates
    point: Point
    own: Mapping[str, float]
    baseline: Mapping[str, float]
    """Seconds by part."""


@dataclass(frozen=True, kw_only=True)
class Experts:
    """One grouped GEMM's forward and backward pass under balanced routing, with its quantisation."""

    source: str
    hardware: str
    backend: str
    recipe: str
    weights: int
    """Of one expert."""
    tokens: float
    flops_per_second: float


@dataclass(frozen=True)
class Measurements:
    blocks: list[Block]
    experts: list[Experts]

    def on(self, card: str) -> "Measurements":
        """Those whose hardware's name holds this text."""
        blocks = [each for each in self.blocks if card.lower() in each.hardware.lower()]
        return Measurements(blocks, [each for each in self.experts if card.lower() in each.hardware.lower()])


def read(reports: Iterable[tuple[str, Any]]) -> Measurements:
    """From JSON reports with their sources. Whole-model runs, and contenders with wrong results, are passed over."""
    found = Measurements([], [])
    for source, report in reports:
        record = report.get("bench") if isinstance(report, dict) else None
        if not (isinstance(record, dict) and record.get("target") in ("step", "moe")):
            raise CannotJudge(f"{source} is not a finished report of `fp8gate bench step` or `fp8gate bench moe`")
        if record.get("schema") != READABLE_SCHEMA:
            raise CannotJudge(f"{source} has bench schema {record.get('schema')!r}; upgrade fp8gate to read it")
        try:
            if record["target"] == "moe":
                found.experts.extend(_experts(source, record))
            else:
                wrong = {f["subject"] for f in report["findings"] if (f["check"], f["status"]) == ("error", "fail")}
                found.blocks.extend(each for each in _blocks(source, record) if str(each.point.contender) not in wrong)
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise CannotJudge(f"{source} is damaged ({cause}); run the benchmark again") from None
    return found


def _blocks(source: str, record: Mapping[str, Any]) -> Iterable[Block]:
    case = _known(Case, {**record["case"], "shape": _known(Decoder, record["case"]["shape"])})
    rates = _known(Rates, record["rates"])
    _require_positive(case.batch, case.sequence, *vars(rates).values(), record["device_bytes"] or 1)
    points: dict[Contender, Point] = {each.contender: each for each in (_known(Point, p) for p in record["points"])}
    for point in () if case.whole else points.values():
        own, baseline = point.split, points[point.contender.baseline].split
        if not (own and baseline):
            continue
        _require_positive(point.seconds, point.host_seconds, point.saved_bytes or 1, own["gemm"], baseline["gemm"])
        _require_positive(*(split[part] or 1 for split in (own, baseline) for part in PARTS))
        yield Block(
            source=source,
            hardware=str(record["hardware"]["name"]),
            device_bytes=record["device_bytes"],
            work=BlockWork(case.shape, case.batch, case.sequence),
            rates=rates,
            point=point,
            own=own,
            baseline=baseline,
        )


def _experts(source: str, record: Mapping[str, Any]) -> Iterable[Experts]:
    for point in record["points"]:
        if point["routing"] == "balanced":
            _require_positive(*(point[key] for key in ("experts", "n", "k", "tokens_per_expert", "seconds")))
            weights, tokens = point["n"] * point["k"], point["tokens_per_expert"]
            yield Experts(
                source=source,
                hardware=str(record["hardware"]["name"]),
                backend=point["backend"],
                recipe=point["recipe"],
                weights=weights,
                tokens=tokens,
                flops_per_second=6 * point["experts"] * tokens * weights / point["seconds"],
            )


def _known(cls: type[T], stored: Mapping[str, Any]) -> T:
    """A later release may have added fields."""
    names = {each.name for each in fields(cls)}  # type: ignore[arg-type]
    return cls(**{key: value for key, value in stored.items() if key in names})


def _require_positive(*values: object) -> None:
    for value in values:
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"{value!r} stands where a positive number is due")
