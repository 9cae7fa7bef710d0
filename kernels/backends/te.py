"""Transformer Engine's own modules, quantisers and recipes."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from fp8gate.kernels.attention.te import TeAttention
from fp8gate.kernels.backends.base import Backend, DelayedState, Unsupported, require_fp8_hardware, require_match
from fp8gate.kernels.backends.te_backward import OVERRIDES, save_weight_in_bf16
from fp8gate.kernels.backends.te_experts import Expert, FirstExpert, grouped_experts
from fp8gate.kernels.formats import decode_e8m0, format_named
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import RECIPES, Recipe

SLOTS = {"input": ("scaling_fwd", 0), "weight": ("scaling_fwd", 1), "gradient": ("scaling_bwd", 0)}
"""Where a `te.Linear` keeps each role's state."""
SLOTS_PER_GEMM = {"scaling_fwd": 3, "scaling_bwd": 2}
"""A `te.GroupedLinear` keeps one expert's after another's."""


class TransformerEngine(Backend):
    name = "te"
    multiple = 16
    rounds_input = False
    has_attention = True

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        super().__init__(recipe, device)
        require_fp8_hardware(self.name, recipe, device)
        try:
            self._te = importlib.import_module("transformer_engine.pytorch")
        except Exception as error:  # A mismatched build raises OSError, RuntimeError or AssertionError.
            raise Unsupported(f"backend te needs a working Transformer Engine (the `te` extra): {error}") from error
        nearest = _nearest(recipe)
        require_match(self.name, recipe, nearest)
        self._kind = nearest.name
        check = {"blockwise": "is_fp8_block_scaling_available", "mxfp8": "is_mxfp8_available"}
        available, reason = getattr(self._te, check.get(self._kind, "is_fp8_available"))(return_reason=True)
        if not available:
            raise Unsupported(f"backend te cannot run {recipe.name} on this GPU: {reason} Use backend=emulated.")
        self.multiple = recipe.block_k or self.multiple
        self._recipe = _translate(nearest)

    def autocast(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._te.autocast(enabled=True, recipe=self._recipe)
        return context

    def checkpoint(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.recipe.dgrad == "dequantised":
            # Inside TE's checkpoint, a layer then saves its weight's transpose in the first pass but not in the second,
            # and the backward pass reads beyond what was recomputed. This recipe has no delayed state to restore.
            with set_checkpoint_early_stop(False):
                return super().checkpoint(forward, *args, context_fn=lambda: (nullcontext(), self.autocast()), **kwargs)
        # torch's own checkpoint would recompute outside TE's autocast, in BF16. TE falls back on it for a module in
        # whose tree it finds none of its own, as with experts, but not for a function.
        return self._te.checkpoint(functools.partial(forward), *args, use_reentrant=False, **kwargs)

    def linear(self, master: nn.Linear) -> nn.Module:
        own: type[nn.Module] = self._te.Linear
        if isinstance(master, own):
            return master
        layer: nn.Module = self._te.Linear(
            master.in_features,
            master.out_features,
            bias=master.bias is not None,
            device=master.weight.device,
            params_dtype=master.weight.dtype,
            # The default initialiser would draw from the run's random stream.
            init_method=lambda weight: None,
        )
        layer.weight = master.weight
        if master.bias is not None:
            layer.bias = master.bias
        if self.recipe.dgrad == "bf16":
            save_weight_in_bf16(layer)
        return layer

    def attention(self, heads: int, width: int) -> nn.Module:
        return TeAttention(self.recipe, self._te, heads, width)

    def experts(self, masters: Experts) -> Experts:
        return grouped_experts(self._te, masters.linears, self.multiple)

    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised:
        x = x.detach().contiguous()
        dtype = format_named(self.recipe.format(role)).dtype
        cast = self._quantiser(role, scale)(x)
        if self.recipe.per_tensor:
            return Quantised(cast._data.view(dtype), cast._scale_inv.clone().view(1, 1))
        rows, k = self.recipe.block(role)
        grid = cast._rowwise_scale_inv
        if self._kind == "mxfp8":
            grid = decode_e8m0(grid.view(torch.uint8))
        elif rows == 1:
            grid = grid.T
        # TE pads its grids.
        return Quantised(cast._rowwise_data.view(dtype), grid[: -(-x.shape[0] // rows), : -(-x.shape[1] // k)])

    def _quantiser(self, role: str, scale: Tensor | None) -> Any:
        """The quantiser that TE builds from its recipe for this role."""
        key, slot = SLOTS[role]
        mode, count = "forward" if key == "scaling_fwd" else "backward", SLOTS_PER_GEMM[key]
        if self.recipe.history and scale is None:
            raise ValueError("a delayed cast needs its scale")
        state = self._te.quantization.RecipeState.create(self._recipe, mode=mode, num_quantizers=count)
        if scale is not None:
            state.scale[slot] = scale.reshape(())
        return state.make_quantizers()[slot]

    def delayed_state(self, layer: nn.Module) -> dict[str, DelayedState]:
        module, index = (layer.grouped.module, layer.index) if isinstance(layer, Expert) else (layer, 0)
        meta = getattr(module, "fp8_meta", {})
        if not self.recipe.history or "scaling_fwd" not in meta:
            return {}
        slots = {role: (meta[key], index * SLOTS_PER_GEMM[key] + slot) for role, (key, slot) in SLOTS.items()}
        return {role: DelayedState(kept.scale[at], kept.amax_history[:, at]) for role, (kept, at) in slots.items()}

    def changed_by_forward(self, module: nn.Module) -> list[Tensor]:
        # Of any TE module: a fused one has more slots than `delayed_state` shows.
        module = module.grouped.module if isinstance(module, FirstExpert) else module
        state = getattr(module, "fp8_meta", {}).get("scaling_fwd")
        return [state.amax_history, state.scale] if self.recipe.history and state is not None else []

    def close(self) -> None:
        # TE keeps every delayed layer's state for the life of the process, and updates all of it at each step.
        self._te.quantization.FP8GlobalStateManager.reset()


def _nearest(recipe: Recipe) -> Recipe:
    """The closest recipe that TE's recipe classes can express."""
    if recipe.history:
        nearest = replace(RECIPES["delayed"], history=recipe.history, margin=recipe.margin)
        # On Hopper, cuDNN runs FP8 attention under delayed scaling only.
        nearest = replace(nearest, attention=recipe.attention)
    elif recipe.scale_rule.startswith("mx_"):
        nearest = RECIPES["mxfp8"]
    else:
        nearest = RECIPES["blockwise" if recipe.block_k else "tensorwise"]
    if not recipe.history:
        backward = recipe.wgrad if recipe.dgrad == "fp8" else recipe.dgrad
        nearest = replace(nearest, dgrad=backward, wgrad=backward)
    return replace(nearest, flavour=recipe.flavour, gradient_format=recipe.gradient_format)


def _translate(recipe: Recipe) -> Any:
    from transformer_engine.common import recipe as te

    formats = te.Format.HYBRID if recipe.gradient_format == "e5m2" else te.Format.E4M3
    kinds = {"tensorwise": te.Float8CurrentScaling, "blockwise": te.Float8BlockScaling, "mxfp8": te.MXFP8BlockScaling}
    kind = te.DelayedScaling if recipe.history else kinds[recipe.name]
    known = {field.name for field in fields(kind)}
    if OVERRIDES[recipe.wgrad] and "backward_override" not in known:
        raise Unsupported("backend te needs Transformer Engine 2.15 or later for a backward pass in BF16")
    # The last three would otherwise follow environment variables, and depart from the recipe that is declared.
    settings = {
        "fp8_format": formats,
        "amax_history_len": recipe.history,
        "margin": recipe.margin,
        "fp8_dpa": recipe.attention == "fp8",
        "backward_override": OVERRIDES[recipe.wgrad],
        "use_power_2_scales": False,
        "use_f32_scales": False,
    }
    return kind(**{key: value for key, value in settings.items() if key in known})
