"""Each matrix product: the casts that feed it, and where its result stands once it is descaled."""

import math
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field

from fp8gate.stages.training.attach_jax.program.casts import Cast, Unjudged
from fp8gate.stages.training.attach_jax.program.dataflow import (
    ELEMENTWISE,
    MOVES,
    PLAIN,
    PRODUCTS,
    RESHAPES,
    SUMS,
    Scaling,
    data_sources,
    downstream,
    is_narrow,
    is_plain,
    operator_of,
    rounds_below_bf16,
    scaling_of,
    spread,
    stripped,
)
from fp8gate.stages.training.attach_jax.program.graph import Node, Value, sources_of

ONE_OPERAND = "only one operand is FP8"
_REVERSIBLE = RESHAPES | {"transpose"}
_EDITS = {"scatter", "scatter-add", "scatter-mul", "scatter_mul", "dynamic_update_slice", "select_n", "neg", "rev"}
_MAY_CARRY_FP8 = ELEMENTWISE | PLAIN | MOVES | _EDITS | {"concatenate", "stack", "pad", "gather", "sort", "tile"}


@dataclass(frozen=True, eq=False)
class Route:
    """How a cast reaches a GEMM, as FP8 codes or dequantised."""

    cast: Cast
    values: list[Value]
    """From the GEMM's operand back to the codes."""
    roots: frozenset[Value]
    """Of the scales that multiply it on the way."""


@dataclass(eq=False)
class Gemm:
    node: Node
    routes: list[Route | None]
    """For each operand; None if it is not known to be FP8."""
    results: list[list[Value]] = field(default_factory=list)
    """Each is a chain from the product to a value that may be the descaled result. One of them must be."""
    weight: int | None = None
    """Its layer's, as a place among the step's inputs."""
    weight_side: int = 1
    """Which operand is the weight or, in a wgrad, the layer's input."""
    layer: str = ""
    """Empty for a product that belongs to no layer and is not FP8, as in attention."""
    kind: str = "fprop"
    unjudged: str = ""
    """Why its FP8 cannot be judged."""

    @property
    def casts(self) -> list[Cast]:
        return [route.cast for route in self.routes if route]

    @property
    def in_fp8(self) -> bool:
        return len(self.casts) == 2 and not self.unjudged

    @property
    def depth(self) -> int:
        """K."""
        left, right = self.node.inputs[:2]
        params = self.node.params
        if self.node.kind == "conv_general_dilated":
            return right.size // right.shape[int(params["dimension_numbers"].rhs_spec[0])]
        ragged = params.get("ragged_dot_dimension_numbers")
        (axes, _), _ = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        return math.prod(left.shape[axis] for axis in axes)

    @property
    def flops(self) -> int:
        ragged = self.node.params.get("ragged_dot_dimension_numbers")
        # With groups along K, each result has only its group's part of K.
        shared = ragged and ragged.lhs_ragged_dimensions[0] in ragged.dot_dimension_numbers[0][0]
        return 2 * self.node.outputs[0].size * self.depth // (self.node.outputs[0].shape[0] if shared else 1)


def gemm_at(node: Node, casts: Mapping[Value, Cast], scaled: Set[Node]) -> Gemm:
    """`casts` are listed by their codes, and `scaled` holds the nodes at which they apply their scales."""
    gemm = Gemm(node, [_route_to(each, casts) for each in node.inputs[:2]])
    lost = [each for each, route in zip(node.inputs, gemm.routes, strict=False) if not route and holds_fp8(each)]
    if lost:
        gemm.unjudged = "an operand is FP8 or narrower, but cannot be traced to a cast with a known scale"
    elif gemm.casts and node.kind != "dot_general":
        gemm.unjudged = f"FP8 in {node.kind}"
    elif len(gemm.casts) == 1:
        gemm.unjudged = ONE_OPERAND
    elif gemm.casts:
        try:
            _find_results(gemm, scaled, casts.values())
        except Unjudged as why:
            gemm.unjudged = str(why)
    return gemm


def holds_fp8(operand: Value) -> bool:
    """Whether its elements went through FP8, or anything as coarse, since the last matrix product."""

    def step(value: Value) -> list[Value]:
        scaling = scaling_of(value.node)
        if scaling:
            return [scaling.tensor]
        return data_sources(value) if value.node is None or value.made_by in _MAY_CARRY_FP8 else []

    return operand.dtype in ("int8", "uint8") or any(
        is_narrow(each.dtype) or (each.node and rounds_below_bf16(each.made_by, each.node.params))
        for each in spread([operand], step)
    )


