"""All that can be known of a step before it runs: its casts, GEMMs and layers, and the FP8 work that is neither."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fp8gate.stages.training.attach_jax.program.casts import CONSTANT_SCALE, Cast, Unjudged, cast_at
from fp8gate.stages.training.attach_jax.program.dataflow import (
    CONVERT,
    ELEMENTWISE,
    FORMATS,
    MOVES,
    PLAIN,
    PRODUCTS,
    data_sources,
    downstream,
    flax_op,
    is_narrow,
    is_plain,
    rounds_below_bf16,
    scaling_of,
    spread,
)
from fp8gate.stages.training.attach_jax.program.gemms import Gemm, gemm_at
from fp8gate.stages.training.attach_jax.program.graph import (
    BARRIER,
    PLACEMENT,
    Node,
    Unprobed,
    Value,
    equations_within,
    graph_of,
    nodes_of,
    sources_of,
)
from fp8gate.stages.training.attach_jax.program.leaves import Leaves, Path, State, keeps_elements
from fp8gate.stages.training.attach_jax.program.wiring import Miswiring, miswirings, trail_of

SIDE_EFFECTS = {"debug_callback", "debug_print", "io_callback"}
"""A replay leaves these out."""
_BY_HAND = {"bitcast_convert_type", "round", "floor"}
_KERNELS = {"pallas_call", "ffi_call", "pure_callback", "custom_partitioning"}


class Survey:
    def __init__(self, jaxpr: Any, inputs: Sequence[Path], outputs: Sequence[Path]) -> None:
        self.graph = graph_of(jaxpr)
        self.leaves = Leaves(self.graph, inputs, outputs)
        self.unjudged: dict[str, str] = {}
        """By place, FP8 work or what may hide some, with the reason why it is not judged."""
        self.frozen: list[str] = []
        """The places where flax's operator has a constant for its state."""
        self._require_pure()
        self._nodes = [node for node in nodes_of(self.graph) if node.live and not node.bodies]
        casts = self._find_casts()
        scaled = {scaling.node for cast in casts.values() for scaling in cast.scalings}
        self.gemms = [gemm_at(node, casts, scaled) for node in self._nodes if node.kind in PRODUCTS]
        self.weights: dict[int, str] = {}
        """By place among the inputs, the layer."""
        self._unneeded: list[Gemm] = []
        """The fprops that no result depends on."""
        self._read_by: dict[Value, set[int]] = defaultdict(set)
        """By each copy of a layer's input, the weights that multiply it."""
        self._name_layers()
        self.casts = list(dict.fromkeys(cast for gemm in self.gemms if gemm.in_fp8 for cast in gemm.casts))
        self.states: dict[State, Cast] = {cast.state: cast for cast in self.casts if cast.state}
        self._list_unjudged()

    @property
    def trains(self) -> bool:
        return any(gemm.node.backward for gemm in self.gemms)

    def parameters(self) -> list[int]:
        """The inputs that the model reads and the step returns, without FP8 state."""
        inside = [value for node in self._nodes if node.differentiated for value in node.inputs]
        read = {value.leaf for value in spread(inside, sources_of) if "float" in value.dtype}
        state = {index for each in self.states for index in (each.history, each.scale)}
        kept = (read & self.leaves.returned.keys() | self.weights.keys()) - state
        return sorted(at for at in kept if at is not None and "_overwrite_with_gradient" not in self.leaves.paths[at])

    def miswired(self) -> list[Miswiring]:
        """Among the layers that have a GEMM in FP8."""
        layers = {at: [gemm for gemm in self.gemms if gemm.weight == at] for at in self.weights}
        partly_seen = {gemm.weight for gemm in self._unneeded} | {gemm.weight for gemm in self.gemms if gemm.unjudged}
        judged = (each for at, each in layers.items() if at not in partly_seen and any(gemm.in_fp8 for gemm in each))
        dense = (each for each in judged if all(gemm.node.kind == "dot_general" for gemm in each))
        found: list[Miswiring] = []
        for layer in dense:
            pending = {gemm.weight for gemm in self.gemms[self.gemms.index(layer[0]) :] if gemm.kind == "wgrad"}
            found += miswirings(layer, {g.node for at in pending - {None} for g in layers[at or 0]}, self.leaves)
        return found

    def in_gradient_norm(self) -> list[Cast]:
        """Casts whose amax history is summed into a number that the new weights depend on."""
        graph, returned = self.graph, self.leaves.returned
        weights = {graph.outputs[returned[index]] for index in self.weights if index in returned}

        def reaches_weights(start: Value) -> bool:
            # A test such as whether all is finite may decide that a step is skipped.
            return not weights.isdisjoint(downstream([start], lambda node, _: node.outputs[0].dtype != "bool"))

        def holds_history(node: Node, value: Value) -> bool:
            return (node.kind == "scatter" or keeps_elements(node, value)) and node.outputs[0].dtype != "bool"

        def is_summed(history: Value) -> bool:
            elements = downstream([history], holds_history)
            sums = (node.outputs[0] for each in elements for node in each.live_users if node.kind == "reduce_sum")
            return any(each.size == 1 and "float" in each.dtype and reaches_weights(each) for each in sums)

        return [cast for state, cast in self.states.items() if is_summed(graph.inputs[state.history])]

    def _require_pure(self) -> None:
        values = [*self.graph.inputs, *(each for node in nodes_of(self.graph) for each in node.inputs if not each.node)]
        if any(hasattr(each.aval, "inner_aval") and not each.links for each in values):
            raise Unprobed("the step writes to a jax.Ref, so it cannot be run twice; pass arrays in and return them")
        for node in nodes_of(self.graph):
            hidden = () if node.bodies or node.kind in (BARRIER, PLACEMENT) else equations_within(node.equation)
            if (node.kind in SIDE_EFFECTS and node.live) or any(e.primitive.name == "io_callback" for e in hidden):
                raise Unprobed("the step depends on an io_callback, so it cannot be run twice; pass that value in")

    def _find_casts(self) -> dict[Value, Cast]:
        casts = {}
        for node in self._nodes:
            if node.kind == CONVERT and node.outputs[0].dtype in FORMATS and not is_narrow(node.inputs[0].dtype):
                try:
                    casts[node.outputs[0]] = cast_at(node, self.leaves)
                except Unjudged as why:
                    self.unjudged.setdefault(self._place(node), f"a cast to FP8 {why}")
                    self.frozen += [self._place(node)] if flax_op(node) and str(why) == CONSTANT_SCALE else []
        return casts

    def _name_layers(self) -> None:
        products = [gemm for gemm in self.gemms if gemm.node.kind != "conv_general_dilated"]
        by_state: dict[State | None, Gemm] = {}
        for gemm in products:
            if not gemm.node.backward and (gemm.node.differentiated or gemm.casts or gemm.unjudged):
                self._name_forward(gemm)
                by_state |= {cast.state: gemm for cast in gemm.casts if cast.state}
        for node in nodes_of(self.graph):
            # A step that returns no loss may not need its last fprop.
            if node.kind == "dot_general" and node.differentiated and not (node.live or node.backward):
                self._unneeded.append(Gemm(node, [None, None]))
                self._name_forward(self._unneeded[-1])
        for gemm in products:
            if gemm.node.backward:
                self._name_backward(gemm, next((by_state[c.state] for c in gemm.casts if c.state in by_state), None))

    def _name_forward(self, gemm: Gemm) -> None:
        # `einsum` also writes a norm's elementwise scale as a product.
        matrices = [each if gemm.depth > 1 and len(each.shape) > 1 else None for each in gemm.node.inputs[:2]]
        weights = [self.leaves.weight_in(each) if each else None for each in matrices]
        gemm.weight_side = side = 0 if weights[1] is None and weights[0] is not None else 1
        if (weight := weights[side]) is not None:
            gemm.weight, gemm.layer = weight, self.weights.setdefault(weight, self.leaves.name(weight))
            for value in trail_of(gemm, 1 - side):
                self._read_by[value].add(weight)
        self._assign(gemm, side, "input" if weight is None else "weight", "input")

    def _name_backward(self, gemm: Gemm, forward: Gemm | None) -> None:
        """`forward` is the fprop that shares its FP8 state, if it has any."""
        pairs = zip(gemm.node.inputs, gemm.routes, strict=False)
        operands = [route.cast.source if route else each for each, route in pairs]
        weights = [self.leaves.weight_in(each) for each in operands]
        if sides := [side for side in (1, 0) if weights[side] in self.weights]:
            gemm.kind, gemm.weight, side, role = "dgrad", weights[sides[0]], sides[0], "weight"
        else:
            narrower = [bool(route and route.cast.format.startswith("e4m3")) for route in gemm.routes]
            readers = [{at for value in trail_of(gemm, side) for at in self._read_by[value]} for side in (0, 1)]
            signs = [(_is_saved(operands[side]), narrower[side], bool(readers[side])) for side in (0, 1)]
            gemm.kind, side, role = "wgrad", int(signs[1] >= signs[0]), "input"
            gemm.weight = forward.weight if forward else self._trained_by(gemm, readers[side])
            # In a product of two activations, the second stands for the weight.
            if forward and forward.weight is None and forward.casts[-1].state in {each.state for each in gemm.casts}:
                gemm.kind = "dgrad"
        gemm.layer = self.weights[gemm.weight] if gemm.weight is not None else forward.layer if forward else ""
        gemm.weight_side = side
        self._assign(gemm, side, role, "gradient")

    def _trained_by(self, wgrad: Gemm, readers: set[int]) -> int | None:
        """`readers` are the weights that multiply its saved operand.

        An optimiser that orthogonalises passes the gradient on, element by element, only to its momentum.
        """
        updated = self.leaves.updated_from(wgrad.node.outputs[0])
        names = [f".{self.leaves.name(index)}" for index in updated]
        found = updated & self.weights.keys() or {
            index for index, layer in self.weights.items() if any(name.endswith(f".{layer}") for name in names)
        }
        if len(found) > 1:
            # An optimiser that works on one flat array passes each gradient on to all weights.
            fitting = {at for at in found & readers if self.graph.inputs[at].size % wgrad.node.outputs[0].size == 0}
            taken = {each.weight for each in self.gemms if each.kind == "wgrad"}
            return min(fitting, key=lambda at: (at in taken, -at), default=None)
        return min(found, default=None)

    def _assign(self, gemm: Gemm, side: int, role: str, other_role: str) -> None:
        if not gemm.layer and (gemm.casts or gemm.unjudged):
            state = next((cast.state for cast in gemm.casts if cast.state), None)
            gemm.layer = self.leaves.name(state.history) if state else self._place(gemm.node)
        for index, route in enumerate(gemm.routes):
            if route and not route.cast.role:
                route.cast.role, route.cast.layer = role if index == side else other_role, gemm.layer

    def _list_unjudged(self) -> None:
        """Every narrow value must lie on the way from a judged cast to a judged GEMM."""
        claimed = {node for cast in self.casts for node in (cast.node, *cast.rounding)}
        carried: set[Value] = set()
        for gemm in self.gemms:
            if gemm.unjudged:
                self.unjudged.setdefault(gemm.layer or self._place(gemm.node), f"{gemm.kind}: {gemm.unjudged}")
            elif gemm.kind == "fprop" and gemm.layer and not gemm.casts and _is_rounded_by_hand(gemm):
                self.unjudged.setdefault(gemm.layer, "its weight is rounded by hand, which may stand for FP8")
            claimed.add(gemm.node)
            carried |= {value for route in gemm.routes if route for value in route.values}
        for node in self._nodes:
            if node not in claimed and carried.isdisjoint(node.outputs) and (why := _narrow_work(node, carried)):
                self.unjudged.setdefault(self._place(node), why)
        for value, path in zip(self.graph.inputs, self.leaves.paths, strict=True):
            if is_narrow(value.dtype) and value.live:
                self.unjudged.setdefault(".".join(path[1:]) or path[0], f"it is stored in {value.dtype}")
        if any(is_narrow(value.dtype) for value in self.graph.outputs):
            self.unjudged.setdefault("a result of the step", "it is stored in FP8 or narrower")

    def _place(self, node: Node) -> str:
        """The layer whose weight it works on, or else its scope, or else its line."""
        weights = (self.leaves.weight_in(each) for each in node.inputs)
        if (weight := next((each for each in weights if each is not None), None)) is not None:
            return self.leaves.name(weight)
        if node.scope:
            return node.scope
        with suppress(AttributeError, StopIteration):
            frame = next(f for f in node.equation.source_info.traceback.frames if "-packages" not in f.file_name)
            return f"{frame.file_name.rpartition('/')[2]}:{frame.line_num}"
        return node.kind


