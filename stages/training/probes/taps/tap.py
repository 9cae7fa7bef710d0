"""What every tap is given, and what it must offer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ParamSpec

from torch import Tensor

from fp8gate.stages.training.probes.autograd_graph import (
    GradientDestination,
    ModuleCall,
    Node,
    backward_pass,
    on_input_gradient,
)
from fp8gate.stages.training.probes.dependence import Dependence
from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.operators import OperatorCall, is_being_recorded
from fp8gate.stages.training.probes.optimiser.gradient_sums import GradientSums, gradient_buffers
from fp8gate.stages.training.probes.ranks.peers import Peers
from fp8gate.stages.training.probes.tensors import local_values, sampled

P = ParamSpec("P")


class EagerHook:
    """Compiled code, and a copy or pickle of the model, get nothing of it."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not is_being_recorded() and self._function:
            self._function(*args)

    def __reduce__(self) -> tuple[type["EagerHook"], tuple[()]]:
        return EagerHook, ()


@dataclass(eq=False, kw_only=True)
class Step:
    """What the taps of one probed step share."""

    ledger: ModelLedger
    sums: GradientSums
    peers: Peers
    dependence: Dependence = field(default_factory=Dependence)
    open: bool = True
    paused: bool = False
    """During an evaluation or a replay."""
    outer_pass: int = -1
    """For a replay, the backward pass inside which it runs."""

    def in_backward(self) -> bool:
        """Which is also where a forward pass is recomputed."""
        return backward_pass() != self.outer_pass

    def guarded(self, name: str, function: Callable[P, None]) -> Callable[P, None]:
        """The function as a hook, which cannot stop the training and does nothing once the step is over."""

        def hook(*args: P.args, **kwargs: P.kwargs) -> None:
            if self.open:
                with self.ledger.probing(name):
                    function(*args, **kwargs)

        return hook

    def on_parameter_gradient(
        self, name: str, parameter: Tensor, nodes: list[Node], receive: Callable[["ParameterGradient"], None]
    ) -> bool:
        """Have `receive` called with what one call gives a parameter. False if no edge leads there."""
        earlier: list[Tensor] = []

        def buffers() -> list[Tensor]:
            return [sampled(buffer, self.ledger.turn) for buffer in gradient_buffers(parameter)]

        def before() -> None:
            earlier[:] = buffers()

        def after(gradient: Tensor | None) -> None:
            now = buffers()
            pairs = zip(earlier if len(earlier) == len(now) else [0 * each for each in now], now, strict=True)
            changed = [(old, new) for old, new in pairs if not new.nan_to_num().equal(old.nan_to_num())]
            earlier.clear()
            receive(ParameterGradient(local_values(gradient), *(changed[0] if changed else (None, None))))

        return on_input_gradient(
            GradientDestination.of(parameter), nodes, self.guarded(name, after), self.guarded(name, before)
        )


@dataclass(frozen=True, eq=False)
class ParameterGradient:
    returned: Tensor | None
    """To autograd. It is a dummy if the call wrote the gradient to a buffer itself."""
    before: Tensor | None
    after: Tensor | None
    """Samples of that buffer."""


class Tap:
    """Checks the calls of one module during one step. Every method runs inside `ModelLedger.probing`."""

    counts_flops = False
    """Whether it adds its module's FLOPs to the ledger itself."""

    def __init__(self, step: Step, name: str) -> None:
        self.step, self.ledger, self.name = step, step.ledger, name

    def enter(self, call: ModuleCall) -> None:
        """Before the module's forward pass."""

    def leave(self, call: ModuleCall) -> None:
        """After it, if it returned."""

    def see(self, operator: OperatorCall, *, backward: bool) -> None:
        """After each operator of the module's own, if the tap is for compiled code."""

    def close(self) -> None:
        """After the step's last pass."""

    def judged(self, *, backward: bool) -> bool:
        """Whether this tap's checks covered the FP8 work of the module's forward, or backward, passes."""
        return False
