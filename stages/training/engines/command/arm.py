"""Running the user's trainer for one arm, and turning what it leaves into the arm's metrics, manifest and findings."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from fp8gate.conf.command import CommandConfig
from fp8gate.conf.schema import Config
from fp8gate.stages.training.engines.command.arguments import (
    choices_in,
    command_line,
    filled,
    forking_arguments,
    values_for,
)
from fp8gate.stages.training.engines.command.curves import read_curves
from fp8gate.stages.training.engines.command.run_program import ending_of, run_command
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, TRAIN_LOSS, Manifest, Request, Sink, worst_of_each
from fp8gate.validation.attestation import FOLDER, ORDER, OUTPUT_VARIABLE, Order, Record, read_records, write_order
from fp8gate.validation.credentials import scrubbed
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.stage_names import CONVERGENCE

LOWEST_IS_WORST = ("/gain", "/scale")


def order_for(
    config: Config, engine: CommandConfig, request: Request, tree: str | None, sources: dict[str, str]
) -> Order:
    """`attach` counts the steps of its own process, so to it a fork is a shorter run without a warm-up."""
    candidate, warms_up = request.precision != BASELINE, engine.has_warmup and not request.fork
    return Order(
        precision=request.precision,
        recipe=asdict(config.recipe[request.precision]) if candidate else None,
        steps=request.own_steps,
        bf16_steps=replace(config.train, steps=request.steps).bf16_steps if warms_up else 0,
        interval=config.probes.interval,
        include=list(config.layers.include),
        exclude=list(config.layers.exclude),
        tree=tree,
        sources=sources,
        accept=list(config.probes.accept),
        attention=list(config.probes.attention),
        blocks_in_bf16=[config.layers.first_blocks_in_bf16, config.layers.last_blocks_in_bf16],
    )


def run_trainer(
    engine: CommandConfig,
    job: ArmJob,
    order: Order,
    output: Path,
    sink: Sink,
) -> tuple[Manifest, list[Finding]]:
    """`output` is an empty folder. The command runs in the working directory."""
    write_order(output, order)
    request, warmup = job.request, job.request.fork + order.bf16_steps
    values, console = values_for(engine, request, warmup, output) | choices_in(order), output / FOLDER / "console.log"
    started, environment = time.perf_counter(), os.environ | {OUTPUT_VARIABLE: str(output)}
    arguments = command_line(engine, values, forking_arguments(engine, job, values))
    with scrubbed(console):
        run_command(arguments, directory=Path.cwd(), environment=environment, log=console, seconds=engine.seconds)
        seconds = time.perf_counter() - started
        try:
            log = Path(filled(engine.log, values)) if engine.log else console
            _require_fresh(log, output / FOLDER / ORDER)
            curves, doubts = read_curves(log, engine, request)
            records = read_records(output)
            if job.trunk and not any(job.trunk.glob("*")):
                raise CannotJudge(f"the trainer saved nothing in {job.trunk}; check engine.save")
        except CannotJudge as error:
            raise CannotJudge(f"{error}. {ending_of(console)}") from error
    rows = _layer_metrics(records, request.fork)
    for name, curve in curves.items():
        for step, value in zip(curve.steps.tolist(), curve.values.tolist(), strict=True):
            rows[step][name] = value
    for step in sorted(rows):
        sink(step, rows[step])
    held_out = curves.get(HELD_OUT_LOSS)
    manifest: Manifest = {
        "engine": engine.kind,
        "output": str(output),
        "recipe": order.recipe,
        "bf16_steps": warmup if order.recipe else request.steps,
        "first_loss": float((held_out if held_out and held_out.steps[0] <= 1 else curves[TRAIN_LOSS]).values[0]),
        "seconds": seconds,
        "devices": engine.ranks,
        "attached": bool(records),
        "attested": False,
    }
    if records:
        manifest |= _attested(records)
    findings = _merged(records, manifest.get("fp8_share", 0.0))
    if any(record.steps != order.steps for record in records):
        seen = next(record.steps for record in records if record.steps != order.steps)
        doubts.append(f"attach counted {seen} optimiser steps, not {order.steps}")
    if doubts:
        findings.append(Finding(CONVERGENCE, "log", request.precision, Status.INCONCLUSIVE, "; ".join(doubts)))
    return manifest, findings


def _require_fresh(log: Path, order: Path) -> None:
    """A log outside the output folder may be an earlier run's."""
    if not log.exists():
        raise CannotJudge(f"the trainer left no log at {log}; check engine.log")
    if max(each.stat().st_mtime for each in (log, *log.rglob("*")) if each.exists()) < order.stat().st_mtime:
        raise CannotJudge(f"{log} is older than this run, which did not write to it; check engine.log")


def _attested(records: Sequence[Record]) -> Manifest:
    first, timed = records[0], [record.step_seconds for record in records if record.step_seconds]
    foreign = list(dict.fromkeys(each for record in records for each in record.foreign))
    return {
        "attested": not foreign,
        "foreign": foreign[:10],
        "tree": None if foreign else first.tree,
        "seed": first.seed,
        "config": first.config,
        "config_hash": first.config_hash,
        "first_batch": first.first_batch,
        "topology": first.topology,
        "hardware": first.hardware,
        "versions": first.versions,
        "variables": first.variables,
        "devices": first.ranks,
        "steps_done": first.steps,
        # Ranks that share a batch share a model, and its tokens count once.
        "tokens": sum({record.first_batch: record.tokens for record in records}.values()),
        "parameters": max(record.parameters for record in records),
        "backend": "+".join(sorted({each for record in records for each in record.backends})) or None,
        "emulated": any(record.emulated for record in records),
        "fp8_share": sum(record.fp8_flops for record in records) / max(sum(record.flops for record in records), 1),
        "step_seconds": max(timed, default=None),
        "probe_seconds": max(record.probe_seconds for record in records),
    }


def _merged(records: Sequence[Record], fp8_share: float) -> list[Finding]:
    """Of each check, the worst finding over the ranks."""
    if any(each.fp8_flops for each in records):
        # A pipeline's stage may hold only layers that stay in BF16.
        records = [replace(each, findings=[f for f in each.findings if not _has_no_fp8_layer(f)]) for each in records]
    worst = worst_of_each({f"rank {each.rank}" if len(records) > 1 else "": each.findings for each in records})
    return [
        replace(each, value=fp8_share) if each.check == "audit" and each.status is Status.PASS and each.value else each
        for each in worst
    ]


def _has_no_fp8_layer(finding: Finding) -> bool:
    """An audit that found a fault names the layer in its details."""
    return (finding.check, finding.status, finding.value, finding.details) == ("audit", Status.FAIL, 0.0, {})


def _layer_metrics(records: Sequence[Record], fork: int) -> dict[int, dict[str, float]]:
    """By step, the worst of each reading over the ranks."""
    rows: dict[int, dict[str, float]] = defaultdict(dict)
    for stored in (row for record in records for row in record.metrics):
        row = rows[fork + stored["step"]]
        for name, value in stored.items():
            if name != "step" and value is not None:
                row[name] = (min if name.endswith(LOWEST_IS_WORST) else max)(value, row.get(name, value))
    return rows
