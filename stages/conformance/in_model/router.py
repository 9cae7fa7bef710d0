"""Inside the model: each token must reach the experts that an exact router chooses, and get their results back."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, distributed, nn

from fp8gate.stages.conformance.case_results import CaseResult, summarise
from fp8gate.stages.training.models.moe import Mixture, RouterChoice
from fp8gate.stages.training.models.sharded_moe import ShardedMixture
from fp8gate.validation.findings import Finding, Status

CLAIMS = {
    "router": "The router computes in FP32",
    "routing": "Every token reaches the experts that it chose, and gets their weighted results back",
}
FP32_ERROR = 1e-5
"""Relative RMS, of logits or a short sum. FP32 gives under 1e-6."""
TF32_ERROR = 1e-3
"""The same. TF32 operands give 3e-4, and BF16 operands 2e-3."""

Seen = dict[str, tuple[tuple[Tensor, ...], Any]]
"""By part of a mixture, its arguments and its result."""


def check_mixtures(model: nn.Module, forward: Callable[[], object], subject: str) -> list[Finding]:
    """`forward` is one pass of the model. A model without fp8gate's own mixtures gets no finding."""
    mixtures = {name: module for name, module in model.named_modules() if isinstance(module, Mixture)}
    if not mixtures:
        return []
    seen: dict[str, Seen] = {name: {} for name in mixtures}

    def keep(parts: Seen, part: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        parts[part] = inputs, output

    with ExitStack() as hooks:
        for name, mixture in mixtures.items():
            for part in ("", "router", "gate_up", "down"):
                hook = functools.partial(keep, seen[name], part)
                hooks.enter_context(mixture.get_submodule(part).register_forward_hook(hook))
        forward()
    with torch.no_grad():
        outcomes = [each for name, mixture in mixtures.items() for each in _judge(name, mixture, seen[name])]
    return summarise(subject, CLAIMS, outcomes)


def _judge(name: str, mixture: Mixture, seen: Seen) -> Iterator[CaseResult]:
    (x,), (y, _) = seen[""]
    x, y, choice = x.flatten(0, 1), y.flatten(0, 1), RouterChoice(*(each.flatten(0, 1) for each in seen["router"][1]))
    yield _judge_router(name, x.double() @ mixture.router.weight.double().T, choice)
    (rows, offsets), results = seen["gate_up"][0], seen["down"][1]
    sizes = offsets.diff(prepend=offsets.new_zeros(1))
    if isinstance(mixture, ShardedMixture):
        # Rank after rank, the tokens and the experts stand as they would on one rank.
        x, y, rows, sizes, results = map(_of_all_ranks, (x, y, rows, sizes, results))
        choice = RouterChoice(*map(_of_all_ranks, choice))
    problem = _misrouted(x, y, choice, rows, sizes.tolist(), results=results)
    yield CaseResult("routing", name, Status.FAIL, f"{name}: {problem}") if problem else CaseResult("routing", name)


def _of_all_ranks(own: Tensor) -> Tensor:
    parts = [own] * distributed.get_world_size()
    distributed.all_gather_object(parts, own.cpu())
    return torch.cat(parts)


def _judge_router(name: str, exact: Tensor, choice: RouterChoice) -> CaseResult:
    """A softmax keeps its logits but for a constant."""
    got, exact = (each - each.mean(1, keepdim=True) for each in (choice.probabilities.double().log(), exact))
    error = float((got - exact).norm() / exact.norm())
    if error <= FP32_ERROR:
        return CaseResult("router", name)
    status, like = (Status.WARN, "as in TF32") if error <= TF32_ERROR else (Status.FAIL, "as in BF16 or worse")
    message = f"{name}.router: the logits are off by {error:.2g}, {like} (limit {FP32_ERROR:g})"
    return CaseResult("router", name, status, message)


def _misrouted(
    x: Tensor, y: Tensor, choice: RouterChoice, rows: Tensor, sizes: list[int], *, results: Tensor
) -> str | None:
    picked = choice.probabilities.gather(1, choice.chosen)
    best = choice.probabilities.sort(descending=True).values[:, : picked.shape[1]]
    if len(wrong := (picked.sort(descending=True).values != best).any(1).nonzero()):
        return f"token {int(wrong[0])} did not choose its {picked.shape[1]} likeliest experts"
    expected = torch.zeros_like(y, dtype=torch.float64)
    for expert, (received, returned) in enumerate(zip(rows.split(sizes), results.split(sizes), strict=True)):
        tokens, slots = (choice.chosen == expert).nonzero(as_tuple=True)
        if len(tokens) != len(received):
            return f"expert {expert} got {len(received)} tokens, but {len(tokens)} chose it"
        if len(wrong := (received != x[tokens].to(received.dtype)).any(1).nonzero()):
            return f"expert {expert} got another token in the place of token {int(tokens[wrong[0]])}"
        expected[tokens] += choice.gates[tokens, slots, None].double() * returned.double()
    if len(wrong := (~((y - expected).norm(dim=1) <= FP32_ERROR * expected.norm(dim=1))).nonzero()):
        return f"{len(wrong)} tokens, first {int(wrong[0])}, did not get the weighted sum of their experts' results"
    return None
