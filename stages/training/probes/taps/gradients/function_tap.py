"""The derivatives that a model's code writes by hand, as autograd functions, outside any module that has a tap.

A function's arguments pass no hook. So its class is noted in one probed step, and wrapped in the later ones.
"""

import enum
import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fp8gate.stages.training.probes.replay import isolated
from fp8gate.stages.training.probes.taps.gradients.derivatives import LARGEST, SMOOTH, wrong_gradients
from fp8gate.stages.training.probes.taps.gradients.module_tap import CALLS, CHECK
from fp8gate.stages.training.probes.taps.tap import Step
from fp8gate.stages.training.probes.tensors import Unprobed, fingerprint, is_plain, local_values, tensors_in

LIBRARIES = ("torch", "torchao", "deepspeed", "megatron", "transformer_engine")
"""Their functions hold state, or exist to communicate."""
FUSED_KERNELS = ("fp8gate.kernels.swiglu", "fp8gate.kernels.expert_mlp")
"""Their functions take BF16 alone. Conformance holds them to exact results, in `fused-mlp` and `fused-experts`."""
ROTATION = "fp8gate.kernels.hopper.rotary"
"""Its function takes BF16 alone too. It is the built-in model's own, and the same in both arms."""
EXCHANGE = "fp8gate.kernels.exchange"
"""Its functions only communicate. Conformance holds them to one rank's results, in `routing` and `reduction`."""
_PLAIN = (bool, int, float, str, enum.Enum, torch.dtype, torch.device, type(None))
_OPERATOR = "GeneratedBackwardFor_"
"""How the class behind a `torch.library.custom_op` is named, before the operator's namespace."""


def users_function(node: Any) -> type | None:
    """The class behind an autograd node, if it is the user's own."""
    cls = getattr(node, "_forward_cls", None)
    if cls is None or cls.__module__ in (*FUSED_KERNELS, ROTATION, EXCHANGE):
        return None
    if cls.__name__.startswith(_OPERATOR):
        is_own = not cls.__name__.removeprefix(_OPERATOR).startswith((*LIBRARIES, "fp8gate", "_"))
    else:
        is_own = cls.__module__.partition(".")[0] not in LIBRARIES
    return cls if is_own and _sees_arguments(cls) in vars(cls) else None


def _sees_arguments(function: Any) -> str:
    """The method that is given both the node and the arguments."""
    return "forward" if function.setup_context is torch.autograd.Function.setup_context else "setup_context"


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_constant, value))
    # torch ends the arguments of a custom operator with a record of its own.
    return isinstance(value, _PLAIN) or type(value).__module__ == "torch._library.autograd"


