"""From a step and its arguments to a jaxpr over a flat list of arrays, without running or changing anything."""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core

from fp8gate.stages.training.attach_jax.program.graph import Unprobed
from fp8gate.stages.training.attach_jax.program.leaves import Path

ARRAYS = (jax.Array, np.ndarray, np.generic)
NUMBERS = (bool, int, float)
_AN_ARRAY = object()


class StepArguments:
    """One call's. NNX objects are taken apart, and traced as copies, since a step changes them in place."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._nnx: Any = sys.modules.get("flax.nnx")
        named = {**{str(place): each for place, each in enumerate(args)}, **kwargs}
        self._count, self._names = len(args), list(named)
        entries, self._tree = jax.tree_util.tree_flatten_with_path(list(named.values()), is_leaf=self._is_object)
        self._entries = [((self._names[keys[0].idx], *_path(keys[1:])), each) for keys, each in entries]

    def flat(self, *, numbers: bool) -> dict[Path, Any]:
        """The arrays, and Python's numbers if those are traced too."""
        kinds = ARRAYS + NUMBERS if numbers else ARRAYS
        plain = {path: each for path, each in self._entries if isinstance(each, kinds)}
        return plain | self.held_by_objects()

    def held_by_objects(self, entries: Sequence[tuple[Path, Any]] | None = None) -> dict[Path, Any]:
        objects = [(path, each) for path, each in entries or self._entries if self._is_object(each)]
        if not objects:
            return {}
        state = self._nnx.split([each for _, each in objects])[1]
        inner = jax.tree_util.tree_flatten_with_path(state)[0]
        return {(*objects[int(_path(keys)[0])][0], *_path(keys)[1:]): each for keys, each in inner}

    def results(self, result: Any, entries: Sequence[tuple[Path, Any]] | None = None) -> dict[Path, Any]:
        """The arrays that a call returned, and those that it left in the objects."""
        returned = jax.tree_util.tree_flatten_with_path(result)[0]
        arrays = {("", *_path(keys)): each for keys, each in returned if isinstance(each, ARRAYS)}
        return arrays | self.held_by_objects(entries)

    def call(self, step: Callable[..., Any], flat: dict[Path, Any]) -> tuple[Any, dict[Path, Any]]:
        """With those values in place of its own. Returns the step's result, and its `results`."""
        entries = [(path, flat.get(path, each)) for path, each in self._entries]
        if held := self.held_by_objects():
            definition, state = self._nnx.split(self.objects())
            copies = iter(self._nnx.merge(definition, _refilled(state, [flat[at] for at in held])))
            pairs = zip(entries, self._entries, strict=True)
            entries = [(path, next(copies) if self._is_object(own) else each) for (path, each), (_, own) in pairs]
        values = jax.tree.unflatten(self._tree, [each for _, each in entries])
        result = step(
            *values[: self._count], **dict(zip(self._names[self._count :], values[self._count :], strict=True))
        )
        return result, self.results(result, entries)

    def deliver(self, traced: "Traced", arrays: Sequence[Any]) -> Any:
        """What the step would have returned, and done to the objects, had it computed these results."""
        if held := self.held_by_objects():
            new, state = dict(zip(traced.outputs, arrays, strict=True)), self._nnx.split(self.objects())[1]
            values = [new.get(path, each) for path, each in held.items()]
            self._nnx.update(self.objects(), _refilled(state, values))
        remaining = iter(arrays)
        return jax.tree.map(lambda each: next(remaining) if each is _AN_ARRAY else each, traced.result)

    def objects(self) -> list[Any]:
        return [each for _, each in self._entries if self._is_object(each)]

    def _is_object(self, value: object) -> bool:
        return self._nnx is not None and isinstance(value, self._nnx.Pytree)


@dataclass(frozen=True, eq=False)
class Traced:
    jaxpr: Any
    inputs: list[Path]
    outputs: list[Path]
    result: Any
    """The shape of what the step returns, without its arrays."""
    numbers: bool
    """Whether Python's numbers among the arguments are traced. If not, each value may give another program."""

    def outline(self) -> Hashable:
        """Equal for programs that differ in constants at most."""
        return (*self.inputs, *(_outline(equation) for equation in self.jaxpr.eqns))

    def identity(self) -> Hashable:
        """Equal only for the same program, as long as this object lives."""
        literals = [str(each) for equation in self.jaxpr.eqns for each in equation.invars if _is_literal(each)]
        others = [str(each) for each in self.jaxpr.eqns if each.primitive.name not in ("jit", "pjit")]
        return self.outline(), *literals, *others, *map(id, self.jaxpr.consts)


def trace(step: Callable[..., Any], arguments: StepArguments) -> Traced:
    try:
        return _trace(step, arguments, numbers=True)
    except Exception:
        # Some of the numbers may be static arguments.
        try:
            return _trace(step, arguments, numbers=False)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            cure = "wrap the jitted function itself, not a compiled one or one that works on the host"
            raise Unprobed(f"the step cannot be traced ({cause}); {cure}") from error


def _trace(step: Callable[..., Any], arguments: StepArguments, *, numbers: bool) -> Traced:
    flat, found = arguments.flat(numbers=numbers), list[Any]()

    def flat_step(*values: Any) -> list[Any]:
        given = dict(zip(flat, values, strict=True))
        result, results = arguments.call(step, given)
        # Under jax.jit an object stays as it was, and the step returns a new one.
        results = {path: each for path, each in results.items() if each is not given.get(path)}
        found[:] = list(results), jax.tree.map(lambda each: _AN_ARRAY if isinstance(each, ARRAYS) else each, result)
        return list(results.values())

    jaxpr = jax.make_jaxpr(flat_step)(*flat.values())
    return Traced(jaxpr, list(flat), found[0], found[1], numbers)


def _refilled(tree: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _outline(equation: Any) -> Hashable:
    inner = id(equation.params["jaxpr"]) if equation.primitive.name in ("jit", "pjit") else None
    return equation.primitive.name, inner, *(each.aval for each in equation.outvars)


def _is_literal(atom: object) -> bool:
    return isinstance(atom, core.Literal)


def _path(keys: Sequence[Any]) -> Path:
    """Without the attribute in which NNX's variables and Linen's boxes hold their array."""
    boxes = [isinstance(key, jax.tree_util.GetAttrKey) and key.name in ("value", "raw_value") for key in keys]
    kept = keys[:-1] if len(keys) > 1 and boxes[-1] else keys
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in kept)
