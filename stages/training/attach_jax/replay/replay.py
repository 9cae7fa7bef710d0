"""A traced step, compiled once more so that it returns samples, and the reading of its arrays on the host."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from fp8gate.stages.training.attach_jax.program.graph import Body, Node
from fp8gate.stages.training.attach_jax.program.leaves import Path
from fp8gate.stages.training.attach_jax.program.survey import Survey
from fp8gate.stages.training.attach_jax.replay.interpreter import Interpreter, Samples
from fp8gate.stages.training.attach_jax.replay.samples import Sample
from fp8gate.stages.training.attach_jax.tracing import Traced


class Replay:
    """It donates nothing and has no side effects, so the real step finds its arguments as they were."""

    def __init__(self, traced: Traced, *, degraded: bool) -> None:
        self.traced, self.survey = traced, Survey(traced.jaxpr, traced.inputs, traced.outputs)
        self._interpreter = Interpreter(self.survey, degraded=degraded)
        state = {index for each in self.survey.states for index in (each.history, each.scale) if index is not None}
        self.state = [traced.inputs[index] for index in sorted(state)]
        self.weights = [traced.inputs[index] for index in self.survey.weights]
        self.returned = {traced.inputs[index]: traced.outputs[at] for index, at in self.survey.leaves.returned.items()}
        leaves, graph = self.survey.leaves, self.survey.graph
        self.updated_weights = [
            traced.inputs[at] for at in self.survey.weights if at in leaves.updated_from(graph.inputs[at])
        ]
        """Those for which the step returns a next value, and not a gradient."""
        wgrads = [
            gemm for gemm in self.survey.gemms if gemm.kind == "wgrad" and gemm.weight is not None and gemm.in_fp8
        ]
        self.trained_weights = {traced.inputs[g.weight or 0] for g in wgrads if leaves.updated_from(g.node.outputs[0])}
        """Those whose FP8 wgrad goes into a result element by element, and not just into a norm."""
        self.in_gradient_norm = self.survey.in_gradient_norm()
        self.miswired = self.survey.miswired()
        # On a CPU, optimising takes longer than the few runs of a replay.
        options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
        self._sampled = jax.jit(self._sample, compiler_options=options)
        self.results = jax.jit(lambda inputs: self._interpreter(0, inputs)[0])
        """The step's own, from its inputs."""

    def run(self, inputs: Mapping[Path, Any], turn: int) -> tuple["Sampled", dict[Path, Any]]:
        """The samples, and by input the FP8 state that the replay returns."""
        samples, state = fetch(self._sampled(np.int32(turn % 1024), [inputs[path] for path in self.traced.inputs]))
        return Sampled(samples, self._interpreter.keys), state

    def carried(self, results: Mapping[Path, Any], paths: Sequence[Path]) -> dict[Path, Any]:
        """The results that stand for those inputs, under the inputs' paths."""
        return {path: results[self.returned[path]] for path in paths if path in self.returned}

    def _sample(self, turn: Any, inputs: Sequence[Any]) -> tuple[Samples, dict[Path, Any]]:
        results, samples = self._interpreter(turn, inputs)
        return samples, self.carried(dict(zip(self.traced.outputs, results, strict=True)), self.state)


class Sampled:
    def __init__(self, samples: Samples, keys: Mapping[Node | Body, str]) -> None:
        self._samples, self._keys = samples, keys

    def runs(self, node: Node) -> int:
        """How often it ran, over loops and the devices of a `shard_map`."""
        return int(np.sum(self._samples[self._keys[node.body]]))

    def of(self, node: Node) -> Iterator[tuple[tuple[int, ...], Sample]]:
        """One for each time that it ran, with the indices of the loops and devices around it."""
        ran, samples = np.asarray(self._samples[self._keys[node.body]]), self._samples[self._keys[node]]
        for index in filter(ran.__getitem__, np.ndindex(ran.shape)):
            yield index, {name: each[(*index, ...)] for name, each in samples.items()}


def fetch(arrays: Any) -> Any:
    """Copies on the host: on a CPU, a mere view would keep a buffer from being donated."""

    def local(array: Any) -> Any:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        return array

    return jax.tree.map(np.array, jax.device_get(jax.tree.map(local, arrays)))


def fingerprints(arrays: Mapping[Path, Any]) -> dict[Path, int | None]:
    """Of each array a number that changes with any of its bits, or None if it is not finite."""
    if not arrays:
        return {}
    rows = fetch(_fingerprints(list(arrays.values())))
    return {path: int(total) if finite else None for path, (total, finite) in zip(arrays, rows, strict=True)}


@jax.jit
def _fingerprints(arrays: Sequence[Any]) -> list[Any]:
    def row(array: Any) -> Any:
        bits = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
        return jnp.stack([(bits ^ (bits >> 15)).sum(dtype=jnp.uint32), jnp.isfinite(array).all().astype(jnp.uint32)])

    return list(map(row, arrays))
