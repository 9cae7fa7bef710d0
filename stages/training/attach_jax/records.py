"""The record of a JAX process, in the format that `attach` writes."""

import hashlib
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import torch

from fp8gate.stages.training import environment
from fp8gate.stages.training.attach.reporting import record_from
from fp8gate.stages.training.attach_jax.checks.step_ledger import StepLedger
from fp8gate.stages.training.attach_jax.program.leaves import Path
from fp8gate.stages.training.attach_jax.replay.replay import Replay, fetch, fingerprints
from fp8gate.validation.attestation import Record
from fp8gate.validation.findings import Finding

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "qwix", "maxtext")


class Workload:
    """What must be the same in both arms of a pair, and must differ between seeds."""

    def __init__(self) -> None:
        self.tokens = self.parameters = 0
        self.seed = 0
        """JAX has no global seed, so a digest of the first weights stands for it."""
        self.first_batch: str | None = None
        self.mesh: dict[str, int] = {}
        self._tokens_by_call: dict[Hashable, int] = {}

    def see(self, shapes: Hashable, replay: Replay, inputs: Mapping[Path, Any]) -> None:
        """Token IDs count one each; of other inputs, each example does."""
        if shapes in self._tokens_by_call:
            return
        batch = _batch_in(replay, inputs)
        is_float = batch is not None and "float" in str(batch.dtype)
        self._tokens_by_call[shapes] = 0 if batch is None else len(batch) if is_float else batch.size
        graph = replay.survey.graph
        self.parameters = sum(graph.inputs[index].size for index in replay.survey.parameters())
        if self.first_batch is None:
            self.first_batch = "" if batch is None else hashlib.sha256(fetch(batch).tobytes()).hexdigest()
            self.seed = (
                sum(filter(None, fingerprints({path: inputs[path] for path in replay.weights}).values())) % 2**31
            )
            meshes = (getattr(getattr(each, "sharding", None), "mesh", None) for each in inputs.values())
            self.mesh = next((dict(mesh.shape) for mesh in meshes if mesh is not None), {})

    def count(self, shapes: Hashable) -> None:
        self.tokens += self._tokens_by_call.get(shapes, 0)


def _batch_in(replay: Replay, inputs: Mapping[Path, Any]) -> Any:
    """The largest array that the step reads and does not return, other than weights and their state."""
    survey = replay.survey
    known = {*survey.leaves.returned, *survey.weights, *map(replay.traced.inputs.index, replay.state)}
    read = [each for each in survey.graph.inputs if each.live and each.shape and each.leaf not in known]
    read = [each for each in read if "key" not in each.dtype]
    largest = max(read, key=lambda each: ("int" in each.dtype and len(each.shape) > 1, each.size), default=None)
    return None if largest is None else inputs[replay.traced.inputs[largest.leaf or 0]]


def record_of(
    ledger: StepLedger,
    workload: Workload,
    devices: Sequence[Any],
    steps: int,
    seconds: tuple[float | None, float],
    findings: list[Finding],
    metrics: list[dict[str, Any]],
) -> Record:
    """`seconds` are those of the median step, and of all probes."""
    flags = {"XLA_FLAGS": os.environ["XLA_FLAGS"]} if "XLA_FLAGS" in os.environ else {}
    return record_from(
        ledger,
        {"parameters": workload.parameters},
        rank=jax.process_index(),
        ranks=jax.process_count(),
        seed=workload.seed,
        first_batch=workload.first_batch,
        steps=steps,
        tokens=workload.tokens,
        parameters=workload.parameters,
        topology={"ranks": jax.process_count(), "devices": len(devices), "mesh": workload.mesh},
        hardware=_hardware(devices[0]),
        versions=environment.versions(LIBRARIES),
        variables=environment.variables() | flags,
        step_seconds=seconds[0],
        probe_seconds=seconds[1],
        findings=findings,
        metrics=metrics,
    )


def _hardware(device: Any) -> dict[str, str]:
    if device.platform == "cpu":
        return environment.hardware(torch.device("cpu"))
    capability = str(getattr(device, "compute_capability", device.platform)).partition(":")[0]
    architecture = f"sm_{capability.replace('.', '')}" if capability[0].isdigit() else capability
    kind = "cuda" if device.platform == "gpu" else device.platform
    return {"device": kind, "name": device.device_kind, "architecture": architecture}
