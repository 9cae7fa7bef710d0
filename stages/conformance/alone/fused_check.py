"""The fused MLP and the fused layer of experts, which skip the calls at which probes watch a layer.

Watched layers are called step by step instead. So the fused path must give the bits of those steps, and what lies
between the layers must be right.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels import expert_mlp, swiglu
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.backends.native import Native
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.routing import Routes, routes_of
from fp8gate.stages.conformance.alone.layer_runner import own_random_state
from fp8gate.stages.conformance.case_results import CaseResult, guarded, summarise
from fp8gate.stages.conformance.sample_tensors import stream
from fp8gate.validation.findings import Finding, Status

CLAIMS = {
    "fused-mlp": "The fused MLP gives the bits of its layers called one by one, with an exact SwiGLU between them",
    "fused-experts": "The fused experts give the bits of their layers called one by one, with exact routing and SwiGLU",
}
ROUNDING = 2**-8
"""Of an element: half a unit in BF16's last place."""
CANCELLATION = 2**-16
"""Of its row's largest element: FP32 sums and the fast exponential give under a tenth of this."""
MAGNITUDES = (1.0, 0.3, 5.0, math.nan)
"""Of the input at each step, so that delayed scales lag and then saturate. The last step holds one NaN."""


@dataclass(frozen=True)
class Case:
    tokens: int
    width: int
    ffn_width: int
    experts: int = 0
    top_k: int = 0

    def __str__(self) -> str:
        experts = f", {self.top_k} of {self.experts} experts" if self.experts else ""
        return f"{self.tokens} tokens, widths {self.width} and {self.ffn_width}{experts}"


MLPS = (Case(128, 128, 128), Case(1152, 384, 640))
MIXTURES = (Case(3, 128, 128, 5, 1), Case(333, 384, 256, 6, 3), Case(700, 128, 384, 12, 8))


def check_fused(backend: Backend, *, experts: bool, seed: int = 0) -> list[Finding]:
    """No finding for a backend or recipe that has no such fused path."""
    if not isinstance(backend, Native):
        return []
    check, cases = ("fused-experts", MIXTURES) if experts else ("fused-mlp", MLPS)
    fuses: Callable[..., bool] = expert_mlp.fuses if experts else swiglu.fuses
    outcomes: list[CaseResult] = []
    with own_random_state(backend.device):
        if not fuses(*_layers(backend, _masters(cases[0], backend.device, seed))):
            return []
        for case in cases:
            outcomes += guarded(_run(backend, case, check, seed), str(case), "core")
    return summarise(backend.recipe.name, {check: CLAIMS[check]}, outcomes)


def _masters(case: Case, device: torch.device, seed: int) -> list[nn.Module]:
    random, masters = stream(seed, f"weights of {case}"), list[nn.Module]()
    for inputs, outputs in ((case.width, 2 * case.ffn_width), (case.ffn_width, case.width)):
        experts = Experts.of(case.experts or 1, inputs, outputs, device)
        for number, weight in enumerate(experts.parameters()):
            weight.data.copy_(torch.randn(outputs, inputs, generator=random) * (1 + number % 3 * 0.7) / inputs**0.5)
        masters.append(experts if case.experts else experts[0])
    return masters


def _layers(backend: Backend, masters: Sequence[Any]) -> nn.ModuleList:
    return nn.ModuleList((backend.experts if isinstance(own, Experts) else backend.linear)(own) for own in masters)


