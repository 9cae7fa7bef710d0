"""Checking a compiled module. Hooks inside it would change its code, so it is checked from outside, in two ways.

Its GEMMs are judged as they run. And once its backward pass is done, a copy of it runs eagerly on the same input and
gradient, under all the other taps; the compiled outputs and gradients must agree with the copy's.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule

from fp8gate.kernels.bounds import BF16_ROUNDING
from fp8gate.stages.training.probes.autograd_graph import (
    GradientDestination,
    ModuleCall,
    after_backward,
    leaves_of,
    on_input_gradient,
    on_output_gradient,
)
from fp8gate.stages.training.probes.flops import flops_of
from fp8gate.stages.training.probes.gemm_check import error_and_gain
from fp8gate.stages.training.probes.operators import OperatorCall
from fp8gate.stages.training.probes.replay import Twin
from fp8gate.stages.training.probes.taps import declared_recipe
from fp8gate.stages.training.probes.taps.compiled_gemms import CHECK, CompiledGemms, product_of
from fp8gate.stages.training.probes.taps.declared_recipe import Declared, is_plain_layer, te_kind
from fp8gate.stages.training.probes.taps.tap import Step, Tap
from fp8gate.stages.training.probes.tensors import Unprobed, all_finite, extremes, local_values, sampled, tensors_in

SAME = 0.01
"""Relative RMS: a difference that needs no explanation, since fused kernels round in other places."""
NOISE_ALLOWANCE = 4.0
"""Times the difference between two eager runs, one of which is disturbed by as much as the compiler's rounding."""
FP32_DISTURBANCE = 1e-4
"""Relative, where the forward passes agree this closely. Otherwise it is two roundings to BF16."""

Probe = Callable[[nn.Module], AbstractContextManager[Step]]
"""Puts a copy of the module under the eager taps."""


def is_compiled_module(module: nn.Module) -> bool:
    if isinstance(module, OptimizedModule) or module._compiled_call_impl is not None:
        return True
    return hasattr(module.forward, "get_compiler_config") and not getattr(module.forward, "_torchdynamo_disable", False)


@dataclass(eq=False)
class _Results:
    """Samples of what one run gave, by name. A tensor that is not finite anywhere has a sample of NaN."""

    values: dict[str, Tensor] = field(default_factory=dict)
    is_random: bool = False
    has_side_outputs: bool = False
    from_layers_alone: set[str] = field(default_factory=set)

    def add(self, name: str, turn: int, tensor: Tensor | None) -> None:
        if (own := local_values(tensor)) is not None:
            some, (least, largest) = sampled(own, turn).cpu(), extremes(own).tolist()
            # Masked logits are minus infinity by right.
            finite = largest < math.inf and (least > -math.inf or name.startswith("output"))
            some = some.nan_to_num(neginf=0.0) if finite else some * torch.nan
            self.values[name] = self.values[name] + some if name in self.values else some


class CompiledTap(Tap):
    counts_flops = True

    def __init__(self, step: Step, name: str, modules: Mapping[str, nn.Module], probe: Probe) -> None:
        super().__init__(step, name)
        self.modules, self.probe = modules, probe
        self.replays, self.refusal = 0, ""
        self.running: _Call | None = None
        """The call whose forward or backward pass is under way."""
        self._holds_te = any(map(te_kind, modules.values()))
        self._flops: Counter[str] = Counter()
        self._untrained: _Call | None = None
        self.awaits_backward = False

    def enter(self, call: ModuleCall) -> None:
        layers = {
            name: (layer, self._declared(name, layer))
            for name, layer in self.modules.items()
            if is_plain_layer(layer) and isinstance(layer._parameters.get("weight"), Tensor)
        }
        # Another forward pass would reach Transformer Engine's amaxes. Its modules are probed as they run.
        twin = None if self._holds_te else Twin(call)
        call.kept = self.running = _Call(self, call, CompiledGemms(self.ledger, layers), twin)

    def leave(self, call: ModuleCall) -> None:
        if not call.kept.follow(call) and not self.replays:
            self._untrained = call.kept

    def see(self, operator: OperatorCall, *, backward: bool) -> None:
        product = product_of(operator)
        layer = self.running.gemms.see(product, backward=backward) if product and self.running else None
        if not self.step.in_backward():
            self._flops[layer or ""] += flops_of(operator.name, operator.args, operator.result)

    def close(self) -> None:
        if self._untrained and not (self.replays or self.awaits_backward):
            self._untrained.finish()
        if not self.replays:
            self.ledger.flops.update(self._flops)
        if self._holds_te:
            self.ledger.doubts[CHECK][self.name] = (
                "it holds Transformer Engine's modules, so only its GEMMs are checked"
            )
        elif self.running and (self.refusal or not self.replays):
            why = self.refusal or "no backward pass went through it"
            self.ledger.not_judged(self.name, f"compiled code, which may hide FP8, could not be run eagerly: {why}")
        self.running = self._untrained = None

    def judged(self, *, backward: bool) -> bool:
        return bool(self.replays)

    def _declared(self, name: str, layer: Any) -> Declared | None:
        ledger, named, device = self.ledger, self.ledger.expectation.layers, layer.weight.device
        if ledger.warming_up:
            return None
        try:
            own = named.get(name) if named is not None else declared_recipe.of_layer(layer, device)
        except Unprobed:
            return None
        if own or not (ledger.recipe and ledger.is_wanted(name)) or ledger.recipe.history:
            return own
        return declared_recipe.assumed(ledger.recipe, device)