def _is_rounded_by_hand(fprop: Gemm) -> bool:
    def step(value: Value) -> list[Value]:
        return data_sources(value) if not value.node or value.made_by in ELEMENTWISE | PLAIN | MOVES else []

    weight = fprop.node.inputs[fprop.weight_side]
    return any(each.made_by in _BY_HAND and each.size == weight.size for each in spread([weight], step))


def _is_saved(operand: Value) -> bool:
    """Whether an operand of the backward pass comes from the forward pass."""
    while True:
        node, scaling = operand.node, scaling_of(operand.node)
        if node and not node.backward:
            return True
        if scaling:
            operand = scaling.tensor
        elif operand.links or (node and (is_plain(node) or node.kind in MOVES)):
            operand = sources_of(operand)[0]
        else:
            return operand.leaf is not None


def _narrow_work(node: Node, carried: set[Value]) -> str | None:
    if node.kind in PLAIN and not rounds_below_bf16(node.kind, node.params):
        return None
    inner = list(equations_within(node.equation))
    dtypes = [each.dtype for each in (*node.inputs, *node.outputs)]
    dtypes += [str(getattr(each.aval, "dtype", "")) for equation in inner for each in equation.outvars]
    narrow = next(filter(is_narrow, dtypes), None)
    if node.kind == "while" and (narrow or any(each.primitive.name in PRODUCTS for each in inner)):
        return "a while loop cannot be sampled; use lax.scan, or a fori_loop with constant bounds"
    if any(rounds_below_bf16(each.primitive.name, each.params) for each in (node.equation, *inner)):
        return "reduce_precision rounds to less than BF16"
    if narrow:
        return f"{narrow} in {node.kind}, outside any GEMM that is judged"
    if (inner or node.kind in _KERNELS) and node.kind not in ("scatter", "scatter-add") and carried & {*node.inputs}:
        return f"dequantised FP8 goes into {node.kind}"
    return None
