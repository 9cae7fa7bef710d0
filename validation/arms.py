"""An arm is one training run. It leaves a small folder, and everything downstream reads only that."""

import json
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

import numpy as np

from fp8gate.validation.atomic_files import write_json
from fp8gate.validation.credentials import redacted
from fp8gate.validation.curve import Curve
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status, first_worst

Sink = Callable[[int, Mapping[str, float]], None]
"""Takes a step, counted from 1, and its metrics. Step 0 is the untrained model."""
SaveCase = Callable[..., str]
"""Takes a backend, and a failing layer's name and tensors. It saves them, and says how to replay them."""

ARM_SCHEMA = 1
BASELINE = "bf16"
LONG, LADDER, NO_WARMUP = "long", "ladder", "no-warmup"
LONGER = "longer"
"""The variant of a baseline that shows what more tokens would gain."""
CONTROL = "control"
"""The variant of a candidate whose FP8 is made worse on purpose."""
FORK = "fork-"

TRAIN_LOSS = "train/loss"
GRADIENT_NORM = "train/gradient_norm"
HELD_OUT = "held_out/"
IN_BF16 = "_in_bf16"
HELD_OUT_LOSS = f"{HELD_OUT}loss"
HELD_OUT_LOSS_BF16 = HELD_OUT_LOSS + IN_BF16


@dataclass(frozen=True)
class Request:
    precision: str
    """`bf16`, or the name of a recipe."""
    seed: int
    steps: int
    variant: str = ""
    """`LONG`, `LADDER`, `NO_WARMUP` or what `fork_at` gives; empty for a whole run of the parity check."""

    @property
    def fork(self) -> int:
        """The steps that this arm takes over from its seed's baseline."""
        return int(self.variant.removeprefix(FORK)) if self.variant.startswith(FORK) else 0

    @property
    def baseline(self) -> "Request":
        """That of a whole run, a fork or a control."""
        return Request(BASELINE, self.seed, self.steps)

    @property
    def own_steps(self) -> int:
        return self.steps - self.fork

    def __str__(self) -> str:
        return f"{self.precision} seed {self.seed}, {self.steps} steps" + f", {self.variant}" * bool(self.variant)


def fork_at(step: int) -> str:
    return f"{FORK}{step}"


class Trunk(TypedDict):
    """Where under the home's `trunks` a baseline saved its state, and after which steps."""

    name: str
    steps: list[int]
    saved_with: NotRequired[str]
    """A digest of `engine.save`, which is no part of the baseline's fingerprint."""
    files: NotRequired[int]
    """How many it saved."""


class Stop(TypedDict):
    """Why a long arm was stopped early, and what it left for finding the cause."""

    reason: str
    step: int
    batches: str
    checkpoint: str | None


class Manifest(TypedDict, total=False):
    """What really ran. Which keys an arm has depends on its engine."""

    schema: int
    request: dict[str, Any]
    rows: int
    inputs: Mapping[str, Any]
    """All that the arm's fingerprint covers."""
    backend: str | None
    emulated: bool | None
    recipe: dict[str, Any] | None
    steps_done: int
    bf16_steps: int
    tokens: int
    parameters: int
    fp8_share: float
    seconds: float
    probe_seconds: float
    clock: list[tuple[int, float]]
    """When some of the steps ended, in seconds since 1970."""
    devices: int
    sharing: int
    """How many arms took turns on each of those devices."""
    trunk: Trunk
    # A long arm's:
    resumed_at: list[int]
    stopped: Stop
    # Those of a trainer of the user's own:
    engine: str
    output: str
    first_loss: float
    attached: bool
    """Whether it calls `attach`. Only then does it have the keys after `attested`."""
    attested: bool
    foreign: list[str]
    tree: str | None
    step_seconds: float | None
    seed: int | None
    config: Any
    config_hash: str | None
    first_batch: str | None
    topology: Any
    hardware: dict[str, str]
    versions: dict[str, str]
    variables: dict[str, str]


@dataclass(frozen=True, eq=False)
class Arm:
    folder: Path
    request: Request
    manifest: Manifest
    curves: dict[str, Curve]
    findings: list[Finding]

    @property
    def device_hours(self) -> float:
        return self.manifest["seconds"] * self.manifest.get("devices", 1) / self.manifest.get("sharing", 1) / 3600

    def final(self, metric: str) -> float:
        """The metric at the requested last step, which a truncated arm does not have."""
        curve = self.curves.get(metric)
        if curve is None or curve.steps[-1] != self.request.steps:
            raise CannotJudge(f"{self.request} has no {metric} at its last step; see {self.folder}")
        return float(curve.values[-1])


def worst_of_each(by_origin: Mapping[str, list[Finding]]) -> list[Finding]:
    """Of each check, the first of its worst findings. One that does not pass names its origin, if that has a name."""
    by_check: dict[str, list[Finding]] = defaultdict(list)
    for origin, findings in by_origin.items():
        for each in findings:
            named = origin and each.status is not Status.PASS
            by_check[each.check].append(replace(each, message=f"{origin}: {each.message}") if named else each)
    return list(map(first_worst, by_check.values()))


def read_arm(folder: Path) -> Arm:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["schema"] != ARM_SCHEMA:
            raise CannotJudge(f"{folder} has schema {manifest['schema']!r}; upgrade fp8gate to read it")
        findings = [Finding.from_json(each) for each in json.loads((folder / "findings.json").read_bytes())]
        points: dict[str, dict[int, float]] = defaultdict(dict)
        rows = 0
        for step, metrics in read_metrics(folder):
            rows += 1
            for name, value in metrics.items():
                points[name][step] = value
        if rows != manifest["rows"]:
            raise ValueError(f"metrics.jsonl has {rows} of its {manifest['rows']} rows")
        curves = {
            name: Curve(name, np.array(sorted(series)), np.array([series[step] for step in sorted(series)]))
            for name, series in points.items()
        }
        return Arm(folder, Request(**manifest["request"]), manifest, curves, findings)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CannotJudge(f"the arm in {folder} is damaged ({error}); delete that folder to run it again") from error


def read_metrics(folder: Path) -> Iterator[tuple[int, dict[str, float]]]:
    with (folder / "metrics.jsonl").open(encoding="utf-8") as lines:
        for line in lines:
            row = json.loads(line)
            yield row.pop("step"), {name: math.nan if value is None else float(value) for name, value in row.items()}


class ArmWriter:
    """A sink for an arm's metrics. The folder appears, whole, only when `finish` is called."""

    def __init__(self, folder: Path, request: Request) -> None:
        self.folder, self.request, self.rows = folder, request, 0
        folder.parent.mkdir(parents=True, exist_ok=True)
        self.draft = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=folder.parent))
        self._metrics = (self.draft / "metrics.jsonl").open("w", encoding="utf-8")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)
        self._metrics.close()

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        strict = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._metrics.write(json.dumps({"step": step} | strict) + "\n")
        self.rows += 1

    def finish(self, manifest: Manifest, findings: list[Finding]) -> None:
        self._metrics.close()
        head = {"schema": ARM_SCHEMA, "request": asdict(self.request), "rows": self.rows}
        write_json(self.draft / "findings.json", redacted([asdict(finding) for finding in findings]))
        write_json(self.draft / "manifest.json", redacted({**head, **manifest}))
        self.draft.chmod(self.folder.parent.stat().st_mode)
        try:
            self.draft.rename(self.folder)
        except OSError:
            # Another flow may have finished the same arm first.
            if not self.folder.is_dir():
                raise
