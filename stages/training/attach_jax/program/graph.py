"""A jaxpr as one dataflow graph: calls are inlined, and values are linked across loops, branches and `shard_map`."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend import core

CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
BARRIER = "remat_barrier"
"""Stands at the inputs of a recomputation, which the compiler must not merge with the first computation."""
PLACEMENT = "jit_sharding"
"""Stands at an input for which an inlined `jit` names a sharding."""
_TRANSFORM = re.compile(r"\w+\(|\)")


class Unprobed(Exception):
    """A step that cannot be judged. The message gives the cause and the cure."""


# Without `repr=False`, an error that mentions one value would try to print the whole graph.
@dataclass(eq=False, repr=False)
class Value:
    aval: Any
    node: "Node | None" = None
    constant: Any = None
    leaf: int | None = None
    """For an input of the step, its place among them."""
    links: list["Value"] = field(default_factory=list)
    """The values in another body that this one takes over. A loop's initial value comes first."""
    onward: list["Value"] = field(default_factory=list)
    """The values that link to this one."""
    chooser: "Value | None" = None
    """For the result of a `cond`, the index of the branch."""
    users: list["Node"] = field(default_factory=list)
    live: bool = False
    """Whether a result of the step depends on it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        return str(getattr(self.aval, "dtype", ""))

    @property
    def made_by(self) -> str:
        return self.node.kind if self.node else ""

    @property
    def live_users(self) -> list["Node"]:
        return [node for node in dict.fromkeys(self.users) if node.passes_on(self)]


@dataclass(eq=False, repr=False)
class Body:
    inputs: list[Value]
    nodes: list["Node"] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Node:
    kind: str
    """The name of its primitive."""
    equation: Any
    body: Body
    stack: str
    """JAX's name stack, as in `transpose(jvp(Model))/block_0/up`."""
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    bodies: list[Body] = field(default_factory=list)
    sharding: Any = None

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.equation.params)

    @property
    def live(self) -> bool:
        return any(value.live for value in self.outputs)

    @property
    def differentiated(self) -> bool:
        return "jvp(" in self.stack

    @property
    def recomputed(self) -> bool:
        return "rematted_computation" in self.stack.rpartition("transpose(")[2]

    @property
    def backward(self) -> bool:
        return "transpose(" in self.stack and not self.recomputed

    @property
    def scope(self) -> str:
        parts = _TRANSFORM.sub("", self.stack).split("/")
        return ".".join(part for part in parts if part not in ("", "rematted_computation", "checkpoint"))

    def passes_on(self, value: Value) -> bool:
        """Whether a live result of this node depends on that input."""
        return any(each.live and any(source is value for source in sources_of(each)) for each in self.outputs)


def sources_of(value: Value) -> list[Value]:
    """What it is computed from directly."""
    if value.node is None:
        return [*value.links, *([value.chooser] if value.chooser else [])]
    if value.node.kind == "optimization_barrier":
        return [value.node.inputs[value.node.outputs.index(value)]]
    return value.node.inputs


def graph_of(jaxpr: Any) -> Body:
    top = _body_of(jaxpr, "")
    for index, value in enumerate(top.inputs):
        value.leaf = index
    pending = list(top.outputs)
    while pending:
        if not (value := pending.pop()).live:
            value.live = True
            pending += sources_of(value)
    return top


def nodes_of(body: Body) -> Iterator[Node]:
    """In the order in which they run, with those of inner bodies."""
    for node in body.nodes:
        yield node
        for inner in node.bodies:
            yield from nodes_of(inner)


def equations_within(equation: Any) -> Iterator[Any]:
    """Those of the jaxprs that an equation holds, at any depth."""
    for jaxpr in core.jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from equations_within(inner)


def scan_counts(node: Node) -> tuple[int, int]:
    """How many of a scan's inputs are constant, and how many are carried."""
    params = node.params
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def _body_of(jaxpr: Any, stack: str) -> Body:
    body = Body([Value(each.aval) for each in getattr(jaxpr, "jaxpr", jaxpr).invars])
    body.outputs = _inline(jaxpr, body.inputs, body, stack)
    return body


def _inline(closed: Any, inputs: Sequence[Value], body: Body, outer: str) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        known[variable] = Value(variable.aval, constant=constant)

    def read(atom: Any) -> Value:
        return Value(atom.aval, constant=atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        stack = "/".join(filter(None, (outer, str(equation.source_info.name_stack))))
        kind, operands = equation.primitive.name, [read(each) for each in equation.invars]
        if kind in CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = _inline(inner, _entering(equation, operands, body, stack), body, stack)
        else:
            results = _add(Node(kind, equation, body, stack, operands), [each.aval for each in equation.outvars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(each) for each in jaxpr.outvars]


def _entering(equation: Any, operands: list[Value], body: Body, stack: str) -> list[Value]:
    """What inlining would otherwise lose of a call."""
    params = equation.params
    if params.get("differentiated") and params.get("prevent_cse"):
        return [_add(Node(BARRIER, equation, body, stack, [each]), [each.aval])[0] for each in operands]
    entered = list(operands)
    for index, sharding in enumerate(params.get("in_shardings", ())):
        if hasattr(sharding, "spec"):
            node = Node(PLACEMENT, equation, body, stack, [operands[index]], sharding=sharding)
            (entered[index],) = _add(node, [params["jaxpr"].in_avals[index]])
    return entered


def _add(node: Node, avals: Sequence[Any]) -> list[Value]:
    node.body.nodes.append(node)
    params = node.params
    if node.kind in ("scan", "shard_map"):
        node.bodies = [_body_of(params["jaxpr"], node.stack)]
    elif node.kind == "cond" and not params.get("branches_platforms"):
        node.bodies = [_body_of(branch, node.stack) for branch in params["branches"]]
    node.outputs = [Value(aval, node=None if node.bodies else node) for aval in avals]
    if not node.bodies:
        for value in node.inputs:
            value.users.append(node)
    for body in node.bodies:
        _link(body.inputs, node.inputs[node.kind == "cond" :])
        _link(node.outputs, body.outputs)
    if node.kind == "scan":
        start, count = scan_counts(node)
        _link(node.bodies[0].inputs[start : start + count], node.bodies[0].outputs[:count])
    elif node.kind == "cond":
        for value in node.outputs:
            value.chooser = node.inputs[0]
    return node.outputs


def _link(takers: Sequence[Value], givers: Sequence[Value]) -> None:
    for taker, giver in zip(takers, givers, strict=True):
        taker.links.append(giver)
        giver.onward.append(taker)
