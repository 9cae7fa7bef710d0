"""Writes a step's graph out again as a JAX function that also returns samples.

Beside a value on its way from a cast to a GEMM goes a shadow, its `Codes`. Beside a value on its way from the FP8
state to a scale go the numbers of the state's rows. Both are rearranged as their value is, in and out of loops.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8gate.stages.training.attach.degrade import KEPT_BITS
from fp8gate.stages.training.attach_jax.program.dataflow import COLLECTIVES, MOVES, RESHAPES
from fp8gate.stages.training.attach_jax.program.graph import (
    BARRIER,
    PLACEMENT,
    Body,
    Node,
    Unprobed,
    Value,
    scan_counts,
)
from fp8gate.stages.training.attach_jax.program.survey import SIDE_EFFECTS, Survey
from fp8gate.stages.training.attach_jax.replay.samples import Codes, descale_of, sample_cast, sample_gemm

Samples = dict[str, Any]
"""By `Interpreter.keys`. Each loop and each `shard_map` adds a first axis."""


class _Values(dict[Value, Any]):
    def __missing__(self, value: Value) -> Any:
        return value.constant


class Interpreter:
    def __init__(self, survey: Survey, *, degraded: bool) -> None:
        """If `degraded`, casts of inputs and gradients first truncate, as a calibration's control must."""
        self.survey = survey
        self._truncating = {cast.node for cast in survey.casts if degraded and cast.role != "weight"}
        self._casts = {cast.node: cast for cast in survey.casts}
        self._gemms = {gemm.node: gemm for gemm in survey.gemms if gemm.in_fp8}
        sites: list[Node | Body] = [*self._casts, *self._gemms, *dict.fromkeys(gemm.node.body for gemm in survey.gemms)]
        sites += [node.body for node in self._casts]
        self.keys: dict[Node | Body, str] = {site: str(index) for index, site in enumerate(dict.fromkeys(sites))}
        """A body's sample says whether it ran."""
        routes = [route.values for gemm in self._gemms.values() for route in gemm.routes if route]
        routes += [cast.state_route for cast in survey.casts]
        self._giver = {taker: giver for route in routes for taker, giver in itertools.pairwise(route)}
        self._values, self._shadows = _Values(), dict[Value, Any]()
        self._turn: Any = 0
        self._devices: tuple[Any, ...] = ()

    def __call__(self, turn: Any, inputs: Sequence[Any]) -> tuple[list[Any], Samples]:
        """The step's results, and samples that differ with `turn`."""
        self._turn, graph = turn, self.survey.graph
        try:
            for state in self.survey.states:
                shape = list(graph.inputs[state.history].shape)
                shape[state.axis] = 1
                rows = np.arange(np.prod(shape), dtype=np.int32)
                for index in {state.history, state.scale} - {None}:
                    assert index is not None
                    own = rows.reshape(shape if index == state.history else inputs[index].shape)
                    self._shadows[graph.inputs[index]] = jnp.zeros_like(inputs[index], jnp.int32) + own
            return self._run(graph, inputs)
        finally:
            self._values.clear()
            self._shadows.clear()
            self._turn = 0

    def _run(self, body: Body, inputs: Sequence[Any], shadows: Sequence[Any] = ()) -> tuple[list[Any], Samples]:
        """An input without an entry in `shadows` shares the shadow of the value that it takes over."""
        self._values.update(zip(body.inputs, inputs, strict=True))
        for value, shadow in itertools.zip_longest(body.inputs, shadows):
            if value in self._giver:
                self._shadows[value] = self._shadows[self._giver[value]] if shadow is None else shadow
        samples: Samples = {self.keys[body]: jnp.ones((), bool)} if body in self.keys else {}
        for node in body.nodes:
            if node.kind not in SIDE_EFFECTS:
                with node.equation.ctx.manager:
                    samples |= self._control(node) if node.bodies else self._evaluate(node)
        # A GEMM's result may stand well after its product.
        for node in body.nodes:
            if gemm := self._gemms.get(node):
                with node.equation.ctx.manager:
                    operands = [self._shadows[each] for each in node.inputs]
                    samples[self.keys[node]] = sample_gemm(gemm, operands, self._values, self._turn)
        return [self._values[each] for each in body.outputs], samples

    def _evaluate(self, node: Node) -> Samples:
        inputs = [self._values[each] for each in node.inputs]
        if node in self._truncating:
            bits = jax.lax.bitcast_convert_type(inputs[0].astype(jnp.float32), jnp.int32) & -(1 << (23 - KEPT_BITS))
            inputs = [jax.lax.bitcast_convert_type(bits, jnp.float32)]
        if node in self._gemms and jax.default_backend() == "cpu":
            # In some layouts XLA's CPU backend adds in the result's type, which says nothing about the trainer.
            results = [_bind(node, inputs, preferred_element_type=np.dtype("float32"))[0].astype(node.outputs[0].dtype)]
        else:
            results = _bind(node, inputs)
        self._values.update(zip(node.outputs, results, strict=True))
        for place, value in enumerate(node.outputs):
            if value in self._giver:
                self._shadows[value] = _follow(node, place, self._shadows[self._giver[value]], inputs[1:])
        if (cast := self._casts.get(node)) is None:
            return {}
        # Otherwise XLA may cast again inside the GEMM, rounding ties another way, or drop a cast that is undone.
        data = self._values[node.outputs[0]] = jax.lax.optimization_barrier(self._values[node.outputs[0]])
        descale = descale_of(cast.scalings + cast.folded, self._values, len(cast.source.shape))
        if cast.source.shape != data.shape:
            descale = _reshaped(descale, self._values[cast.source], data.shape)
        self._shadows[node.outputs[0]] = Codes(data, descale)
        rows = self._shadows[cast.scale.factor] if cast.state else None
        return {self.keys[node]: sample_cast(cast, self._values, rows, self._turn, self._devices)}

    def _control(self, node: Node) -> Samples:
        run = {"scan": self._scan, "cond": self._cond, "shard_map": self._shard_map}[node.kind]
        results, shadows, samples = run(node, [self._values[each] for each in node.inputs])
        self._values.update(zip(node.outputs, results, strict=True))
        self._shadows.update(
            (value, each) for value, each in zip(node.outputs, shadows, strict=True) if each is not None
        )
        return samples

    def _entering(self, body: Body) -> list[Any]:
        return [self._shadows[self._giver[each]] if each in self._giver else None for each in body.inputs]

    def _leaving(self, node: Node, body: Body) -> list[Any]:
        wanted = (self._giver.get(outer) is inner for outer, inner in zip(node.outputs, body.outputs, strict=True))
        return [self._shadows[inner] if needed else None for inner, needed in zip(body.outputs, wanted, strict=True)]

    def _scan(self, node: Node, inputs: list[Any]) -> tuple[list[Any], list[Any], Samples]:
        (body,), (start, count), params = node.bodies, scan_counts(node), node.params
        end, length = start + count, params["length"]
        sliced = jax.tree.map(lambda x: jnp.broadcast_to(x, (length, *x.shape[1:])), self._entering(body)[end:])

        def iteration(carry: list[Any], xs: tuple[list[Any], list[Any]]) -> tuple[list[Any], Any]:
            results, samples = self._run(body, [*inputs[:start], *carry, *xs[0]], [None] * end + xs[1])
            return results[:count], (results[count:], self._leaving(node, body), samples)

        carry, (stacked, shadows, samples) = jax.lax.scan(
            iteration, inputs[start:end], (inputs[end:], sliced), length, params["reverse"]
        )
        last = jax.tree.map(lambda x: x[0 if params["reverse"] else -1], shadows[:count])
        return [*carry, *stacked], [*last, *shadows[count:]], samples

    def _cond(self, node: Node, inputs: list[Any]) -> tuple[list[Any], list[Any], Samples]:
        branches = [functools.partial(self._run, body, inputs[1:]) for body in node.bodies]
        shapes = {key: each for branch in branches for key, each in jax.eval_shape(branch)[1].items()}

        def padded(body: Body) -> tuple[list[Any], Samples]:
            results, samples = self._run(body, inputs[1:])
            return results, jax.tree.map(jnp.zeros_like, shapes) | samples

        if any(each in self._giver for each in node.outputs):
            raise Unprobed("an FP8 scale comes out of a lax.cond; choose it with jnp.where")
        results, samples = jax.lax.switch(inputs[0], [functools.partial(padded, body) for body in node.bodies])
        return results, [None] * len(results), samples

    def _shard_map(self, node: Node, inputs: list[Any]) -> tuple[list[Any], list[Any], Samples]:
        (body,), params, outer = node.bodies, node.params, self._devices
        mesh = params["mesh"]
        manual = params.get("newly_manual_axes") or params["manual_axes"]
        axes = tuple(name for name in mesh.axis_names if name in manual and name not in outer)

        def shard(inputs: list[Any], shadows: list[Any], turn: Any) -> tuple[list[Any], list[Any], Samples]:
            self._devices, self._turn = outer + axes, turn
            results, samples = self._run(body, inputs, shadows)
            return results, list(map(_full, self._leaving(node, body))), jax.tree.map(lambda x: x[None], samples)

        turn, in_specs, out_specs = self._turn, list(params["in_specs"]), list(params["out_specs"])
        mapped = jax.shard_map(
            shard,
            mesh=mesh,
            in_specs=(in_specs, in_specs, jax.P()),
            out_specs=(out_specs, out_specs, jax.P(axes)),
            axis_names=set(axes),
            check_vma=params["check_vma"],
        )
        results, shadows, samples = mapped(inputs, list(map(_full, self._entering(body))), turn)
        self._devices, self._turn = outer, turn
        return results, shadows, samples


