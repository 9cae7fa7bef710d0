"""What any attachment does around its checks: it takes its order, prints its findings and writes its record."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fp8gate.kernels.recipes import Recipe, recipe_named
from fp8gate.stages.training.attach import provenance
from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.attestation import OUTPUT_VARIABLE, Order, Record, read_order, write_record
from fp8gate.validation.findings import Finding, Status


def order_and_folder(
    recipe: str | Recipe | None,
    exclude: Sequence[str],
    interval: int,
    output: str | os.PathLike[str] | None,
    accept: Sequence[str],
) -> tuple[Order, Path | None]:
    """A flow's order if the output folder holds one, or else the one that these arguments make."""
    if not (isinstance(interval, int) and interval >= 1):
        raise ValueError(f"interval must be a whole number of steps, at least 1; got {interval!r}")
    named = output or os.environ.get(OUTPUT_VARIABLE)
    folder = Path(named).absolute() if named else None
    if folder and (order := read_order(folder)):
        return order, folder
    chosen = recipe_named(recipe) if isinstance(recipe, str) and recipe != BASELINE else recipe
    name, fields = (chosen.name, asdict(chosen)) if isinstance(chosen, Recipe) else (chosen, None)
    left_out, accepted = ([each] if isinstance(each, str) else list(each) for each in (exclude, accept))
    return Order(
        precision=name, recipe=fields, interval=interval, include=["*"], exclude=left_out, accept=accepted
    ), folder


def record_from(ledger: ModelLedger, config: dict[str, Any], **own: Any) -> Record:
    """`own` are the fields that follow neither from the ledger nor from the trainer's settings."""
    order = ledger.order
    foreign = provenance.foreign_code(order.sources) if order.steps else ["it ran outside a flow"]
    return Record(
        tree=None if foreign else order.tree,
        foreign=foreign,
        config=config,
        config_hash=hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest(),
        backends=sorted(ledger.backends),
        emulated=ledger.emulated,
        fp8_flops=ledger.fp8_flops,
        flops=float(ledger.flops.total()),
        **own,
    )


class Publisher:
    def __init__(self, order: Order, folder: Path | None, record: Callable[[list[Finding]], Record]) -> None:
        self._prints, self._folder, self._record = order.steps is None, folder, record
        self._printed: list[tuple[str, Status]] = []

    def publish(self, findings: list[Finding], rank: int, ranks: int, *, final: bool) -> None:
        self.tell(findings, rank, ranks, final=final)
        if self._folder:
            try:
                write_record(self._folder, self._record(findings))
            except OSError as error:
                print(f"fp8gate: cannot write to {self._folder}: {error.strerror}", file=sys.stderr)

    def tell(self, findings: list[Finding], rank: int, ranks: int, *, final: bool = False) -> None:
        """Outside a flow: whenever a status changes, and at the end. Later ranks tell only what does not pass."""
        statuses = [(each.check, each.status) for each in findings]
        if self._prints and (final or statuses != self._printed):
            self._printed, where = statuses, f"fp8gate rank {rank}" if ranks > 1 else "fp8gate"
            for each in findings:
                if not rank or each.status not in (Status.PASS, Status.WARN):
                    print(f"{where}: {each.status.upper()} {each.subject}: {each.message}", file=sys.stderr)
