"""A backend's grouped GEMM: each expert must be what a lone layer on its rows would be."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8gate.kernels.backends import Backend
from fp8gate.kernels.backends.te_state import load_state
from fp8gate.kernels.grouped import Experts, offsets_of
from fp8gate.stages.conformance.alone.fused_check import check_fused
from fp8gate.stages.conformance.alone.layer_cases import LONG_K, TILE
from fp8gate.stages.conformance.alone.layer_check import judge_passes
from fp8gate.stages.conformance.alone.layer_runner import Pass, activation_dtype, own_random_state
from fp8gate.stages.conformance.alone.layer_script import LayerCase, Step, settled
from fp8gate.stages.conformance.alone.subjects import layer_of_backend
from fp8gate.stages.conformance.case_results import CaseResult, guarded, summarise
from fp8gate.stages.conformance.sample_tensors import Handed, draw, in_bf16, round_up, stream
from fp8gate.validation.findings import Finding

CHECK = "grouped"
CLAIMS = {CHECK: "Each expert's three GEMMs are within their bounds, on uneven, tiny and empty groups"}
ROUNDS = 25
"""Of two steps of four experts: 200 of each GEMM, as many as a lone layer repeats and more."""


@dataclass(frozen=True)
class Script:
    """The life of one new group of experts."""

    name: str
    sizes: tuple[tuple[int, ...], ...]
    """By step, the rows of each expert."""
    actions: tuple[str, ...] = ()
    """By step; `train` if there are none."""
    widths: tuple[int, int] = (2 * TILE, TILE)
    data: str = "varied"
    rounds: int = 1
    nan_in: int | None = None
    """The expert whose first and last row of the last step hold a NaN. Its neighbours must not notice."""


def scripts(seed: int) -> Iterator[Script]:
    # Most open with full groups, which prime delayed scaling and leave buffers that a later step might fail to clear.
    full, uneven, square = (TILE,) * 4, (300, 17, 129, 66), (TILE, TILE)
    yield Script("uneven groups", (full, uneven, (127, 256, 33, 95)))
    yield Script("tiny groups", (full, (1, 2, 3, 5), (15, 1, 200, 1)), widths=(TILE, 2 * TILE))
    yield Script("empty groups", (full, (0, 200, 0, 56), (130, 0, 126, 0), (0, 0, 0, 257), (3, 0, 0, 0), uneven))
    yield Script("no tokens", (full, (0, 0, 0, 0), uneven), widths=square)
    yield Script("one expert", ((TILE,), (77,)), widths=square)
    drawn = torch.randn(2, 19, generator=stream(seed, "sizes")).mul(2).exp().mul(8).clamp(max=300).int().tolist()
    yield Script("many experts", tuple(map(tuple, drawn)), widths=square)
    yield Script("a long group", ((LONG_K + 5, 40),) * 2, widths=square, data="positive")
    actions = ("train", "evaluate", "train", "resume", "recompute", "frozen_input", "frozen_weight", "train")
    yield Script("the experts' life", ((70, 9, 40), *[(9, 0, 150), (40, 31, 0)] * 3, (5, 6, 7)), actions, square)
    yield Script("a NaN in one expert", ((TILE,) * 3, (37, 50, 21)), widths=square, nan_in=1)
    yield Script("repeated calls", ((40, 3, 0, 130), (0, 129, 17, 8)), widths=square, rounds=ROUNDS)


def check_grouped(backend: Backend, *, seed: int = 0) -> list[Finding]:
    outcomes: list[CaseResult] = []
    with own_random_state(backend.device):
        for script in scripts(seed):
            outcomes += guarded(_run(backend, script, seed), script.name, "core")
    return summarise(backend.recipe.name, CLAIMS, outcomes) + check_fused(backend, experts=True, seed=seed)


def _run(backend: Backend, script: Script, seed: int) -> Iterator[list[CaseResult]]:
    subject = layer_of_backend(backend)
    cases = [_case(backend, script, expert, seed) for expert in range(len(script.sizes[0]))]
    copies = itertools.tee(_drive(backend, cases), len(cases))

    def of_expert(expert: int) -> Iterator[list[CaseResult]]:
        return judge_passes(subject, cases[expert], (passes[expert] for passes in copies[expert]))

    for by_expert in zip(*map(of_expert, range(len(cases))), strict=True):
        yield [replace(each, check=CHECK, case=script.name) for outcomes in by_expert for each in outcomes]


def _case(backend: Backend, script: Script, expert: int, seed: int) -> LayerCase:
    """What one expert sees. Neighbours' magnitudes differ by no power of two, so a shared scale rounds differently."""
    name = f"{script.name}, expert {expert}"
    random, size = stream(seed, name), (1, 37, 0.043)[expert % 3]
    inputs, outputs = (round_up(side, backend.multiple) for side in script.widths)
    steps = []
    for sizes, action in zip(script.sizes, script.actions or itertools.repeat("train"), strict=False):
        shapes = ((sizes[expert], inputs), (outputs, inputs), (sizes[expert], outputs))
        x, weight, dy = (
            in_bf16(draw(script.data, max(rows, 1), columns, random)[:rows] * size * 2.0**exponent)
            for (rows, columns), exponent in zip(shapes, (0, -4, -12), strict=True)
        )
        steps.append(Step(x, weight, dy, action, f"among groups of {list(sizes)} rows"))
    if script.nan_in == expert:
        steps[-1].x[[0, -1], 5] = steps[-1].dy[[0, -1], 3] = math.nan
    check = "non-finite" if script.nan_in == expert else "life" if script.rounds == 1 else "repeats"
    return settled(LayerCase(name, tuple(steps), check=check, rounds=script.rounds), backend.recipe)


