"""Are a layer's backward GEMMs those of its fprop? Each may be a right product of the wrong tensors or axes.

Axes are counted from the end, so that a loop which adds or takes off the first one leaves them as they are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fp8gate.stages.training.attach_jax.program.dataflow import (
    ELEMENTWISE,
    MOVES,
    PLAIN,
    PRODUCTS,
    RESHAPES,
    SUMS,
    data_sources,
    is_plain,
    scaling_of,
    spread,
)
from fp8gate.stages.training.attach_jax.program.gemms import Gemm
from fp8gate.stages.training.attach_jax.program.graph import Node, Value, sources_of
from fp8gate.stages.training.attach_jax.program.leaves import Leaves

Axes = frozenset[int]
Trail = dict[Value, Axes | None]
"""The values that an operand is a copy of, nearest first, each with the axes that the GEMM sums over, if known."""
_CARRY_GRADIENTS = ELEMENTWISE | PLAIN | RESHAPES | SUMS | {"transpose", "broadcast_in_dim", "pad", "concatenate"}


@dataclass(frozen=True)
class Miswiring:
    layer: str
    kind: str
    text: str
    certain: bool = True


def trail_of(gemm: Gemm, side: int) -> Trail:
    """Back through casts, scales and rearrangements."""
    value, route = gemm.node.inputs[side], gemm.routes[side]
    known = [*route.values[1:], route.cast.source] if route else []
    summed = gemm.node.params["dimension_numbers"][0][side] if gemm.node.kind == "dot_general" else ()
    trail: Trail = {value: frozenset(axis - len(value.shape) for axis in summed)}
    while (source := known.pop(0) if known else _copied_from(value)) and source not in trail:
        trail[source] = _axes_in(source, value, value.node, trail[value])
        value = source
    return trail


def miswirings(layer: Sequence[Gemm], trained: set[Node], leaves: Leaves) -> Iterator[Miswiring]:
    """Of one weight's GEMMs. `trained` holds the fprops of all layers whose wgrad is still to come.

    One right GEMM of a kind clears the layer, since a second derivative has others.
    """
    fprops, dgrads, wgrads = ([each for each in layer if each.kind == kind] for kind in ("fprop", "dgrad", "wgrad"))
    name, index = layer[0].layer, layer[0].weight or 0
    weight, place = leaves.graph.inputs[index], leaves.returned.get(index)
    result = None if place is None else leaves.graph.outputs[place]
    weights = [trail_of(each, each.weight_side) for each in fprops]
    inputs = [trail_of(each, 1 - each.weight_side) for each in fprops]
    saved = [trail_of(each, each.weight_side) for each in wgrads]
    if _sums_alike([trail_of(each, each.weight_side) for each in dgrads], weights):
        yield Miswiring(name, "dgrad", "sums over the same axis of the weight as fprop: the weight is not transposed")
    if _sums_alike(saved, inputs):
        yield Miswiring(name, "wgrad", "sums over the same axis of the input as fprop: the input is not transposed")
    if any(one.keys() & other.keys() for one in saved for other in inputs):
        due = {each.get(weight) for each in weights}
        found = {axes for each in wgrads for axes in _input_axes_in(result, each)}
        if found and None not in due and found.isdisjoint(due):
            yield Miswiring(name, "wgrad", "reaches its weight transposed")
    elif saved and inputs and _differ([[*each][-1] for each in saved], [[*each][-1] for each in inputs]):
        yield Miswiring(name, "wgrad", "multiplies another tensor than the input of its fprop", certain=False)
    if wgrads and not dgrads and any(_follows(each.node.inputs[1 - each.weight_side], trained) for each in fprops):
        yield Miswiring(name, "dgrad", "is missing, so the trained layers before it lose their gradient")
    frozen = any(value.made_by == "stop_gradient" for each in weights for value in each)
    if dgrads and not (wgrads or frozen) and result and _takes_a_constant_gradient(result):
        text = "is missing; if the weight is frozen on purpose, pass it through jax.lax.stop_gradient"
        yield Miswiring(name, "wgrad", text, certain=False)


def _copied_from(value: Value) -> Value | None:
    if value.node is None:
        return value.links[0] if value.links and not value.chooser else None
    if scaling := scaling_of(value.node):
        return scaling.tensor
    return sources_of(value)[0] if is_plain(value.node) or value.made_by in MOVES else None


def _axes_in(new: Value, old: Value, node: Node | None, axes: Axes | None) -> Axes | None:
    """Where those axes of `old` are in `new`. `node` makes one of the two from the other."""
    if not axes or min(axes) < -min(len(old.shape), len(new.shape)):
        return None
    if node and node.kind == "transpose":
        order = list(node.params["permutation"])
        return frozenset((order[at] if node is old.node else order.index(at + len(order))) - len(order) for at in axes)
    if node and node.kind == "broadcast_in_dim":
        kept, rank = node.params["broadcast_dimensions"], len(node.outputs[0].shape)
        if tuple(kept) != tuple(range(rank - len(kept), rank)):
            return None
    return axes if node is None or old.shape[min(axes) :] == new.shape[min(axes) :] else None


def _sums_alike(backward: Sequence[Trail], forward: Sequence[Trail]) -> bool:
    """Whether wherever two of these trails meet, both GEMMs sum over one axis."""
    meetings = (
        next(((one[at], other[at]) for at in one if at in other), None) for one in backward for other in forward
    )
    overlaps = [bool(pair[0] and pair[1] and pair[0] & pair[1]) for pair in meetings if pair]
    return bool(overlaps) and all(overlaps)


def _input_axes_in(result: Value | None, wgrad: Gemm) -> set[Axes]:
    """The axes of a weight's next value on which the features of the layer's input arrive."""
    summed, batched = wgrad.node.params["dimension_numbers"]
    free = [len(wgrad.node.inputs[side].shape) - len(summed[side]) - len(batched[side]) for side in (0, 1)]
    axes = frozenset(range(-free[1], 0) if wgrad.weight_side else range(-sum(free), -free[1]))
    pending, seen = [(wgrad.node.outputs[0], axes)], set()
    while pending:
        if (entry := pending.pop()) in seen:
            continue
        seen.add(entry)
        value, axes = entry
        onward = [(each, _axes_in(each, value, None, axes)) for each in value.onward]
        for node in value.live_users:
            leading = node.kind != "reduce_sum" or max(node.params["axes"], default=0) - len(value.shape) < min(axes)
            if leading and node.kind in _CARRY_GRADIENTS:
                made = (each for each in node.outputs if value in sources_of(each))
                onward += [(each, _axes_in(each, value, node, axes)) for each in made]
        pending += [(each, moved) for each, moved in onward if moved]
    return {axes for value, axes in seen if value is result}


def _differ(saved: Sequence[Value], inputs: Sequence[Value]) -> bool:
    """Of where trails end that do not meet. The backward pass may have computed an input again."""
    if not all(not each.node.backward if each.node else each.leaf is not None for each in (*saved, *inputs)):
        return False
    kinds = {each.made_by for each in inputs}
    return not any(each.node and each.node.recomputed and each.made_by in kinds for each in saved)


def _follows(operand: Value, products: set[Node]) -> bool:
    """Whether a gradient would flow from it straight to one of those."""

    def step(value: Value) -> list[Value]:
        stops = value.made_by in {*PRODUCTS, "stop_gradient"} or (value.node and not value.node.differentiated)
        if value.node is None and any(map(_is_in_a_training_step, value.links[1:])):
            return value.links[:1]
        return [] if stops else [each for each in data_sources(value) if "float" in each.dtype]

    return any(each.node in products for each in spread([operand], step))


def _is_in_a_training_step(carried: Value) -> bool:
    """A loop over such steps carries no gradient back."""
    return carried.node is not None and any(node.backward for node in carried.node.body.nodes)


def _takes_a_constant_gradient(result: Value) -> bool:
    """Whether the backward pass gives this next value of a weight something, and none of it comes from data."""

    def is_passed(value: Value) -> bool:
        return value.node is None or value.made_by in ELEMENTWISE | PLAIN | MOVES

    terms = spread([result], lambda value: data_sources(value) if is_passed(value) else [])
    backward = [each for each in terms if each.node and each.node.backward]
    return bool(backward) and all(map(is_passed, backward))
