"""Each conversion to FP8, with the tensor that it casts and the scale that it uses."""

import math
from dataclasses import dataclass, field

from fp8gate.kernels.formats import format_named
from fp8gate.stages.training.attach_jax.program.dataflow import (
    ELEMENTWISE,
    FORMATS,
    PLAIN,
    RESHAPES,
    SCALINGS,
    Roots,
    Scaling,
    data_sources,
    distinct,
    is_constant,
    is_plain,
    measured_by,
    number_in,
    scaling_of,
    spread,
    stripped,
)
from fp8gate.stages.training.attach_jax.program.graph import Node, Value, sources_of
from fp8gate.stages.training.attach_jax.program.leaves import Leaves, State

CONSTANT_SCALE = "has a constant, and no scale that follows its tensor"
_LIMITS = {"min", "clamp", "select_n"}


class Unjudged(Exception):
    """FP8 work that the checks do not understand. The message says what it is."""


@dataclass(eq=False)
class Cast:
    node: Node
    source: Value
    scalings: list[Scaling]
    """What multiplies the source on its way to the conversion."""
    scale: Scaling
    """The one of them that is no constant."""
    rounding: list[Node]
    """What clamps or rounds the scaled values before the conversion. The cast's check sees their effect."""
    saturates: bool
    state: State | None = None
    """None if the scale comes from the tensor's own amax."""
    state_route: list[Value] = field(default_factory=list)
    """From the scale back to an input of the state."""
    block: int = 0
    """Elements that share a scale."""
    folded: list[Scaling] = field(default_factory=list)
    """Parts of its GEMM's descale that multiplied the source beforehand, as in qwix's backward pass."""
    role: str = ""
    layer: str = ""

    @property
    def format(self) -> str:
        return FORMATS[self.node.outputs[0].dtype]

    @property
    def roots(self) -> Roots:
        return self.scale.roots


def cast_at(node: Node, leaves: Leaves) -> Cast:
    scale, between = _nearest_scale(node)
    scalings = [scale]
    for each in reversed(between):
        constant = scaling_of(each)
        if constant and stripped(constant.tensor, RESHAPES) is scalings[-1].node.outputs[0]:
            scalings.append(constant)
    saturates = any(each.kind in _LIMITS for each in between) or stripped(scale.tensor).made_by in _LIMITS
    cast = Cast(node, scale.tensor, scalings, scale, between, saturates)
    cast.saturates &= _reach(between) <= format_named(cast.format).largest
    cast.block = scale.tensor.size // distinct(scale.factor)
    if scale.roots.histories or not scale.roots.amaxes:
        _find_state(cast, leaves)
    else:
        _find_amax(cast)
    return cast


def _nearest_scale(cast: Node) -> tuple[Scaling, list[Node]]:
    """And the nodes between it and the conversion, which may clamp and round as they like."""
    scales, between = list[Scaling](), list[Node]()

    def step(value: Value) -> list[Value]:
        scaling = scaling_of(value.node)
        if scaling and scaling.roots.all:
            scales.append(scaling)
            return []
        if value.node is None or value.made_by not in ELEMENTWISE | PLAIN | RESHAPES:
            raise Unjudged("mixes other data into the scaled values" if scales else _unscaled(between))
        between.append(value.node)
        return [each for each in sources_of(value) if not is_constant(each)]

    list(spread(cast.inputs, step))
    if len(scales) != 1:
        raise Unjudged("has several scales" if scales else _unscaled(between))
    return scales[0], between


def _reach(between: list[Node]) -> float:
    """The largest magnitude that these nodes let through, if they do nothing but clamp to numbers. Otherwise 0."""
    low, high, clamps = -math.inf, math.inf, [each for each in between if not is_plain(each)]
    for node in clamps:
        limits = [number for each in node.inputs if (number := number_in(each)) is not None]
        if node.kind not in ("min", "max", "clamp") or len(limits) != len(node.inputs) - 1:
            return 0
        low = low if node.kind == "min" else max(low, limits[0])
        high = high if node.kind == "max" else min(high, limits[-1])
    return max(-low, high) if clamps else 0


def _unscaled(between: list[Node]) -> str:
    nearest = next((each for each in between if each.kind in SCALINGS), None)
    return CONSTANT_SCALE if scaling_of(nearest) else "has no scale that the checks recognise"


def _find_amax(cast: Cast) -> None:
    """Constants may stand between the tensor whose amax is taken and its scale."""
    while True:
        source = stripped(cast.source, RESHAPES)
        if amax := next((each for each in cast.roots.amaxes if measured_by(each) is source), None):
            cast.block = max(cast.block, source.size // amax.size)
            return
        earlier = scaling_of(stripped(cast.source).node)
        if earlier is None or earlier.roots.all:
            raise Unjudged("has a scale that comes neither from its own amax nor from an amax history")
        cast.scalings.append(earlier)
        cast.source = earlier.tensor


def _find_state(cast: Cast, leaves: Leaves) -> None:
    cast.state = state = leaves.state(list(cast.roots.histories), list(cast.roots.leaves))
    if state is None or state.history == leaves.weight_in(cast.source):
        raise Unjudged("has a scale that comes neither from max(abs(x)) nor from one amax history")
    takers: dict[Value, Value] = {}

    def step(value: Value) -> list[Value]:
        sources = [] if measured_by(value) else data_sources(value)[: 1 if value.links else None]
        for each in sources:
            takers.setdefault(each, value)
        return sources

    ends = [each for each in spread([cast.scale.factor], step) if each.leaf in {state.history, state.scale} - {None}]
    if not ends:
        raise Unjudged("has an amax history that starts afresh inside the step")
    route = ends[:1]
    while route[-1] is not cast.scale.factor:
        route.append(takers[route[-1]])
    cast.state_route = route[::-1]
