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
from fp8gate.kernels.hopper.driver import is_hopper
from fp8gate.kernels.recipes import recipe_named
from fp8gate.stages.tools.bench.moe.cases import Shape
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
    run: Callable[[], Any]
    parts: Callable[[Any], list[Tensor]]
    """From what `run` gives to the results and gradients whose errors are judged one by one."""


Layer = Callable[[Batch], Pass]


def weights_for(shape: Shape, draw: Callable[..., Tensor]) -> Tensor:
    return draw(shape.experts, shape.n, shape.k).requires_grad_()


def batch_for(shape: Shape, sizes: list[int], draw: Callable[..., Tensor]) -> Batch:
    return Batch(draw(sum(sizes), shape.k).requires_grad_(), draw(sum(sizes), shape.n), sizes)


@contextlib.contextmanager
def opened(contender: Contender, weight: Tensor) -> Iterator[Layer]:
    """Raises Unsupported if the contender cannot run these weights here."""
    device = weight.device
    if contender == LOOP:
        yield lambda batch: Pass(lambda: _by_hand(weight.detach(), batch), _by_expert(batch, batch))
    elif contender.backend == "torch":
        require_grouped_mm(device)
        yield _stacked(lambda x, offsets: torch._grouped_mm(x, weight.mT, offsets), weight)
    else:
        with backend_of(contender, device) as backend:
            if backend.name == "native" and is_hopper(device) and not refusal(backend.recipe):
                yield _stacked(lambda x, offsets: grouped_linear(x, weight, offsets, backend.recipe), weight)
            else:
                yield _of_backend(backend, weight, fp8=contender.recipe != BASELINE)


def require_grouped_mm(device: torch.device) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (9, 0):
        raise Unsupported("torch._grouped_mm needs a Hopper GPU or a later one")


def backend_of(contender: Contender, device: torch.device) -> contextlib.closing[Backend]:
    # TE's module runs in BF16 outside its autocast, whatever the recipe.
    recipe = recipe_named("tensorwise" if contender.recipe == BASELINE else contender.recipe)
    return contextlib.closing(open_backend(contender.backend, recipe, device))


def masters_over(weight: Tensor) -> Experts:
    """Their parameters are views of `weight[experts, n, k]`."""
    experts, n, k = weight.shape
    masters = Experts.of(experts, k, n, torch.device("meta"))
    for master, own in zip(masters.linears, weight.detach(), strict=True):
        master.weight = nn.Parameter(own)
    return masters


def experts_over(backend: Backend, weight: Tensor, *, fp8: bool) -> Experts:
    in_one_launch = backend.name == "native" and is_hopper(weight.device)
    if fp8 and not in_one_launch and any(side % backend.multiple for side in weight.shape[1:]):
        raise Unsupported(f"backend {backend.name} runs {backend.recipe.name} on multiples of {backend.multiple} only")
    return backend.experts(masters_over(weight))


def _by_expert(batch: Batch, padded: Batch) -> Callable[[Any], list[Tensor]]:
    """The y, dx and weight gradient of each expert that has tokens."""

    def parts(results: tuple[Tensor, Tensor, Sequence[Tensor]]) -> list[Tensor]:
        y, dx, dweights = results
        experts = zip(batch.sizes, y.split(padded.sizes), dx.split(padded.sizes), dweights, strict=True)
        return [tensor for size, y, dx, dweight in experts if size for tensor in (y[:size], dx[:size], dweight)]

    return parts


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

        return Pass(run, _by_expert(batch, batch))

    return layer


def _of_backend(backend: Backend, weight: Tensor, *, fp8: bool) -> Layer:
    module: Any = experts_over(backend, weight, fp8=fp8)
    weights = [layer.weight for layer in module]
    # Transformer Engine takes padded groups and their sizes on the host. Both come free, as if routing had made them.
    direct = isinstance(module[0], Expert)
    forward = module[0].grouped.module if direct else module

    def layer(given: Batch) -> Pass:
        batch = given.padded(backend.multiple) if direct and fp8 else given
        groups = batch.sizes if direct else offsets_of(batch.sizes, weight.device)

        def run() -> tuple[Tensor, Tensor, Sequence[Tensor]]:
            with backend.autocast() if fp8 else contextlib.nullcontext():
                y = forward(batch.x, groups)
            dx, *dweights = torch.autograd.grad(y, (batch.x, *weights), batch.dy)
            return y.detach(), dx, dweights

        return Pass(run, _by_expert(given, batch))

    return layer
