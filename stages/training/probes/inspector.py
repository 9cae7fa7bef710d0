"""Watching a model's linear layers at chosen steps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch import Tensor, nn

from fp8gate.kernels.backends import Backend, DelayedState
from fp8gate.stages.training.probes import delayed_scales
from fp8gate.stages.training.probes.capture import Call, Trace, capture
from fp8gate.stages.training.probes.gemm_check import gemms_of, read
from fp8gate.stages.training.probes.ledger import LEAST_GAIN, Ledger
from fp8gate.stages.training.probes.ledger import Problem as Problem


@dataclass(frozen=True, eq=False)
class Watched:
    """A layer's master parameters, and what the config says of it. None of this is taken from the converter."""

    weight: Tensor
    bias: Tensor | None
    fp8: bool
    shared: bool
    """Whether other modules add to the weight's gradient, so that its wgrad cannot be seen alone."""
    rounded: bool = True
    """False where FP32 stands in for BF16: in a model's own layers on a CPU, which has no autocast here."""


SaveEvidence = Callable[[str, Tensor, Tensor, Tensor, Mapping[str, Tensor]], str]
"""From a failing layer's name, input, weight, output gradient and delayed scales to a command that replays them."""


class Inspector(Ledger):
    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, Watched],
        backend: Backend | None,
        save: SaveEvidence | None = None,
    ) -> None:
        super().__init__({name: layer.fp8 for name, layer in layers.items()}, backend.recipe if backend else None)
        self.model, self.layers, self.backend, self.save = model, layers, backend, save

    @contextmanager
    def watch(self, step: int, sink: Callable[[int, Mapping[str, float]], None]) -> Iterator[None]:
        """Enter this around one forward and backward pass, before the weights are updated."""
        modules = {name: self.model.get_submodule(name) for name in self.layers}
        before = {name: delayed_scales.snapshot(self._state(module)) for name, module in modules.items()}
        with capture(modules, {name: layer.weight for name, layer in self.layers.items()}) as traces:
            yield
        metrics: dict[str, float] = {}
        for name in self.layers:
            seen = self._check_layer(step, name, traces.pop(name), before[name], self._state(modules[name]))
            metrics |= {f"layers/{name}/{key}": value for key, value in seen.items()}
        self.steps.append(step)
        sink(step, metrics)

    def _state(self, module: nn.Module) -> dict[str, DelayedState]:
        return self.backend.delayed_state(module) if self.backend else {}

    def _check_layer(
        self, step: int, name: str, trace: Trace, before: dict[str, DelayedState], after: dict[str, DelayedState]
    ) -> dict[str, float]:
        layer, calls = self.layers[name], trace.trained or trace.calls
        if not calls or not calls[-1].x.numel():
            if calls and not layer.shared and not any(call.x.numel() for call in calls):
                self.judge_idle(step, name, trace.dweight)
            return {}
        # Of a layer that is called several times, the last call is checked.
        call, weight = self._as_cast(calls[-1], layer), layer.weight.detach()
        alone = len(calls) == 1 and not layer.shared
        if call.dy is not None and layer.weight.requires_grad and trace.dweight is None:
            self.problems["masters"].append(Problem(step, name, "wgrad", "never reaches the weight that is trained"))
        scales = {role: each.scale for role, each in before.items()}

        def save() -> str:
            return self.save(name, call.x, weight, call.dy, scales) if self.save and call.dy is not None else ""

        metrics: dict[str, float] = {}
        for gemm in gemms_of(call, weight, layer.bias, trace.dweight if alone else None):
            reading = read(
                gemm,
                self.backend if layer.fp8 else None,
                scales,
                turn=len(self.steps),
                rounded=layer.rounded,
            )
            usual = reading.conforms and reading.gain >= LEAST_GAIN
            if not (usual or all(bool(each.isfinite().all()) for each in (gemm.a, gemm.b))):
                continue  # The cause lies upstream, and the stability stage reports the NaN.
            self.judge(step, name, gemm.name, reading, save)
            if layer.fp8:
                metrics |= {f"{gemm.name}/error": reading.error, f"{gemm.name}/gain": reading.gain, **reading.ranges}
        if layer.weight.requires_grad:
            self.judge_grid(step, name, metrics)
        if self.backend and layer.fp8 and len(calls) == 1:
            for role, tensor in {"input": call.x, "weight": weight, "gradient": call.dy}.items():
                if tensor is None or role not in before:
                    continue
                if text := delayed_scales.stale(role, tensor, before[role], after[role], self.backend.recipe):
                    self.problems["scales"].append(Problem(step, name, role, text))
        return metrics

    def _as_cast(self, call: Call, layer: Watched) -> Call:
        """The call with its input as the quantiser got it."""
        under_autocast = call.y is not None and call.y.dtype != call.x.dtype
        if layer.fp8 and self.backend and self.backend.rounds_input and under_autocast:
            return replace(call, x=call.x.bfloat16())
        return call
