"""The gradients of a module that is no linear layer: a norm, an embedding, a fused activation.

torch's own modules are the reference. Any other is run again on a copy, to see how its output really changes.
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fp8gate.stages.training.probes.autograd_graph import (
    GradientDestination,
    ModuleCall,
    after_backward,
    is_custom,
    on_input_gradient,
    on_output_gradient,
)
from fp8gate.stages.training.probes.gemm_check import error_and_gain
from fp8gate.stages.training.probes.replay import Twin
from fp8gate.stages.training.probes.taps.gradients.derivatives import LARGEST, wrong_gradients
from fp8gate.stages.training.probes.taps.tap import ParameterGradient, Step, Tap
from fp8gate.stages.training.probes.tensors import Unprobed, classes_of, is_plain, local_values, sampled, tensors_in

CHECK = "gradients"
CALLS = 2
"""That are checked of each module in a step. Each costs about nine more forward passes of that module."""
SAME_OUTPUT = 0.05
"""Relative RMS, of a replay in FP32 against the real pass."""


class ModuleTap(Tap):
    def __init__(self, step: Step, name: str, module: nn.Module) -> None:
        super().__init__(step, name)
        self.calls = 0
        """That have been differentiated."""
        count = self.ledger.calls.get(name, 0)
        self.chosen = {(self.ledger.turn + 1) % (count - 1), count - 1} if count > CALLS else set(range(CALLS))
        """Once their number is known, the last one and another each time."""
        self._is_torchs = type(module).forward.__module__.startswith("torch.nn.") and "forward" not in vars(module)

    def enter(self, call: ModuleCall) -> None:
        inputs = [each for each in tensors_in((call.args, call.kwargs)) if each.is_floating_point()]
        named = {f"input {index}" if index else "input": each for index, each in enumerate(inputs)}
        tensors = named | dict(call.module.named_parameters(recurse=False))
        trained = {name: GradientDestination.of(each) for name, each in tensors.items() if each.requires_grad}
        if call.recording and trained:
            # Its caches would go on pointing at the original.
            copies = self.calls <= max(self.chosen) and not classes_of(call.module, "transformer_engine")
            call.kept = tensors, trained, Twin(call) if copies else None

    def leave(self, call: ModuleCall) -> None:
        if call.kept is None:
            return
        (tensors, sources, twin), custom = call.kept, any(map(is_custom, call.nodes))
        outputs = [each for each in tensors_in(call.output) if each.is_floating_point()]
        parameters = [name for name in sources if isinstance(tensors[name], nn.Parameter)]
        is_norm = "norm" in type(call.module).__name__.lower()
        if not custom and (self._is_torchs or not (parameters or is_norm)):
            return
        # Without a derivative of its own, only a `detach` can change an input's gradient, and most are meant.
        if not (custom or is_norm):
            sources = {name: sources[name] for name in parameters}
        checked = _Call(self, twin, tensors, outputs, custom=custom)
        if call.ran_fp8 or (not parameters and any(_same(y, x) for y in outputs for x in tensors.values())):
            checked.twin = None  # FP8 has its own finding, and an identity exists to change the gradient.
        elif twin is None and self.calls <= max(self.chosen):
            checked.give_up("it is one of Transformer Engine's")
        elif not all(is_plain(each) and each.numel() <= LARGEST for each in (*outputs, *tensors.values())):
            checked.give_up("its tensors are too large, or not plain ones")
        checked.follow(call, outputs, sources)

    def close(self) -> None:
        self.ledger.calls[self.name] = self.calls


def _same(output: Tensor, given: Tensor) -> bool:
    return (
        output.shape == given.shape and is_plain(output) and is_plain(given) and torch.equal(output, given.to(output))
    )


class _Call:
    def __init__(
        self, tap: ModuleTap, twin: Twin | None, tensors: dict[str, Tensor], outputs: list[Tensor], *, custom: bool
    ) -> None:
        self.tap, self.ledger, self.name, self.twin, self.custom = tap, tap.ledger, tap.name, twin, custom
        self._ids = {name: id(tensor) for name, tensor in tensors.items()}
        self._parameters = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        self._outputs: list[Tensor | None] = []
        self._dys: list[Tensor | None] = [None] * len(outputs)
        self._claimed: dict[str, Tensor | None] = {}
        self._awaited: set[str] = set()
        self._begun = False

    def give_up(self, why: str) -> None:
        self.twin = None
        if self.custom:
            self.ledger.doubts[CHECK][self.name] = why

    def follow(self, call: ModuleCall, outputs: list[Tensor], sources: Mapping[str, GradientDestination]) -> None:
        step = self.tap.step
        if self.twin:
            self._outputs = [sampled(each, 0) if each.numel() else None for each in outputs]
        for index, output in enumerate(outputs):
            if output.requires_grad and is_plain(output):
                on_output_gradient(output, call.nodes, step.guarded(self.name, functools.partial(self._dy, index)))
        for name, source in sources.items():
            if name in self._parameters:
                receive = functools.partial(self._parameter_gradient, name)
                connected = step.on_parameter_gradient(self.name, self._parameters[name], call.nodes, receive)
            else:
                guarded = step.guarded(self.name, functools.partial(self._gradient, name))
                connected = bool(self.twin) and on_input_gradient(source, call.nodes, guarded)
            if connected:
                self._awaited.add(name)
            else:
                self._claimed[name] = None

    def _dy(self, index: int, dy: Tensor) -> None:
        if not self._begun:
            self._begun = True
            self.twin = self.twin if self.tap.calls in self.tap.chosen else None
            self.tap.calls += 1
            after_backward(self.tap.step.guarded(self.name, self._finish))
        if self.twin:
            # A fused kernel may write its result over this gradient.
            self._dys[index] = dy.detach().clone()

    def _parameter_gradient(self, name: str, gradient: ParameterGradient) -> None:
        if gradient.after is None or gradient.before is None:
            self._gradient(name, gradient.returned)
            return
        dummy = None if gradient.returned is None else sampled(gradient.returned, self.ledger.turn)
        self.tap.step.sums.replace(self._parameters[name], dummy, gradient.after - gradient.before)
        self.ledger.doubts[CHECK][f"{self.name}.{name}"] = "its module adds it to main_grad by itself"
        self._arrived(name)

    def _gradient(self, name: str, gradient: Tensor | None) -> None:
        if self.twin:
            # A copy, since autograd may add to this very tensor before the module's other gradients are done.
            self._claimed[name] = None if (values := local_values(gradient)) is None else values.clone()
        self._arrived(name)

    def _arrived(self, name: str) -> None:
        self._awaited.discard(name)
        if not self._awaited:
            self._finish()

    def _finish(self) -> None:
        twin, dys, claimed = self.twin, self._dys, self._claimed
        self.twin, self._dys, self._claimed = None, [], {}
        if twin is None or all(dy is None for dy in dys):
            return
        try:
            wrong = self._replay(twin, dys, claimed)
        except Exception as why:  # The user's code may refuse FP32, or a copy, in any way.
            self.give_up(str(why) if isinstance(why, Unprobed) else f"a copy of it raised {type(why).__name__}")
            return
        for name, text in wrong.items():
            self.ledger.note_unless_accepted(CHECK, self.name, name, text)
        self.ledger.passed[CHECK].add(self.name)

    def _replay(self, twin: Twin, dys: list[Tensor | None], claimed: dict[str, Tensor | None]) -> dict[str, str]:
        point = {name: twin.tensors[key] for name, key in self._ids.items()}

        def function(values: Mapping[str, Tensor]) -> list[Tensor]:
            fresh = twin.again({id(point[name]): value for name, value in values.items()})
            with fresh.running():
                output = fresh.module.forward(*fresh.args, **fresh.kwargs)
            return [each for each in tensors_in(output) if each.is_floating_point()]

        twin.require_unchanged()
        outputs = function({name: value.detach().float() for name, value in point.items()})
        for output, real in zip(outputs, self._outputs, strict=True):
            if real is not None and not error_and_gain(_finite(sampled(output, 0)), _finite(real))[0] <= SAME_OUTPUT:
                raise Unprobed("a copy of it gives another output")
        if getattr(twin.module, "scale_grad_by_freq", False):
            raise Unprobed("an embedding that changes its gradient on purpose")
        padding = getattr(twin.module, "padding_idx", None)
        left_out = {name: padding for name in claimed if isinstance(padding, int) and point[name].ndim == 2}
        return wrong_gradients(function, point, dys, claimed, self.ledger.turn, left_out)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)
