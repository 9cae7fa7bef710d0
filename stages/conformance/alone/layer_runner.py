"""Running a script of steps through a layer, as a training loop would."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends.te_state import load_state
from fp8gate.stages.conformance.alone.layer_script import LayerCase, Step
from fp8gate.stages.conformance.alone.subjects import LayerSubject
from fp8gate.stages.conformance.sample_tensors import Handed


@dataclass(eq=False)
class Pass:
    """One step as the layer ran it."""

    number: int
    step: Step
    layer: nn.Module
    x: Handed
    dy: Handed
    y: Any = None
    results: dict[str, Any] = field(default_factory=dict)
    """By GEMM: whatever the layer gave, which should be a tensor."""
    overwritten: list[str] = field(default_factory=list)
    """The inputs that the layer wrote to."""


def activation_dtype(device: torch.device) -> torch.dtype:
    """A GPU trains under BF16 autocast. A CPU carries the same BF16 values in FP32."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


@contextmanager
def own_random_state(device: torch.device) -> Iterator[None]:
    """Building a layer draws from torch's global stream, which belongs to the caller."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield


def drive(subject: LayerSubject, case: LayerCase) -> Iterator[Pass]:
    _, inputs, outputs = case.steps[0].shape
    layer, loaded = subject.build(inputs, outputs) if not case.is_biased else _with_bias(subject, case.steps[-1]), None
    waiting: list[Pass] = []
    script = (step for _ in range(case.rounds) for step in case.steps for _ in range(step.times))
    for number, step in enumerate(script, start=1):
        if step.action == "resume":
            state, layer = copy.deepcopy(layer.state_dict()), subject.build(inputs, outputs)
            load_state(layer, state)
        weight = _weight(layer)
        # Unchanged weights are left alone, so that a layer's cache of them is used.
        if not waiting and (loaded is None or not torch.equal(loaded, step.weight)):
            with torch.no_grad():
                (weight.data if step.action == "write_data" else weight).copy_(step.weight)
            loaded = step.weight
        weight.grad = None
        if case.is_biased:
            layer.get_parameter("bias").grad = None
        waiting.append(_forward(subject, layer, number, step, case.layout))
        if step.action != "overlap":
            for each in waiting:
                _backward(each)
            yield from waiting
            waiting = []


def _with_bias(subject: LayerSubject, step: Step) -> nn.Module:
    layer = subject.build(*step.shape[1:], bias=True)
    if not (isinstance(bias := getattr(layer, "bias", None), Tensor) and bias.shape == step.bias.shape):
        raise NotImplementedError("the layer has no bias[out_features]")
    with torch.no_grad():
        bias.copy_(step.bias)
    return layer


def _forward(subject: LayerSubject, layer: nn.Module, number: int, step: Step, layout: str) -> Pass:
    device, training = subject.device, step.action != "evaluate"
    dtype = torch.bfloat16 if _weight(layer).dtype == torch.bfloat16 else activation_dtype(device)
    x, dy = (Handed(each.to(dtype), layout, device) for each in (step.x, step.dy))
    x.tensor.requires_grad_(training and step.action != "frozen_input")
    _weight(layer).requires_grad_(step.action != "frozen_weight")
    layer.train(training)
    with ExitStack() as contexts:
        contexts.enter_context(torch.set_grad_enabled(training))
        if not training:
            contexts.enter_context(subject.evaluating([layer]))
        contexts.enter_context(torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"))
        contexts.enter_context(subject.autocast())
        if step.action == "recompute":
            y = subject.recompute(layer, x.tensor)
        else:
            y = layer(x.tensor.unflatten(0, (2, -1)) if step.action == "batched" else x.tensor)
    return Pass(number, step, layer, x, dy, y)


def _backward(run: Pass) -> None:
    weight, y, dy = _weight(run.layer), run.y, run.dy.tensor
    dy = dy.unflatten(0, (2, -1)) if run.step.action == "batched" else dy
    if not (isinstance(y, Tensor) and y.shape == dy.shape):
        run.results["fprop"] = y
        return
    run.results["fprop"] = y.detach().flatten(0, -2).clone()
    if run.step.action != "evaluate":
        if weight.grad is not None and weight.grad.dtype != torch.float32:
            weight.grad = None  # A narrower sum of two gradients cannot be taken apart again.
        before = None if weight.grad is None else weight.grad.double()
        if y.requires_grad:
            y.backward(dy.to(y.dtype))
        if run.step.action != "frozen_input":
            run.results["dgrad"] = run.x.tensor.grad
        if run.step.action != "frozen_weight":
            total = weight.grad
            run.results["wgrad"] = None if total is None else total.clone() if before is None else total - before
    now, wanted = weight.detach().cpu(), run.step.weight.to(weight.dtype)
    same_weights = torch.equal(now, wanted) or bool(((now == wanted) | (now.isnan() & wanted.isnan())).all())
    intact = {"input": run.x.intact, "master weights": same_weights, "output gradient": run.dy.intact}
    run.overwritten = [name for name, kept in intact.items() if not kept]


def _weight(layer: nn.Module) -> Tensor:
    weight = layer.weight
    if not isinstance(weight, Tensor):
        raise TypeError(f"the layer's weight is a {type(weight).__name__}, not a tensor")
    return weight
