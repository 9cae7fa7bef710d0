"""What every backend offers."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.delayed import DelayedScales
from fp8gate.kernels.grouped import Experts, gemm_of, offsets_of, one_by_one
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import ROLES, Recipe

CUBLAS_PROMOTION = 128
"""Products between moves of the sum to FP32 in cuBLAS's default mode, as measured on Hopper."""
PRIMING_TOKENS = 128
"""The fewest that every backend accepts."""


class Unsupported(ValueError):
    """This backend cannot run this recipe here. The message says why."""


@dataclass(frozen=True, eq=False)
class DelayedState:
    """Live views of one tensor's delayed scaling: the next cast's scale, and the amaxes with the newest last."""

    scale: Tensor
    history: Tensor


def views_of(scales: DelayedScales | None) -> dict[str, DelayedState]:
    """By role."""
    if scales is None:
        return {}
    return {role: DelayedState(scales.scale[index], scales.history[index]) for index, role in enumerate(ROLES)}


class Backend(ABC):
    """Runs one recipe on one device. The constructor raises `Unsupported` if it cannot."""

    name: ClassVar[str]
    emulated = False
    """Whether the GEMMs run without FP8 hardware."""
    multiple = 1
    """A layer's widths and its token count must divide by this."""
    shows_state = True
    """Whether `delayed_state` is the layers' own, and so part of their checkpoints."""
    rounds_input = True
    """Whether autocast rounds a layer's FP32 input to BF16 before it is quantised."""
    has_attention = False

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        if recipe.attention == "fp8" and not self.has_attention:
            raise Unsupported(f"backend {self.name} has no FP8 attention; use backend=te or backend=emulated")
        self.recipe = recipe
        """With any choice that the library makes for itself, such as an amax floor, filled in."""
        self.device = device

    @property
    def label(self) -> str:
        return f"{self.name} (emulated)" if self.emulated and self.name != "emulated" else self.name

    @abstractmethod
    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised:
        """The backend's own cast of `x[rows, K]`. Delayed scaling passes its `scale[1, 1]`."""

    @abstractmethod
    def linear(self, master: nn.Linear) -> nn.Module:
        """An FP8 layer that trains the very parameters of `master`."""

    def experts(self, masters: Experts) -> Experts:
        """FP8 experts that train the very parameters of `masters`."""
        return Experts.joined(map(self.linear, masters.linears), functools.partial(one_by_one, self.multiple))

    def attention(self, heads: int, width: int) -> nn.Module:
        """FP8 attention for a recipe that asks for it, called as `module(q, k, v, causal)`. `width` is a head's."""
        raise NotImplementedError

    def accumulation(self, gemm: str) -> Accumulation:
        """How this GEMM's products are declared to be summed."""
        if self.emulated:
            return Accumulation()
        model = accumulator_of(self.device)
        return Accumulation(model, None if self.recipe.fast_accumulation(gemm) else CUBLAS_PROMOTION)

    def activate(self, model: nn.Module, fp8: bool) -> None:  # noqa: B027
        """Called whenever a model with this backend's layers goes into FP8 or out of it."""

    def autocast(self) -> AbstractContextManager[object]:
        """Enter this once around each forward pass of the whole model."""
        return nullcontext()

    def checkpoint(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `forward` so that its activations are recomputed in the backward pass."""
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    def delayed_state(self, layer: nn.Module) -> dict[str, DelayedState]:
        """By role; empty unless the recipe is delayed."""
        return {}

    def prime(self, amaxes: Mapping[nn.Module, tuple[float, float]]) -> None:
        """Show each layer its input's and its gradient's amax, so that its first real step is not run at scale 1.

        The layers learn them as they learn any amax, from a pass whose gradients are thrown away. Experts are all
        shown the largest amaxes in their group, since the next batch may bring any of them other tokens, or its first.
        """
        if not (self.recipe.history and amaxes):
            return
        # FP32 masters run under BF16 autocast on a GPU, which would round the amaxes of a CPU's FP32 tensors.
        on_gpu = self.device.type == "cuda"
        dtype = torch.bfloat16 if on_gpu else torch.float32
        groups: dict[object, list[nn.Module]] = defaultdict(list)
        for layer in amaxes:
            groups[gemm_of(layer) or layer].append(layer)
        inputs, outputs, gradients = [], [], []
        with torch.enable_grad(), torch.autocast(self.device.type, torch.bfloat16, enabled=on_gpu), self.autocast():
            for layers in groups.values():
                input_amax, gradient_amax = map(max, zip(*(amaxes[layer] for layer in layers), strict=True))
                shape = (PRIMING_TOKENS * len(layers), layers[0].get_parameter("weight").shape[1])
                inputs.append(torch.full(shape, input_amax, dtype=dtype, device=self.device, requires_grad=True))
                if gemm_of(layers[0]):
                    offsets = offsets_of([PRIMING_TOKENS] * len(layers), self.device)
                    outputs.append(Experts(layers)(inputs[-1], offsets))
                else:
                    outputs.append(layers[0](inputs[-1]))
                gradients.append(torch.full_like(outputs[-1], gradient_amax))
        torch.autograd.grad(outputs, inputs, gradients)

    def changed_by_forward(self, module: nn.Module) -> list[Tensor]:
        """The state that a forward pass writes to even without gradients."""
        return []

    @contextmanager
    def evaluating(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """Forward passes in here leave no trace in these modules' delayed scaling."""
        live = [each for layer in layers for each in self.changed_by_forward(layer)]
        saved = [each.clone() for each in live]
        try:
            yield
        finally:
            for tensor, before in zip(live, saved, strict=True):
                tensor.copy_(before)

    def close(self) -> None:  # noqa: B027
        """Drop what the library keeps of this backend's layers. They must not be used afterwards."""


def accumulator_of(device: torch.device) -> str:
    """The model of how this device adds FP8 products: `fp32` if it has no FP8 tensor cores."""
    if device.type != "cuda":
        return "fp32"
    if torch.version.hip:
        return "cdna3"
    capability = torch.cuda.get_device_capability(device)
    return "blackwell" if capability[0] >= 10 else {(8, 9): "ada", (9, 0): "hopper"}.get(capability, "fp32")


def require_fp8_hardware(backend: str, recipe: Recipe, device: torch.device) -> None:
    if device.type != "cuda":
        raise Unsupported(f"backend {backend} needs a GPU with FP8 tensor cores; use backend=emulated on a CPU")
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        flavour = {"gfx942": "fnuz", "gfx950": "ocp"}.get(card.gcnArchName.split(":")[0])
    else:
        flavour = "ocp" if (card.major, card.minor) >= (8, 9) else None
    if flavour is None:
        raise Unsupported(f"backend {backend} needs FP8 tensor cores, which {card.name} lacks; use backend=emulated")
    if flavour != recipe.flavour:
        raise Unsupported(f"{card.name} has no {recipe.flavour} formats; use flavour={flavour} or backend=emulated")


def require_match(backend: str, recipe: Recipe, nearest: Recipe) -> None:
    """Refuse a recipe that differs from the nearest one that the library implements."""
    ours, theirs = vars(recipe), vars(replace(nearest, name=recipe.name))
    if differences := [f"{key}={theirs[key]}" for key in ours if ours[key] != theirs[key]]:
        raise Unsupported(
            f"backend {backend} cannot run {recipe.name}: its nearest recipe, {nearest.name}, has "
            f"{', '.join(differences)}; use backend=emulated"
        )
