"""The arrays that go into a step and come out of it: which are weights, which are FP8 state, and their names."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fp8gate.stages.training.attach_jax.program.dataflow import (
    ELEMENTWISE,
    MOVES,
    PLAIN,
    data_sources,
    distinct,
    downstream,
    is_constant,
    roots_of,
    spread,
)
from fp8gate.stages.training.attach_jax.program.graph import Body, Node, Value

Path = tuple[str, ...]
"""The keys that lead to an array. The first is the argument's place or name."""
_WEIGHT = re.compile(r"(?i)kernel|weights?|embedding|w[a-z]?_?\d*")
_CONTAINER = re.compile(r"\d+|params|model|state|variables|_overwrite_with_gradient")
_OPERATOR = re.compile(r"\w*(DotGeneral|Einsum)\w*_\d+")
_KEEPS_ELEMENTS = ELEMENTWISE | PLAIN | MOVES | {
    *("concatenate", "stack", "pad", "dynamic_update_slice", "psum", "psum_invariant", "psum2", "reduce_scatter"),
}  # fmt: skip


@dataclass(frozen=True)
class State:
    """One operand's delayed scaling. Its arrays may stack several layers, which are then its rows."""

    history: int
    scale: int | None
    """Both are places among the step's inputs."""
    axis: int
    """Of the history, the one along which it runs."""


class Leaves:
    def __init__(self, graph: Body, inputs: Sequence[Path], outputs: Sequence[Path]) -> None:
        self.graph, self.paths, self._output_paths = graph, list(inputs), list(outputs)
        self._places = {path: index for index, path in enumerate(inputs)}
        self.returned = self._match()
        """By input, the output that holds its next value or, in a step that returns those, its gradient."""

    def name(self, index: int) -> str:
        """Of the layer that an input belongs to, as in `block_0.up`."""
        path = list(self.paths[index][1:])
        if len(path) > 1 and (path[-1] in ("kernel", "weight", "w") or re.search("amax|history", path[-1])):
            path.pop()
        while len(path) > 1 and _CONTAINER.fullmatch(path[0]) and (not path[0].isdigit() or len(path) > 2):
            path.pop(0)
        return ".".join(key for key in path if not _OPERATOR.fullmatch(key)) or f"argument {self.paths[index][0]}"

    def weight_in(self, value: Value) -> int | None:
        """The weight that this operand is, after any rearranging, scaling, masking or rounding."""
        leaf = self._leaf_in(value)
        if leaf is None or leaf.leaf is None or len(leaf.shape) < 2 or "float" not in leaf.dtype:
            return None
        return leaf.leaf if leaf.leaf in self.returned or _WEIGHT.fullmatch(self.paths[leaf.leaf][-1]) else None

    def updated_from(self, gradient: Value) -> set[int]:
        """The inputs whose next value takes this in, element by element."""
        reached = set(downstream([gradient], keeps_elements))
        return {index for index, place in self.returned.items() if self.graph.outputs[place] in reached}

    def state(self, histories: Sequence[Value], scales: Sequence[Value]) -> State | None:
        """From the inputs that a scale is computed from. If one of the pair is not among them, the other finds it."""
        found = [[each.leaf for each in group if "float" in each.dtype] for group in (histories, scales)]
        if max(map(len, found)) != 1:
            return None
        history, scale = (group[0] if group else None for group in found)
        if history is None and scale is not None:
            history = self._beside(scale, "scale", "amax_history")
            history = self._history_of(scale) if history is None else history
        if history is None or not (shape := self.graph.inputs[history].shape):
            return None
        scale = self._beside(history, "amax_history", "scale") if scale is None else scale
        if scale is None:
            return State(history, None, len(shape) - 1)
        other = self.graph.inputs[scale].shape
        for axis in reversed(range(len(shape))):
            if other in ((*shape[:axis], 1, *shape[axis + 1 :]), (*shape[:axis], *shape[axis + 1 :])):
                return State(history, scale, axis)
        return None

    def _history_of(self, scale: int) -> int | None:
        """The one input whose maximum gives this stored scale its next value."""
        roots = roots_of(self.graph.outputs[self.returned[scale]]) if scale in self.returned else None
        return next(iter(roots.histories)).leaf if roots and len(roots.histories) == 1 else None

    def _beside(self, index: int, old: str, new: str) -> int | None:
        *parents, key = self.paths[index]
        return self._places.get((*parents, key.replace(old, new))) if old in key else None

    def _leaf_in(self, start: Value) -> Value | None:
        """The first input that it is made of, if it is made of inputs alone."""

        def parts(value: Value) -> list[Value]:
            if value.made_by in ELEMENTWISE:
                return [each for each in data_sources(value) if distinct(each) == value.size and not is_constant(each)]
            return data_sources(value)[: 1 if value.links else None]

        found = None
        for value in spread([start], parts):
            if value.node and value.made_by not in _KEEPS_ELEMENTS:
                return None
            found = found or (value if value.leaf is not None else None)
        return found

    def _match(self) -> dict[int, int]:
        """By the longest common ending of their paths. A bare array goes with the output that is computed from it."""
        graph, alike = self.graph, defaultdict(list)
        for place, (path, value) in enumerate(zip(self._output_paths, graph.outputs, strict=True)):
            alike[path[-1], value.shape].append(place)
        offers = []
        for index, (path, value) in enumerate(zip(self.paths, graph.inputs, strict=True)):
            for place in alike[path[-1], value.shape] if len(path) > 1 else ():
                other = self._output_paths[place]
                common = len(list(itertools.takewhile(bool, map(str.__eq__, path[:0:-1], other[::-1]))))
                offers.append((-common, abs(len(other) - len(path)), other[0] != path[0], place, index))
        matched: dict[int, int] = {}
        taken = set()
        for *_, place, index in sorted(offers):
            if index not in matched and place not in taken:
                matched[index] = place
                taken.add(place)
        for index, value in enumerate(graph.inputs):
            if index not in matched and "float" in value.dtype:
                free = [at for at, each in enumerate(graph.outputs) if at not in taken and each.shape == value.shape]
                reached = set(downstream([value], keeps_elements)) if free else set()
                if places := [at for at in free if graph.outputs[at] in reached]:
                    matched[index] = places[0]
                    taken.add(places[0])
        return matched


def keeps_elements(node: Node, value: Value) -> bool:
    if node.kind == "reduce_sum":
        # Over micro-batches or tiles.
        return len(node.outputs[0].shape) > 1
    return node.kind in _KEEPS_ELEMENTS