def _drive(backend: Backend, cases: Sequence[LayerCase]) -> Iterator[list[Pass]]:
    """For each step, every expert's part of it."""
    _, inputs, outputs = cases[0].steps[0].shape

    def build() -> Experts:
        return backend.experts(Experts.of(len(cases), inputs, outputs, backend.device))

    experts = build()
    script = list(zip(*(case.steps for case in cases), strict=True)) * cases[0].rounds
    for number, steps in enumerate(script, start=1):
        if steps[0].action == "resume":
            state, experts = copy.deepcopy(experts.state_dict()), build()
            load_state(experts, state)
        yield _step(backend, experts, number, steps)


def _step(backend: Backend, experts: Experts, number: int, steps: Sequence[Step]) -> list[Pass]:
    device, action, sizes = backend.device, steps[0].action, [len(step.x) for step in steps]
    training, weights = action != "evaluate", [layer.get_parameter("weight") for layer in experts]
    x, dy = (
        Handed(torch.cat(parts).to(activation_dtype(device)), "contiguous", device)
        for parts in ([step.x for step in steps], [step.dy for step in steps])
    )
    x.tensor.requires_grad_(training and action != "frozen_input")
    for weight, step in zip(weights, steps, strict=True):
        with torch.no_grad():
            weight.copy_(step.weight)
        weight.requires_grad_(action != "frozen_weight").grad = None
    experts.train(training)
    with (
        torch.set_grad_enabled(training),
        nullcontext() if training else backend.evaluating(experts),
        torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"),
        backend.autocast(),
    ):
        arguments = x.tensor, offsets_of(sizes, device)
        y = backend.checkpoint(experts, *arguments) if action == "recompute" else experts(*arguments)
    results: dict[str, Sequence[Tensor | None]] = {"fprop": y.detach().clone().split(sizes)}
    if training:
        y.backward(dy.tensor.to(y.dtype))
        if action != "frozen_input":
            results["dgrad"] = [None] * len(sizes) if x.tensor.grad is None else x.tensor.grad.split(sizes)
        if action != "frozen_weight":
            results["wgrad"] = [None if each.grad is None else each.grad.clone() for each in weights]
    passes = []
    for index, (layer, step) in enumerate(zip(experts, steps, strict=True)):
        same_weights = torch.equal(weights[index].detach().cpu(), step.weight)
        intact = {"input": x.intact, "master weights": same_weights, "output gradient": dy.intact}
        own = {gemm: parts[index] for gemm, parts in results.items()}
        passes.append(Pass(number, step, layer, x, dy, y, own, [name for name, kept in intact.items() if not kept]))
    return passes
