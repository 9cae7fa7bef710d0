"""The parameters on which the loss's value depends, followed through the operators and not through autograd.

A parameter that the loss depends on, and that gets no gradient, has been cut off. One that is merely unused has not.
Dependence passes through floats alone, so a bias that only picks experts does not count. A kernel that is no operator,
such as one of Triton's, breaks the chain: the error is always to the side of "unused".
"""

import re
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from fp8gate.stages.training.probes.autograd_graph import ModuleCall
from fp8gate.stages.training.probes.operators import OperatorCall
from fp8gate.stages.training.probes.tensors import is_plain, local_values, tensors_in

_SHAPE_ONLY = re.compile("^new_|_like$")
_OVERWRITE = ("copy_", "zero_", "fill_", "normal_", "uniform_")


class Dependence:
    """For one step. Each parameter has two bits: one for ways through `no_grad`, and the next for all other ways."""

    def __init__(self) -> None:
        self._bits: dict[str, int] = {}
        self._by_id: dict[int, int] = {}
        self._parameters: WeakKeyDictionary[UntypedStorage, list[tuple[range, int]]] = WeakKeyDictionary()
        """Many may share one flat buffer, so each has its range of bytes."""
        self._results: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._all = self._read = self._in_loss = 0

    def follow(self, name: str, parameter: Tensor) -> None:
        if name in self._bits or id(parameter) in self._by_id or (values := local_values(parameter)) is None:
            return
        bit = self._bits[name] = self._by_id[id(parameter)] = 1 << 2 * len(self._bits)
        self._all |= bit
        start = int(values.storage_offset()) * values.element_size()
        self._parameters.setdefault(values.untyped_storage(), []).append((range(start, start + values.nbytes), bit))

    def see(self, operator: OperatorCall, *, in_no_grad: bool) -> None:
        """An operator of a forward pass, or of the loss."""
        name = operator.name
        if not self._bits or getattr(operator.operator, "is_view", False) or _SHAPE_ONLY.search(name):
            return
        given = operator.args[1:] if name in _OVERWRITE else operator.args
        bits = self._of(tensors_in(given))
        bits = (bits | bits >> 1) & self._all if in_no_grad else bits
        for result in filter(_is_followed, tensors_in(operator.result)):
            storage = result.untyped_storage()
            is_whole = result.nbytes == storage.nbytes()
            self._results[storage] = bits if is_whole else bits | self._results.get(storage, 0)

    def after_call(self, call: ModuleCall, *, in_no_grad: bool) -> None:
        """A layer's output ought to depend on its weight and bias, even if it has not read them."""
        own = (self._by_id.get(id(call.module._parameters.get(key)), 0) for key in ("weight", "bias"))
        unread, output = sum(set(own)) & ~self._read, next(tensors_in(call.output), None)
        if unread and output is not None and _is_followed(output):
            storage = output.untyped_storage()
            self._results[storage] = self._results.get(storage, 0) | unread << (not in_no_grad)

    def differentiate(self, losses: Iterable[Tensor]) -> None:
        self._in_loss |= self._of(losses)

    def of_loss(self) -> dict[str, bool]:
        """By parameter on which a loss depends, whether it does so only through code under `no_grad`."""
        return {name: not self._in_loss & bit << 1 for name, bit in self._bits.items() if self._in_loss & 3 * bit}

    def _of(self, tensors: Iterable[Tensor]) -> int:
        bits = 0
        for tensor in filter(_is_followed, tensors):
            storage = tensor.untyped_storage()
            if (members := self._parameters.get(storage)) is None:
                bits |= self._results.get(storage, 0)
                continue
            start = tensor.storage_offset() * tensor.element_size()
            own = sum(bit for span, bit in members if start in span and tensor.nbytes <= len(span))
            self._read |= own
            bits |= own << 1
        return bits


def _is_followed(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and is_plain(tensor) and not tensor._is_zerotensor()