class _Call:
    def __init__(self, tap: CompiledTap, call: ModuleCall, gemms: CompiledGemms, twin: Twin | None) -> None:
        self.tap, self.ledger, self.gemms, self.twin = tap, tap.ledger, gemms, twin
        inputs = [each for each in tensors_in((call.args, call.kwargs)) if each.requires_grad]
        self._sources = [(id(each), GradientDestination.of(each)) for each in inputs]
        self._names = {id(each): f"input {index}" if index else "input" for index, each in enumerate(inputs)}
        self._real, self._by_id = _Results(), _Results()
        self._dys: list[Tensor | None] = []
        self._awaited: set[int] = set()
        self._begun = self._finished = False

    def follow(self, call: ModuleCall) -> bool:
        """False if no backward pass can come."""
        step, name, outputs = self.tap.step, self.tap.name, _floats(call.output)
        self._dys, hooked = [None] * len(outputs), False
        for index, output in enumerate(outputs):
            self._real.add(f"output {index}" if index else "output", self.ledger.turn, output)
            if output.requires_grad and not any(output is other for other in outputs[:index]):
                hooked |= on_output_gradient(output, call.nodes, step.guarded(name, functools.partial(self._dy, index)))
        sources, self._sources = self._sources, []
        leaves = [leaf for leaf in leaves_of(call.nodes) if id(leaf) not in self._names]
        self._awaited = {id(leaf) for leaf in leaves} or {key for key, _ in sources}
        for key, source in (*sources, *((id(leaf), GradientDestination.of(leaf)) for leaf in leaves)):
            on_input_gradient(source, call.nodes, step.guarded(name, functools.partial(self._gradient, key)))
        return hooked

    def _dy(self, index: int, dy: Tensor) -> None:
        self.tap.running, self.tap.awaits_backward = self, True
        if not self._finished:
            # Compiled code may reuse the memory of a gradient that it is given.
            self._dys[index] = dy.detach().clone()
            if not self._begun:
                self._begun = True
                after_backward(self.tap.step.guarded(self.tap.name, self.finish))

    def _gradient(self, key: int, gradient: Tensor | None) -> None:
        self._by_id.add(str(key), self.ledger.turn, gradient)
        self._awaited.discard(key)
        if self._begun and not self._awaited:
            self.finish()

    def finish(self) -> None:
        if self._finished:
            return
        self._finished, step = True, self.tap.step
        paused, step.paused, eager = step.paused, True, None
        try:
            if self.twin:
                self.twin.take_present_weights()
                self.twin.require_unchanged()
                for module_name, module in self.tap.modules.items():
                    for key, parameter in module.named_parameters(recurse=False):
                        self._names.setdefault(id(parameter), f"{module_name}.{key}".removeprefix("model."))
                self._real.values |= {
                    self._names[int(k)]: v for k, v in self._by_id.values.items() if int(k) in self._names
                }
                eager = self._run(self.twin, probed=True)
                self.tap.replays += 1
            self.gemms.finish()
            if eager and self.twin:
                self._compare(self.twin, eager)
        except Exception as why:  # The user's code may refuse to run on a copy in any way.
            reason = str(why) if isinstance(why, Unprobed) else f"{type(why).__name__}: {why}".partition("\n")[0]
            self.tap.refusal = reason
            if eager is None:
                self.gemms.finish()
        finally:
            step.paused, self.twin, self._dys = paused, None, []

    def _run(self, twin: Twin, *, probed: bool, disturbance: float = 0.0) -> _Results:
        fresh, results, turn = twin.again(None), _Results(), self.ledger.turn
        trained = {
            name: copy
            for key, name in self._names.items()
            if key in twin.tensors and (copy := fresh.tensors[id(twin.tensors[key])]).requires_grad
        }

        def take(name: str, leaf: Tensor) -> None:
            with self.ledger.probing(name):
                results.add(name, turn, leaf.grad)
            leaf.grad = None

        with ExitStack() as contexts:
            isolation = contexts.enter_context(fresh.running())
            inner = contexts.enter_context(self.tap.probe(fresh.module) if probed else nullcontext())
            for name, leaf in trained.items():
                leaf.register_post_accumulate_grad_hook(functools.partial(take, name))
            for layer in filter(is_plain_layer, fresh.module.modules()) if disturbance else ():
                layer.register_forward_hook(functools.partial(_disturbed, disturbance))
            with torch.set_grad_enabled(self._begun), fresh.autocast():
                outputs = _floats(fresh.module(*fresh.args, **fresh.kwargs))
            with self.ledger.probing(self.tap.name):
                for index, output in enumerate(outputs):
                    results.add(f"output {index}" if index else "output", turn, output)
            pairs = [(y, dy.to(y.dtype)) for y, dy in zip(outputs, self._dys, strict=True) if dy is not None]
            if pairs:
                if inner:
                    with self.ledger.probing(self.tap.name):
                        inner.dependence.differentiate(y for y, _ in pairs)
                fresh.backward([y for y, _ in pairs], [dy.clone() for _, dy in pairs])
            for name, leaf in trained.items() if inner else ():
                assert inner
                total = inner.sums.totals.get(id(leaf))
                if total and total.from_layers is not None and error_and_gain(total.due, total.from_layers)[0] <= SAME:
                    results.from_layers_alone.add(name)
        results.is_random = isolation.drew_random_numbers
        results.has_side_outputs = twin.lost_hooks or isolation.wrote_globals or fresh.keeps_results()
        return results

    def _compare(self, twin: Twin, eager: _Results) -> None:
        ledger, real = self.ledger, self._real.values
        for layer, wgrad in self.gemms.wgrads.items():
            arrived = real.get(key := f"{layer}.weight".removeprefix("model."))
            if arrived is not None and key in eager.from_layers_alone and all_finite(wgrad):
                error, gain = error_and_gain(arrived, wgrad)
                text = f"in compiled code, is not what its GEMM gave (error {error:.2g}, gain {gain:.3g})"
                ledger.note(CHECK, layer, "wgrad", None if error <= 2 * SAME else text)
        if not all(all_finite(each) for each in eager.values.values()):
            return  # The trainer will skip this step, or its weights will show it.
        due = {name: each for name, each in eager.values.items() if name in real or not name.startswith("input")}
        got = {name: real.get(name, torch.zeros_like(each)) for name, each in due.items()}
        errors = {name: error_and_gain(got[name], due[name])[0] for name in due}
        forward = max((error for name, error in errors.items() if name.startswith("output")), default=0.0)
        differing = [name for name, error in errors.items() if not error <= SAME]
        if eager.is_random and not forward <= FP32_DISTURBANCE and all_finite(*got.values()):
            ledger.doubts[CHECK][self.tap.name] = "it draws random numbers of its own, so only its GEMMs are checked"
            return
        if differing:
            disturbance = FP32_DISTURBANCE if forward <= FP32_DISTURBANCE and self._in_fp32() else 2 * BF16_ROUNDING
            disturbed = self._run(twin, probed=False, disturbance=disturbance).values
            problems = {name: _beyond_noise(got[name], due[name], disturbed.get(name, due[name])) for name in differing}
            # The outputs first, and then the gradients in the order in which they arose.
            for name, problem in problems.items():
                if (
                    problem
                    and all_finite(got[name])
                    and (twin.lost_hooks or (eager.has_side_outputs and not name.startswith("output")))
                ):
                    ledger.doubts[CHECK][self.tap.name] = (
                        "it has hooks or further results, so only its GEMMs are checked"
                    )
                    return
                place, _, part = name.rpartition(".")
                part = part if name.startswith("output") else f"{part} gradient"
                ledger.note(CHECK, place or self.tap.name, part, problem)
        ledger.passed[CHECK].update(f"{self.tap.name} {name}" for name in due if not name.startswith("output"))

    def _in_fp32(self) -> bool:
        assert self.twin
        narrow = any(each.element_size() < 4 and each.is_floating_point() for each in self.twin.tensors.values())
        return not (narrow or self.twin.autocast_dtypes)