class FunctionTap:
    def __init__(self, step: Step, function: Any, hooks: ExitStack) -> None:
        self.step, self.ledger, self.function, self.calls = step, step.ledger, function, 0
        self.name, method = function.__name__.removeprefix(_OPERATOR), _sees_arguments(function)
        original = vars(function)[method]

        def wrapper(node: Any, *args: Any) -> Any:
            if not (torch.compiler.is_compiling() or step.paused) and self.calls < CALLS and any(node.needs_input_grad):
                step.guarded(self.name, self._follow)(node, *((args, None) if method == "forward" else args))
            return original.__get__(None, function)(node, *args)

        setattr(function, method, staticmethod(wrapper))
        hooks.callback(setattr, function, method, original)

    def _follow(self, node: Any, args: tuple[Any, ...], output: object) -> None:
        """With an `output`, the forward pass has run already."""
        tensors = [each for each in args if isinstance(each, Tensor)]
        if any(each is y for each in tensors for y in tensors_in(output)):
            return
        if not all(isinstance(each, Tensor) or _is_constant(each) for each in args):
            self.ledger.doubts[CHECK][self.name] = "it takes other arguments than tensors and numbers"
        elif all(is_plain(each) and each.numel() <= LARGEST for each in tensors):
            kept = [each.detach() if isinstance(each, Tensor) else each for each in args]
            # A gradient that goes to `main_grad` is not the one that the function returns.
            needed = [
                is_needed and not any("grad" in key for key in vars(each))
                for each, is_needed in zip(args, node.needs_input_grad, strict=True)
            ]
            waiting = [kept, [fingerprint(each) for each in tensors], needed]
            node.register_prehook(self.step.guarded(self.name, functools.partial(self._copy, waiting)))
            node.register_hook(self.step.guarded(self.name, functools.partial(self._check, waiting)))

    def _copy(self, waiting: list[Any], dys: tuple[Tensor | None, ...]) -> None:
        """A fused kernel may write its results over its arguments and these gradients, unknown to autograd."""
        if not waiting or self.calls >= CALLS or all(dy is None for dy in dys):
            waiting.clear()
            return
        self.calls += 1
        args, fingerprints, needed = waiting
        waiting.clear()
        tensors = [each for each in args if isinstance(each, Tensor)]
        if all(
            is_plain(each) and fingerprint(each).equal(then) for each, then in zip(tensors, fingerprints, strict=True)
        ):
            copies = ([each.clone() if isinstance(each, Tensor) else each for each in some] for some in (args, dys))
            waiting += [*copies, needed]
        else:
            self.ledger.doubts[CHECK][self.name] = "its arguments were changed in place"

    def _check(self, waiting: list[Any], gradients: tuple[Tensor | None, ...], _: object) -> None:
        if not waiting:
            return
        args, dys, needed = waiting
        waiting.clear()
        tensors = {index: each for index, each in enumerate(args) if isinstance(each, Tensor)}
        point = {f"argument {index + 1}": each for index, each in tensors.items() if each.is_floating_point()}
        claimed = {
            f"argument {index + 1}": local_values(gradient)
            for index, gradient in zip(tensors, gradients, strict=False)
            if needed[index]
        }

        def run(values: Mapping[str, Tensor]) -> list[Tensor]:
            with isolated([self.function], set(), set()) as isolation:
                given = [values.get(f"argument {index + 1}", each) for index, each in enumerate(args)]
                output = self.function.apply(*(each.clone() if isinstance(each, Tensor) else each for each in given))
            if isolation.drew_random_numbers:
                raise Unprobed("it draws random numbers")
            return list(output) if isinstance(output, tuple) else [output]

        paused, self.step.paused = self.step.paused, True
        try:
            wide = {name: value.float() for name, value in point.items()}
            first = list(tensors_in(run(wide)))
            if any(
                y.shape == x.shape and torch.equal(y.float(), x.to(y.dtype).float())
                for y in first
                for x in wide.values()
            ):
                return  # An identity exists to change the gradient.
            if any(each.element_size() < 4 for each in point.values()):
                _require_alike(first, list(tensors_in(run(point))))
            wrong = wrong_gradients(run, point, dys, claimed, self.ledger.turn)
        except Exception as why:  # The user's code may refuse FP32 in any way.
            self.ledger.doubts[CHECK][self.name] = str(why) if isinstance(why, Unprobed) else "it refuses FP32"
            return
        finally:
            self.step.paused = paused
        for name, text in wrong.items():
            self.ledger.note_unless_accepted(CHECK, self.name, name, text)
        self.ledger.passed[CHECK].add(self.name)


def _require_alike(in_fp32: list[Tensor], as_called: list[Tensor]) -> None:
    """A kernel that is written for BF16 may read FP32 memory as if it were BF16, and its slopes then mean nothing."""
    for wide, narrow in zip(in_fp32, as_called, strict=True):
        expected = narrow.float().nan_to_num(0.0, 0.0, 0.0)
        if not (wide.float().nan_to_num(0.0, 0.0, 0.0) - expected).norm() <= SMOOTH * expected.norm():
            raise Unprobed("it gives another result in FP32")