def _bind(node: Node, inputs: Sequence[Any], **changes: Any) -> list[Any]:
    if node.kind == BARRIER:
        return [jax.lax.optimization_barrier(inputs[0]) if "float" in node.inputs[0].dtype else inputs[0]]
    if node.kind == PLACEMENT:
        place: Any = jax.sharding.reshard if node.sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
        return [place(inputs[0], node.sharding)]
    primitive = node.equation.primitive
    params = primitive.get_bind_params(node.params | changes)
    results = primitive.bind(*inputs, **params)
    return list(results) if primitive.multiple_results else [results]


def _follow(node: Node, place: int, shadow: Any, others: Sequence[Any]) -> Any:
    """The shadow of one of the node's results."""
    shape = node.outputs[place].shape

    def moved(array: Any) -> Any:
        return _bind(node, [array, *others])[place]

    if not isinstance(shadow, Codes):
        if node.kind in MOVES or node.kind == "reduce_max":
            return moved(shadow)
        changed = tuple(axis for axis, (old, new) in enumerate(zip(shadow.shape, shape, strict=False)) if old != new)
        return jnp.broadcast_to(shadow.max(changed, keepdims=True), shape)
    if node.kind not in MOVES:
        return shadow
    if shadow.descale.size == 1 and node.kind not in COLLECTIVES:
        return Codes(moved(shadow.data), shadow.descale.reshape((1,) * len(shape)))
    if node.kind in RESHAPES and shape == shadow.data.shape:
        return shadow
    return Codes(moved(shadow.data), moved(shadow.descale if node.kind == "transpose" else _full(shadow).descale))


def _full(shadow: Any) -> Any:
    """With a descale for each element."""
    if not isinstance(shadow, Codes):
        return shadow
    return Codes(shadow.data, jnp.ones_like(shadow.data, jnp.float32) * shadow.descale)


def _reshaped(descale: Any, source: Any, shape: Sequence[int]) -> Any:
    if descale.size == 1:
        return descale.reshape((1,) * len(shape))
    return _full(Codes(source, descale)).descale.reshape(shape)