def _run(backend: Backend, case: Case, check: str, seed: int) -> Iterator[list[CaseResult]]:
    device, random = backend.device, stream(seed, str(case))
    masters = _masters(case, device, seed)
    fused, watched, as_shard = (_layers(backend, masters) for _ in range(3))
    between: list[Tensor] = []
    for layer in watched:
        layer.register_forward_hook(lambda _, inputs, output: between.extend((inputs[0], output)))
    for step, magnitude in enumerate(MAGNITUDES, start=1):
        x, dy = torch.randn(2, case.tokens, case.width, generator=random).bfloat16().to(device)
        x[slice(None) if math.isfinite(magnitude) else (-1, 5)] *= magnitude
        inputs, routes = {"input": x.requires_grad_()}, None
        if case.experts:
            # The first experts are the busiest, and the last gets no token.
            odds = torch.arange(case.experts - 1.0, 0, -1).square().expand(case.tokens, -1)
            routes = routes_of(torch.multinomial(odds, case.top_k, generator=random).to(device), case.experts)
            inputs["gates"] = torch.rand(case.tokens, case.top_k, generator=random).to(device).requires_grad_()
        between.clear()
        got, _ = _step(fused, inputs, routes, dy, [])
        expected, gradients = _step(watched, inputs, routes, dy, between)
        problems = [f"the {name} differs from that of the layers called one by one" for name in _unlike(got, expected)]
        if routes is not None:
            got, _ = _step(as_shard, inputs, routes, dy, [], _as_a_shard)
            problems += [
                f"the {name} of SwigluExperts differs from that of its layers" for name in _unlike(got, expected)
            ]
        if math.isfinite(magnitude):
            wrong = _inexact(inputs, routes, dy, expected, between, gradients)
            problems += [f"the {name} is beyond its rounding" for name in wrong]
        failures = [CaseResult(check, str(case), Status.FAIL, f"{case}, step {step}: {text}") for text in problems]
        yield failures[:1] or [CaseResult(check, str(case))]


def _as_a_shard(x: Tensor, routes: Routes, gates: Tensor, gate_up: Experts, down: Experts) -> Tensor:
    """The parts that `ShardedExperts` puts on either side of its exchange."""
    rows = expert_mlp.SwigluExperts(gate_up, down)(expert_mlp.dispatch(x, routes, gather=True), routes.offsets)
    return expert_mlp.combine(rows, routes, gates)


def _step(
    layers: Any,
    inputs: dict[str, Tensor],
    routes: Routes | None,
    dy: Tensor,
    between: list[Tensor],
    mixture: Callable[..., Tensor] | None = None,
) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
    """Every result by name, and the gradients of the tensors that the pass adds to `between`."""
    if routes is None:
        y = swiglu.swiglu_mlp(inputs["input"], *layers)
    else:
        y = (mixture or expert_mlp.expert_mlp)(inputs["input"], routes, inputs["gates"], *layers)
    leaves = inputs | dict(layers.named_parameters())
    gradients = torch.autograd.grad(y, [*leaves.values(), *between], dy.to(y.dtype))
    results = {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=False)}
    states = {f"state {name}": state for name, state in layers.named_buffers()}
    return {"output": y.detach()} | results | states, gradients[len(leaves) :]


def _unlike(got: dict[str, Tensor], expected: dict[str, Tensor]) -> list[str]:
    return [name for name in expected if not torch.allclose(got[name], expected[name], 0, 0, equal_nan=True)]


def _inexact(
    inputs: dict[str, Tensor],
    routes: Routes | None,
    dy: Tensor,
    results: dict[str, Tensor],
    between: Sequence[Tensor],
    gradients: Sequence[Tensor],
) -> Iterator[str]:
    """The steps between the layers whose result or gradient is not that of plain torch in float64."""

    def activation(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return nn.functional.silu(gate) * up

    (rows, both, hidden, returned), (drows, dboth, dhidden, dreturned) = between, gradients
    steps: dict[str, tuple[Any, ...]] = {"activation": (activation, [both], dhidden, [hidden, dboth])}
    if routes is not None:
        steps["dispatch"] = (routes.dispatch, [inputs["input"]], drows, [rows, results["gradient of input"]])
        combined = [results["output"], dreturned, results["gradient of gates"]]
        steps["weighted sum"] = (routes.combine, [returned, inputs["gates"]], dy, combined)
    for name, (function, arguments, gradient, got) in steps.items():
        wide = [argument.detach().double().requires_grad_() for argument in arguments]
        result = function(*wide)
        exact = [result.detach(), *torch.autograd.grad(result, wide, gradient.double())]
        for number, (ours, right) in enumerate(zip(got, exact, strict=True)):
            bound = ROUNDING * right.abs() + CANCELLATION * right.abs().amax(dim=-1, keepdim=True)
            if not ((ours.detach() - right).abs() <= bound).all():
                yield f"gradient of the {name}" if number else name