def _floats(output: object) -> list[Tensor]:
    return [each for each in tensors_in(output) if each.is_floating_point()]


def _disturbed(size: float, _: nn.Module, inputs: object, y: object) -> object:
    """The factor disturbs the gradient too. It takes no random numbers, which dropout needs as they were."""
    if not isinstance(y, Tensor):
        return y
    return y * (1 + size * torch.arange(y.numel(), device=y.device).mul(2.399963).sin().view(y.shape) * 2**0.5).to(
        y.dtype
    )


def _beyond_noise(got: Tensor, due: Tensor, disturbed: Tensor) -> str | None:
    if not all_finite(got):
        return "is not finite in compiled code, though it is in an eager run"
    (error, gain), (noise, _) = error_and_gain(got, due), error_and_gain(disturbed, due)
    limit = 2 * SAME + NOISE_ALLOWANCE * noise
    # Noise shortens a projection by about its square, and moves it by a part of itself that is larger for few values.
    across = max(error**2 - (gain - 1) ** 2, 0.0) ** 0.5
    shift = SAME + 2 * noise**2 + max(across, noise) * (0.5 if got.numel() >= 32 else NOISE_ALLOWANCE)
    if not (error > limit or abs(gain - 1) > shift):
        return None
    return (
        f"differs from the eager run's in compiled code: error {error:.2g} (limit {limit:.2g}), "
        f"gain {gain:.3f} (limit {shift:.2g} off)"
    )
