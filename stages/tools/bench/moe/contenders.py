"""Each library's forward and backward pass through one grouped GEMM, at its best and from BF16 tensors."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends import Backend, Unsupported, open_backend
from fp8gate.kernels.backends.te_experts import Expert
from fp8gate.kernels.grouped import Experts, offsets_of
from fp8gate.kernels.grouped_gemm import grouped_linear, refusal
from fp8gate.kernels.recipes import recipe_named
from fp8gate.validation.arms import BASELINE


class Contender(NamedTuple):
    backend: str
    recipe: str

    def __str__(self) -> str:
        return f"{self.backend} {self.recipe}"


LOOP = Contender("loop", BASELINE)
BASELINES = (Contender("torch", BASELINE), LOOP, Contender("te", BASELINE))


@dataclass(frozen=True)
class Batch:
    x: Tensor
    dy: Tensor
    sizes: list[int]

    def padded(self, multiple: int) -> "Batch":
        """With rows of zeros after each group."""
        missing = [-size % multiple for size in self.sizes]
        if not any(missing):
            return self
        x, dy = (
            torch.cat([nn.functional.pad(part, (0, 0, 0, n)) for part, n in zip(parts, missing, strict=True)])
            for parts in (self.x.detach().split(self.sizes), self.dy.split(self.sizes))
        )
        return Batch(x.requires_grad_(), dy, [size + n for size, n in zip(self.sizes, missing, strict=True)])


@dataclass(frozen=True)
class Pass:
    run: Callable[[], tuple[Tensor, Tensor, Sequence[Tensor] | Tensor]]
    """Gives y, dx and each expert's weight gradient."""
    sizes: list[int]
    """Of the groups in y and dx, padding included."""


Layer = Callable[[Batch], Pass]


@contextlib.contextmanager
def opened(contender: Contender, weight: Tensor) -> Iterator[Layer]:
    """Raises Unsupported if the contender cannot run these weights here."""
    device = weight.device
    if contender == LOOP:
        yield lambda batch: Pass(lambda: _by_hand(weight.detach(), batch), batch.sizes)
    elif contender.backend == "torch":
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (9, 0):
            raise Unsupported("torch._grouped_mm needs a Hopper GPU or a later one")
        yield _stacked(lambda x, offsets: torch._grouped_mm(x, weight.mT, offsets), weight)
    else:
        # TE's module runs in BF16 outside its autocast, whatever the recipe.
        recipe = recipe_named("tensorwise" if contender.recipe == BASELINE else contender.recipe)
        with contextlib.closing(open_backend(contender.backend, recipe, device)) as backend:
            if backend.name == "native" and not refusal(recipe):
                yield _stacked(lambda x, offsets: grouped_linear(x, weight, offsets, recipe), weight)
            else:
                yield _of_backend(backend, weight, fp8=contender.recipe != BASELINE)


def _by_hand(weight: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Three plain products for each expert, written in place: no autograd, and no copy."""
    x, dy = batch.x.detach(), batch.dy
    y, dx, dweight = torch.empty_like(dy), torch.empty_like(x), torch.empty_like(weight)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(batch.sizes)])):
        torch.mm(x[start:end], weight[expert].T, out=y[start:end])
        torch.mm(dy[start:end], weight[expert], out=dx[start:end])
        torch.mm(dy[start:end].T, x[start:end], out=dweight[expert])
    return y, dx, dweight


def _stacked(forward: Callable[[Tensor, Tensor], Tensor], weight: Tensor) -> Layer:
    def layer(batch: Batch) -> Pass:
        offsets = offsets_of(batch.sizes, weight.device)

        def run() -> tuple[Tensor, Tensor, Tensor]:
            y = forward(batch.x, offsets)
            dx, dweight = torch.autograd.grad(y, (batch.x, weight), batch.dy)
            return y.detach(), dx, dweight

        return Pass(run, batch.sizes)

    return layer


def _of_backend(backend: Backend, weight: Tensor, *, fp8: bool) -> Layer:
    experts, n, k = weight.shape
    if fp8 and (n % backend.multiple or k % backend.multiple):
        raise Unsupported(f"backend {backend.name} runs {backend.recipe.name} on multiples of {backend.multiple} only")
    masters = Experts.of(experts, k, n, torch.device("meta"))
    weights = [nn.Parameter(each) for each in weight.detach()]
    for master, own in zip(masters.linears, weights, strict=True):
        master.weight = own
    module: Any = backend.experts(masters)
    # Transformer Engine takes padded groups and their sizes on the host. Both come free, as if routing had made them.
    direct = isinstance(module[0], Expert)
    forward = module[0].grouped.module if direct else module

    def layer(batch: Batch) -> Pass:
        batch = batch.padded(backend.multiple) if direct and fp8 else batch
        groups = batch.sizes if direct else offsets_of(batch.sizes, weight.device)

        def run() -> tuple[Tensor, Tensor, Sequence[Tensor]]:
            with backend.autocast() if fp8 else contextlib.nullcontext():
                y = forward(batch.x, groups)
            dx, *dweights = torch.autograd.grad(y, (batch.x, *weights), batch.dy)
            return y.detach(), dx, dweights

        return Pass(run, batch.sizes)

    return layer
