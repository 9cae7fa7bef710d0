"""A long arm, which is checkpointed, resumed, watched, and stopped if it diverges."""

import functools
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fp8gate.stages.training.arm import LoopHooks, Probes
from fp8gate.stages.training.checkpoints import KEPT, Checkpoints, Journal, save
from fp8gate.stages.training.probes.early_readings import Readings
from fp8gate.stages.training.trainer import Trainer, Watcher
from fp8gate.validation.arms import (
    GRADIENT_NORM,
    TRAIN_LOSS,
    Manifest,
    Sink,
    Stop,
    worst_of_each,
)
from fp8gate.validation.attestation import ACCEPTED, UNJUDGED
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.live_divergence import Guard
from fp8gate.validation.stage_names import CONVERGENCE

BATCH_SCHEMA = 1


class LongRun(LoopHooks):
    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self.trainer, self.settings = trainer, trainer.config.stability
        self.checkpoints = Checkpoints(folder, trainer.rank)
        self.journal = Journal(folder / f"metrics-rank{trainer.rank}.jsonl")
        self.guard, self.readings = Guard(self.settings.patience), Readings(trainer)
        self._earlier: dict[str, Any] = {"seconds": 0.0, "findings": [], "resumed_at": []}
        self._started, self._checkpoint_due = time.perf_counter(), False

    def begin(self, probes: Probes, sink: Sink) -> Sink:
        self._probes, self._sink = probes, sink
        length = self._resume()
        for step, metrics in self.journal.rows(length):
            sink(step, metrics)
        self.journal.cut(length)
        return self._send

    def watch(self, step: int) -> Watcher:
        due = step % self.settings.steps_per_reading == 0
        return functools.partial(self.readings.watch, step, self._send) if due else nullcontext

    def pauses_after(self, step: int) -> bool:
        return self.settings.checkpoint_interval > 0 and step % self.settings.checkpoint_interval == 0

    def goes_on(self) -> bool:
        """A checkpoint that falls in a spike waits for its end."""
        step = self.trainer.steps_done
        self._checkpoint_due |= self.pauses_after(step)
        if self._checkpoint_due and self.guard.calm and step < self.trainer.config.train.steps:
            self._checkpoint(step)
            self._checkpoint_due = False
        return not self.guard.reason

    def finish(self, manifest: Manifest, findings: list[Finding]) -> tuple[Manifest, list[Finding]]:
        self.journal.close()
        self.journal.path.unlink(missing_ok=True)
        manifest |= {"seconds": self._seconds(), "resumed_at": self._earlier["resumed_at"]}
        if self.guard.onset and self.guard.reason:
            manifest["stopped"] = self._keep_what_led_to(self.guard.reason, self.guard.onset)
        else:
            self.checkpoints.keep_only([])
            with suppress(OSError):  # Another rank's files may still be there.
                self.checkpoints.folder.rmdir()
        return manifest, self._with_earlier(findings)

    def _send(self, step: int, metrics: Mapping[str, float]) -> None:
        if TRAIN_LOSS in metrics:
            self.guard.see(step, metrics[TRAIN_LOSS], metrics[GRADIENT_NORM])
        if self.trainer.rank == 0:
            self.journal.add(step, metrics)
        self._sink(step, metrics)

    def _seconds(self) -> float:
        return float(self._earlier["seconds"] + time.perf_counter() - self._started)

    def _with_earlier(self, findings: list[Finding]) -> list[Finding]:
        """What the probes found wrong before a crash still counts after it."""
        return worst_of_each({"": findings + [Finding.from_json(each) for each in self._earlier["findings"]]})

    def _checkpoint(self, step: int) -> None:
        probed = self._probes.inspector.ledger.steps
        found = self._with_earlier(self._probes.findings(CONVERGENCE) if probed else [])
        # Other findings short of a pass, such as a layer not seen yet, may still be settled.
        lasting = [each for each in found if each.status is Status.FAIL or each.check in ("signal", UNJUDGED, ACCEPTED)]
        run = {
            "seconds": self._seconds(),
            "findings": [asdict(each) | {"status": str(each.status)} for each in lasting],
            "resumed_at": self._earlier["resumed_at"],
            "journal": self.journal.secure(),
            "guard": asdict(self.guard),
            "probed": list(probed),
            "probe_seconds": self._probes.seconds,
        }
        self.checkpoints.write(step, {"trainer": self.trainer.state_dict(), "run": run})
        # No rank drops an old checkpoint before all have the new one.
        self.trainer.of_all_ranks(None)
        self.checkpoints.keep_only(self.checkpoints.steps()[-KEPT:])

    def _resume(self) -> int:
        """From the newest checkpoint that is sound on every rank. Returns the journal's length there."""
        trainer, steps = self.trainer, self.checkpoints.steps()
        for step in sorted(set(steps).intersection(*trainer.of_all_ranks(steps)), reverse=True):
            content = self.checkpoints.read(step)
            if all(trainer.of_all_ranks(content is not None and self.journal.holds(content["run"]["journal"]))):
                assert content
                trainer.load_state_dict(content["trainer"])
                run = content["run"]
                self._earlier, self.guard = run | {"resumed_at": [*run["resumed_at"], step]}, Guard(**run["guard"])
                self._probes.inspector.ledger.steps.extend(run["probed"])
                self._probes.seconds = run["probe_seconds"]
                self.checkpoints.keep_only([each for each in steps if each <= step])
                return int(run["journal"])
        self.checkpoints.keep_only([])
        return 0

    def _keep_what_led_to(self, reason: str, onset: int) -> Stop:
        """The harm may have been done by the update before the first bad loss, so that step's batch is kept too."""
        good = [step for step in self.checkpoints.steps() if step < onset - 1][-1:]
        self.checkpoints.keep_only(good)
        file = self.checkpoints.folder / "batches.pt"
        if self.trainer.rank == 0:
            batches = {step: self.trainer.batch(step - 1) for step in (onset - 1, onset) if step > 0}
            save({"schema": BATCH_SCHEMA, "batches": batches}, file)
        return {
            "reason": reason,
            "step": onset,
            "batches": str(file),
            "checkpoint": str(self.checkpoints.path(good[0])) if good else None,
        }
