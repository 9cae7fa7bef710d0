"""Questions about where a value comes from and where it goes."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fp8gate.stages.training.attach_jax.program.graph import BARRIER, PLACEMENT, Node, Value, sources_of

FORMATS = {
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e5m2fnuz": "e5m2fnuz",
}
BF16_MANTISSA_BITS = 7
CONVERT = "convert_element_type"
PLAIN = {
    *("to_edtype", "from_edtype"),
    *("copy", "copy_p", "name", "stop_gradient", "optimization_barrier", "device_put", "sharding_constraint"),
    *("layout_constraint", "pvary", "pbroadcast", "reshard", "mesh_cast", "reduce_precision", BARRIER, PLACEMENT),
}
"""Primitives that leave each element as it is, and where it is."""
RESHAPES = {"reshape", "squeeze", "expand_dims"}
COLLECTIVES = {"all_gather", "all_gather_invariant", "all_to_all", "ppermute"}
MOVES = RESHAPES | COLLECTIVES | {"transpose", "broadcast_in_dim", "slice", "dynamic_slice", "split", "unstack"}
"""Primitives that rearrange or select the elements of their first input."""
PRODUCTS = {"dot_general", "ragged_dot", "ragged_dot_general", "conv_general_dilated"}
SUMS = {"add", "add_any", "reduce_sum", "psum", "psum_invariant", "psum2", "reduce_scatter"}
SCALINGS = {"mul", "div"}
ELEMENTWISE = SCALINGS | {
    *(CONVERT, "add", "add_any", "sub", "neg", "abs", "sign", "max", "min", "clamp", "select_n", "floor", "ceil"),
    *("round", "sqrt", "rsqrt", "square", "integer_pow", "pow", "exp", "exp2", "log", "log2", "tanh", "is_finite"),
    *("and", "or", "xor", "not", "eq", "ne", "lt", "le", "gt", "ge", "bitcast_convert_type", "reduce_precision"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "nextafter"),
}
_IN_A_SCALE = ELEMENTWISE | PLAIN | MOVES | {
    *("reduce_max", "pmax", "concatenate", "stack", "pad", "scatter", "dynamic_update_slice", "gather", "iota", "tile"),
}  # fmt: skip
_NARROW = re.compile(r"float[468]|u?int[24]$")
_FLAX_OP = re.compile(r".*Fp8\w*(DotGeneral|Einsum)[^.]*")


def is_narrow(dtype: object) -> bool:
    """FP8, or anything narrower."""
    return bool(_NARROW.match(str(dtype)))


def rounds_below_bf16(kind: str, params: dict[str, object]) -> bool:
    bits = params.get("mantissa_bits")
    return kind == "reduce_precision" and isinstance(bits, int) and bits < BF16_MANTISSA_BITS


def is_plain(node: Node) -> bool:
    """Whether it changes at most the float type."""
    if node.kind == CONVERT:
        return not is_narrow(node.outputs[0].dtype) and "int" not in node.outputs[0].dtype
    return node.kind in PLAIN and not rounds_below_bf16(node.kind, node.params)


def stripped(value: Value, besides: Iterable[str] = ()) -> Value:
    """The value from which this one comes by plain steps, or by those primitives, within its body."""
    while value.node and (is_plain(value.node) or value.node.kind in besides):
        value = sources_of(value)[0]
    return value


def data_sources(value: Value) -> list[Value]:
    """Its sources without conditions and indices."""
    if value.node is None:
        return value.links
    kind, inputs = value.node.kind, sources_of(value)
    if kind == "select_n":
        return inputs[1:]
    if kind == "scatter":
        return inputs[::2]
    return inputs[: {"dynamic_slice": 1, "gather": 1, "dynamic_update_slice": 2}.get(kind, len(inputs))]


def spread(starts: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    """Everything that can be reached, nearest first."""
    pending = deque(dict.fromkeys(starts))
    seen = set(pending)
    while pending:
        yield (value := pending.popleft())
        fresh = [each for each in dict.fromkeys(neighbours(value)) if each not in seen]
        seen.update(fresh)
        pending += fresh


def downstream(starts: Iterable[Value], through: Callable[[Node, Value], bool]) -> Iterator[Value]:
    def neighbours(value: Value) -> list[Value]:
        results = (each for node in value.live_users if through(node, value) for each in node.outputs)
        return [*value.onward, *(each for each in results if value in sources_of(each))]

    return spread(starts, neighbours)


@dataclass(frozen=True)
class Roots:
    """What a scale is computed from. With none of them it is a constant."""

    amaxes: frozenset[Value]
    """The results of `max(abs(x))`."""
    histories: frozenset[Value]
    """Inputs of the step whose maximum it takes."""
    leaves: frozenset[Value]
    """Other inputs of the step."""

    @property
    def all(self) -> frozenset[Value]:
        return self.amaxes | self.histories | self.leaves


def roots_of(value: Value) -> Roots | None:
    """None for a value that depends on a tensor in any other way than through its amax."""
    amaxes, histories, leaves = set[Value](), set[Value](), set[Value]()
    pending, seen = [(value, False)], set()
    while pending:
        if (entry := pending.pop()) in seen:
            continue
        seen.add(entry)
        current, reduced = entry
        if measured_by(current):
            amaxes.add(current)
        elif current.leaf is not None:
            (histories if reduced else leaves).add(current)
        elif current.node and current.node.kind not in _IN_A_SCALE:
            return None
        else:
            pending += [(each, reduced or current.made_by == "reduce_max") for each in data_sources(current)]
    return Roots(frozenset(amaxes), frozenset(histories), frozenset(leaves - histories))


def is_constant(value: Value) -> bool:
    roots = roots_of(value)
    return roots is not None and not roots.all


def number_in(value: Value) -> float | None:
    """If it is one number that is written in the step, broadcast or not."""
    if value.constant is not None:
        return float(np.asarray(value.constant).item()) if value.size == 1 else None
    if value.node is None:
        return number_in(value.links[0]) if len(value.links) == 1 else None
    if not (is_plain(value.node) or value.made_by in ("neg", "broadcast_in_dim")):
        return None
    number = number_in(sources_of(value)[0])
    return -number if number and value.made_by == "neg" else number


def measured_by(amax: Value) -> Value | None:
    """`x`, if this is `max(abs(x))`."""
    if amax.made_by != "reduce_max":
        return None
    magnitudes = stripped(sources_of(amax)[0], RESHAPES)
    return stripped(sources_of(magnitudes)[0], RESHAPES) if magnitudes.made_by == "abs" else None


def varying_axes(value: Value, depth: int = 12) -> frozenset[int]:
    """The axes along which it may vary. It is a broadcast along the others."""
    every = frozenset(axis for axis, length in enumerate(value.shape) if length > 1)
    if not every or not depth:
        return every
    if len(value.links) == 1:
        (link,) = value.links
        # A loop adds or takes off the first axis.
        shift = len(value.shape) - len(link.shape)
        if link.shape[max(-shift, 0) :] != value.shape[max(shift, 0) :]:
            return every
        return every & {*range(shift), *(axis + shift for axis in varying_axes(link, depth - 1))}
    if (node := value.node) is None:
        return every
    if node.kind == "broadcast_in_dim":
        return frozenset(node.params["broadcast_dimensions"][axis] for axis in varying_axes(node.inputs[0], depth - 1))
    if node.kind in PLAIN | {CONVERT} or (node.kind in SCALINGS and any(not each.shape for each in node.inputs)):
        return frozenset(axis for each in sources_of(value) for axis in varying_axes(each, depth - 1))
    return every


def distinct(value: Value) -> int:
    """How many different elements it can hold."""
    return math.prod(value.shape[axis] for axis in varying_axes(value))


@dataclass(frozen=True, eq=False)
class Scaling:
    """A tensor multiplied or divided by a constant, or by something that could be a scale."""

    node: Node
    tensor: Value
    factor: Value
    roots: Roots

    @property
    def divides(self) -> bool:
        return self.node.kind == "div"


def scaling_of(node: Node | None) -> Scaling | None:
    if node is None or node.kind not in SCALINGS:
        return None
    left, right = node.inputs
    orders = [(left, right)] if node.kind == "div" else [(left, right), (right, left)]
    for tensor, factor in sorted(orders, key=lambda pair: distinct(pair[1])):
        if tensor.shape != node.outputs[0].shape or (roots := roots_of(factor)) is None:
            continue
        # A scale that is repeated over its tile does not look like a broadcast.
        if distinct(factor) < distinct(tensor) or (roots.amaxes and not roots.leaves):
            return Scaling(node, tensor, factor, roots)
    return None


def flax_op(node: Node) -> str | None:
    """The scope of flax's FP8 operator, if the node is part of one."""
    match = _FLAX_OP.match(node.scope)
    return match[0] if match else None


def operator_of(node: Node) -> object:
    """Equal for the nodes of one pass of one operator: flax's, or any with a custom gradient. Otherwise None."""
    if scope := flax_op(node):
        return scope, node.backward
    if (traceback := node.equation.source_info.traceback) is None:
        return None
    frames = list(zip(*traceback.raw_frames(), strict=True))
    for depth, (code, _) in enumerate(frames):
        if code.co_name == "__call__" and code.co_filename.endswith("custom_derivatives.py"):
            return tuple(frames[depth + 1 :]), node.scope, node.backward
    return None
