"""What one call of a module added to the autograd graph, and the gradients that cross its edges.

Nothing here adds a node or changes a gradient. No hook refers to a node, since that cycle would never be collected.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

Node = Any
Receiver = Callable[[Tensor | None], None]


@dataclass(eq=False)
class ModuleCall:
    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first_node: int = field(default_factory=lambda: next_node_number())
    recording: bool = field(default_factory=lambda: torch.is_grad_enabled())
    in_no_grad: bool = field(default_factory=lambda: is_in_no_grad())
    autocast: dict[str, torch.dtype] = field(default_factory=lambda: _autocast_dtypes())
    output: Any = None
    nodes: list[Node] = field(default_factory=list)
    """Those that the call added, once it has returned."""
    ran_fp8: bool = False
    drew_random_numbers: bool = False
    flops: int = 0
    """Of the GEMMs that ran in it and in no module below it."""
    is_entered: bool = False
    kept: Any = None
    """What the module's tap carries from the call's start to its end."""


@dataclass(frozen=True, eq=False)
class GradientDestination:
    """Where the gradient of a tensor goes. Take it before a call, which may change the tensor in place."""

    leaf: Tensor | None
    node: Node
    slot: int

    @classmethod
    def of(cls, tensor: Tensor) -> "GradientDestination":
        return cls(tensor if tensor.grad_fn is None else None, tensor.grad_fn, tensor.output_nr)

    def is_at(self, node: Node, slot: int) -> bool:
        if self.leaf is None:
            return node is self.node and slot == self.slot
        # Autocast shares one cast of a leaf among all of its uses, so that cast counts as the leaf.
        if node.name() == "ToCopyBackward0":
            node = node.next_functions[0][0]
        return getattr(node, "variable", None) is self.leaf


def _autocast_dtypes() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}


def is_in_no_grad() -> bool:
    """Inside an autograd function's forward pass, forward-mode gradients are off too. `no_grad` leaves those on."""
    return not torch.is_grad_enabled() and (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def backward_pass() -> int:
    """The number of the one under way, or -1."""
    return int(torch._C._current_graph_task_id())


def after_backward(function: Callable[[], None]) -> None:
    """Call this inside a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_custom(node: Node) -> bool:
    """Whether somebody other than torch wrote this node's derivative."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def is_compiled(node: Node) -> bool:
    return node is not None and node.name() == "CompiledFunctionBackward"


def nodes_since(first: int, outputs: Iterable[Tensor]) -> list[Node]:
    """The nodes behind these tensors that were made since autograd's counter stood at `first`."""
    last, found = next_node_number(), {}
    waiting: list[Node] = [tensor.grad_fn for tensor in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and id(node) not in found and first <= node._sequence_nr() < last:
            found[id(node)] = node
            waiting += [following for following, _ in node.next_functions]
    return list(found.values())


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    """The parameters, and other leaves, to which these nodes hand gradients."""
    ends = (following for node in nodes for following, _ in node.next_functions if following is not None)
    ends = (end.next_functions[0][0] if end.name() == "ToCopyBackward0" else end for end in ends)
    return list({id(leaf): leaf for end in ends if (leaf := getattr(end, "variable", None)) is not None}.values())


def on_output_gradient(output: Tensor, nodes: list[Node], receive: Callable[[Tensor], None]) -> bool:
    """Have `receive` called with the gradient that the call is given. False if the call did not make this output."""
    inner: list[Tensor | int] = []
    base, shape = output._base, output.shape
    if base is not None and base.numel() == output.numel() and base.is_contiguous() and output.is_contiguous():
        # Changing a view in place takes the view's own node out of the graph.
        is_its_only_use = len(_edges(GradientDestination.of(base), nodes)) == 1 and not _edges(
            GradientDestination.of(output), nodes
        )
        output = base if is_its_only_use and any(base.grad_fn is node for node in nodes) else output
    if not any(output.grad_fn is node for node in nodes):
        return False
    if output is not base:
        # What the call's other outputs hand back to this one was not given to the call.
        on_input_gradient(
            GradientDestination.of(output), nodes, lambda own: inner.append(0 if own is None else own.clone())
        )

    def from_tensor(gradient: Tensor | None) -> None:
        if gradient is not None:
            receive((gradient - inner.pop() if inner else gradient).reshape(shape))

    if output._backward_hooks:
        # The module's own hooks are part of its backward pass. Those that others add later are not.
        hook_first(output, from_tensor)
    else:
        slot, node = output.output_nr, output.grad_fn
        assert node is not None
        node.register_prehook(lambda gradients: from_tensor(gradients[slot]))
    return True


def hook_first(tensor: Tensor, receive: Receiver) -> Any:
    """Register a hook that sees the gradient before the tensor's other hooks do. Returns its handle."""
    handle = tensor.register_hook(receive)
    hooks = tensor._backward_hooks
    assert hooks is not None
    # Autograd goes by the order of insertion, which `move_to_end` does not change.
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def on_input_gradient(
    source: GradientDestination, nodes: list[Node], receive: Receiver, before: Callable[[], None] | None = None
) -> bool:
    """Have `receive` called with what these nodes alone hand to `source`. False if no edge leads there.

    It gets None if they owe a gradient and give none. `before` is called just before the first of them runs.
    """
    edges = _edges(source, nodes)
    gathered = _Gathered(len(edges), receive, before)
    for node, places in edges:
        if before:
            node.register_prehook(gathered.begin)
        node.register_hook(functools.partial(gathered.add, places))
    return bool(edges)


def _edges(source: GradientDestination, nodes: list[Node]) -> list[tuple[Node, list[int]]]:
    """The nodes that hand a gradient to `source`, each with the places of that gradient among its results."""
    return [
        (node, places)
        for node in nodes
        if not (source.leaf is not None and source.is_at(node, 0))
        and (places := [i for i, (to, slot) in enumerate(node.next_functions) if to and source.is_at(to, slot)])
    ]


class _Gathered:
    def __init__(self, nodes: int, receive: Receiver, before: Callable[[], None] | None) -> None:
        self._nodes, self._receive, self._before = nodes, receive, before
        self._done = 0
        self._parts: list[Tensor] = []

    def begin(self, _: object) -> None:
        if self._before and not self._done:
            self._before()

    def add(self, places: list[int], gradients: tuple[Tensor | None, ...], _: object) -> None:
        if not _is_needed(places[0]):
            return
        self._parts += [gradient.detach() for place in places if (gradient := gradients[place]) is not None]
        self._done += 1
        if self._done == self._nodes:
            parts, self._parts, self._done = self._parts, [], 0
            self._receive(functools.reduce(torch.add, parts) if parts else None)


def _is_needed(place: int) -> bool:
    """Under `autograd.grad`, a node computes only the gradients that were asked for."""
    node: Node = torch._C._current_autograd_node()
    try:
        return bool(torch._C._will_engine_execute_node(node.next_functions[place][0]))
    except RuntimeError:
        return True  # It refuses to answer for a leaf that was asked for.