def _route_to(value: Value, casts: Mapping[Value, Cast]) -> Route | None:
    values, roots, constants = [value], frozenset[Value](), []
    while value not in casts:
        node, scaling = value.node, scaling_of(value.node)
        if node is None:
            if len(value.links) != 1:
                return None
            value = value.links[0]
        elif is_plain(node) or node.kind in MOVES:
            value = sources_of(value)[0]
        elif scaling:
            roots |= scaling.roots.all
            constants += [] if scaling.roots.all else [node]
            value = scaling.tensor
        elif through := _straight_through(node):
            value = through
        else:
            return None
        values.append(value)
    cast = casts[value]
    # Anything else that multiplies a dequantised operand may be part of the model.
    foreign = roots - cast.roots.all and roots - {root for each in casts.values() for root in each.roots.all}
    undeclared = len(cast.scalings) == 1 and any(operator_of(each) is None for each in constants)
    return None if foreign or undeclared else Route(cast, values, roots)


def _straight_through(node: Node) -> Value | None:
    """`y`, if the node is `x + stop_gradient(y - x)`."""
    if node.kind == "add":
        for x, difference in (node.inputs, node.inputs[::-1]):
            inner = stripped(difference).node
            if inner and inner.kind == "sub" and stripped(inner.inputs[1]) is stripped(x):
                return inner.inputs[0]
    return None


def _find_results(gemm: Gemm, scaled: Set[Node], casts: Collection[Cast]) -> None:
    """The result is where the last descale has been applied.

    A constant factor after it, or another cast's scale, counts if the operator itself applies it. Otherwise it may be
    the model's own, or be folded into the next cast.
    """
    roots = frozenset(root for cast in gemm.casts for root in cast.roots.all)
    applied = {root for route in gemm.routes if route for root in route.roots} | _fold(gemm)
    operators = {operator_of(gemm.node)} - {None} if _is_one_layer(gemm.node) else set()

    def is_descale(scaling: Scaling) -> bool:
        if scaling.roots.all & roots:
            return True
        strays = any(scaling.roots.all & cast.roots.all for cast in casts) and operator_of(scaling.node) in operators
        return strays and all(stripped(cast.source, MOVES).node is not scaling.node for cast in casts)

    chain = [gemm.node.outputs[0]]
    gemm.results = [list(chain)]
    while onward := _next_scaling(chain[-1], is_descale, scaled):
        chain += onward
        scaling = scaling_of(chain[-1].node)
        assert scaling
        if scaling.roots.all or operator_of(scaling.node) in operators:
            gemm.results.clear()
            applied |= scaling.roots.all
            operators |= {operator_of(scaling.node)} - {None} if operators else set()
        gemm.results.append(list(chain))
    ends = list(downstream(chain[-1:], lambda node, _: is_plain(node) or node.kind in _REVERSIBLE))
    if any(node.kind in _EDITS and operator_of(node) in operators for each in ends for node in each.live_users):
        raise Unjudged("its operator edits the product's elements afterwards")
    if missing := [cast for cast in gemm.casts if applied.isdisjoint(cast.roots.all)]:
        for value in downstream(chain[-1:], lambda node, _: is_plain(node) or node.kind in MOVES | SUMS):
            for scaling in filter(None, map(scaling_of, value.live_users)):
                if scaling.node not in scaled and any(scaling.roots.all & cast.roots.all for cast in missing):
                    raise Unjudged("its descale is applied only after products are added up")


def _fold(gemm: Gemm) -> set[Value]:
    """Notes on each cast what its source was multiplied by for this GEMM's sake, and returns those roots."""
    for cast, other in (gemm.casts, gemm.casts[::-1]):
        scaling = scaling_of(stripped(cast.source).node)
        if scaling is None or cast is other:
            continue
        operator = operator_of(scaling.node)
        own = not scaling.roots.all and cast.node.backward and operator and operator == operator_of(gemm.node)
        if scaling.roots.all == other.roots.all or (
            own and _is_one_layer(gemm.node) and _is_beside(scaling.node, gemm)
        ):
            cast.folded = [scaling]
    return {root for cast in gemm.casts for scaling in cast.folded for root in scaling.roots.all}


def _is_beside(node: Node, gemm: Gemm) -> bool:
    """All that one call of a custom backward function does has one traceback."""
    return bool(node.equation.source_info.traceback is gemm.node.equation.source_info.traceback)


def _is_one_layer(product: Node) -> bool:
    """False inside a custom gradient that spans more, whose constant factors may well be the model's."""
    traceback = product.equation.source_info.traceback
    alike = [each for each in product.body.nodes if each.kind in PRODUCTS and each.stack == product.stack]
    return sum(each.equation.source_info.traceback is traceback for each in alike) <= len(("dgrad", "wgrad"))


def _next_scaling(value: Value, is_descale: Callable[[Scaling], bool], scaled: Set[Node]) -> list[Value]:
    """The values from here to the next multiplication by a descale, or else by a constant."""
    found: list[list[Value]] = []
    for node in value.live_users:
        scaling = scaling_of(node)
        if scaling and scaling.tensor is value and node not in scaled:
            if is_descale(scaling):
                return node.outputs[:1]
            found += [] if scaling.roots.all else [node.outputs[:1]]
        elif is_plain(node) or node.kind in _REVERSIBLE:
            (result,) = (each for each in node.outputs if sources_of(each)[0] is value)
            if onward := _next_scaling(result, is_descale, scaled):
                found.append([result, *onward])
    return found[0] if found else []
