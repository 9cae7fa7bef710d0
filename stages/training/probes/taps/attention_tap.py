"""Attention in FP8: the built-in models', Transformer Engine's, and a module that the user names.

Some of a call's heads, and the first queries of all, are held to exact attention within the noise of the recipe's
formats, forward and backward.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.attention.bounds import FP8_ERROR, RESULTS, Problem, measure
from fp8gate.kernels.recipes import RECIPES, Recipe
from fp8gate.stages.training.probes.autograd_graph import (
    GradientDestination,
    ModuleCall,
    on_input_gradient,
    on_output_gradient,
)
from fp8gate.stages.training.probes.taps import declared_recipe
from fp8gate.stages.training.probes.taps.tap import Step, Tap
from fp8gate.stages.training.probes.tensors import Unprobed, all_finite, is_plain, tensors_in
from fp8gate.validation.arms import BASELINE

CHECK = "attention"
CALLS = 2
"""Of each module in a step. Each costs nine more passes over the sampled heads."""
LOGITS = 1 << 18
"""As many heads of keys are sampled as give about this many logits, and at least one."""
FIRST_QUERIES = 16
"""Of every head, whose output and gradient are judged besides."""
BINADES = (-3.0, 0.0)
STALE_BINADES = (-4.0, 0.5)
"""A scale serves heads that were not sampled too, and a delayed one may clip a tensor that has grown."""
UNPRIMED = "its delayed scales had not yet seen three steps"


@dataclass(frozen=True, kw_only=True)
class Convention:
    """What one call is declared to compute."""

    recipe: Recipe
    causal: bool | None
    """None if the module does not say."""
    scale: float | None = None
    by_heads: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """From any of the call's tensors to `[batch, heads, length, width]`."""


class AttentionTap(Tap):
    """For a module that is called as `module(q, k, v)` on `[batch, heads, length, width]`."""

    counts_flops = True

    def __init__(self, step: Step, name: str) -> None:
        super().__init__(step, name)
        self._calls = {False: 0, True: 0}
        self._judged: set[bool] = set()

    def leave(self, call: ModuleCall) -> None:
        if not self.step.in_backward():
            self.ledger.flops[""] += self.flops(call)
        self._calls[self.step.in_backward()] += 1
        if self._calls[self.step.in_backward()] <= CALLS:
            self._or_not_judged(self._check, call)

    def judged(self, *, backward: bool) -> bool:
        return backward in self._judged

    def flops(self, call: ModuleCall) -> int:
        q, k, *_ = [*tensors_in((call.args, call.kwargs)), None, None]
        return 4 * q.numel() * k.shape[2] if q is not None and k is not None and k.ndim == 4 else call.flops

    def convention(self, call: ModuleCall) -> Convention | None:
        """None for a call that there is no reason to judge."""
        bound = inspect.signature(call.module.forward).bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        given = vars(call.module) | dict(bound.arguments) | call.kwargs
        if len(list(tensors_in((call.args, call.kwargs)))) != 3 or call.drew_random_numbers:
            raise Unprobed("attention with a mask tensor, a bias or dropout")
        causal = next((given[key] for key in ("causal", "is_causal") if isinstance(given.get(key), bool)), None)
        scale = next((given[key] for key in ("scale", "softmax_scale") if isinstance(given.get(key), float)), None)
        own = getattr(call.module, "recipe", None)
        recipe = own if isinstance(own, Recipe) else self.ledger.recipe or RECIPES["tensorwise"]
        if call.ran_fp8:
            self._require_fp8_allowed()
        return Convention(recipe=recipe, causal=causal, scale=scale)

    def _require_fp8_allowed(self) -> None:
        if self.ledger.order.precision == BASELINE or self.ledger.warming_up:
            self.ledger.note("audit", self.name, CHECK, "should run in BF16 but ran in FP8")

    def _or_not_judged(self, check: Callable[..., None], *args: Any) -> None:
        try:
            check(*args)
        except Unprobed as why:
            self.ledger.not_judged(self.name, str(why))

    def _check(self, call: ModuleCall) -> None:
        if (how := self.convention(call)) is None:
            return
        # Keywords may come in any order.
        bound = inspect.signature(call.module.forward).bind(*call.args, **call.kwargs)
        inputs, output = list(tensors_in((bound.args, bound.kwargs)))[:3], next(tensors_in(call.output))
        if not all(map(is_plain, (*inputs, output))):
            raise Unprobed("attention on tensors that are not plain ones")
        q, k, v, y = (how.by_heads(each.detach()) for each in (*inputs, output))
        fits = q.ndim == k.ndim == 4 and k.shape[:3] == v.shape[:3] and y.shape == (*q.shape[:3], v.shape[-1])
        if not fits or q.shape[1] % k.shape[1] or (how.causal and q.shape[2] != k.shape[2]):
            raise Unprobed(f"attention that maps {list(inputs[0].shape)} to {list(output.shape)}")
        groups, group = len(k) * k.shape[1], q.shape[1] // k.shape[1]
        count = min(groups, max(1, LOGITS // (group * q.shape[2] * k.shape[2])))
        chosen = (torch.arange(count, device=q.device) + self.ledger.turn * count) % groups
        heads = k.shape[1]

        def sample(tensor: Tensor) -> Tensor:
            grouped: Tensor = how.by_heads(tensor.detach()).unflatten(1, (heads, -1))
            return grouped[chosen // heads, chosen % heads].float()

        def first(tensor: Tensor) -> Tensor:
            return how.by_heads(tensor.detach())[:, :, :FIRST_QUERIES].to(torch.float32, copy=True)

        binades = STALE_BINADES if how.recipe.history else BINADES
        some = functools.partial(Problem, causal=bool(how.causal), scale=how.scale, binades=binades)
        parts = [(sample, some(q=sample(inputs[0]), k=sample(inputs[1]), v=sample(inputs[2])), inputs)]
        if count < groups:
            k, v = map(first, inputs[1:]) if how.causal else (k.clone(), v.clone())
            # The gradients of keys and values depend on later queries too.
            parts.append((first, some(q=first(inputs[0]), k=k, v=v), inputs[:1]))
        for take, problem, followed in parts:
            self._judge({"output": take(output)}, problem, how)
            if call.recording and output.requires_grad:
                self._follow(call, followed, output, take, problem, how)

    def _follow(
        self,
        call: ModuleCall,
        inputs: list[Tensor],
        output: Tensor,
        sample: Callable[[Tensor], Tensor],
        problem: Problem,
        how: Convention,
    ) -> None:
        due = {name: each for name, each in zip(RESULTS[1:], inputs, strict=False) if each.requires_grad}
        seen: dict[str, Tensor] = {}
        awaited, likes = {"do"}, dict(zip(RESULTS[1:], (problem.q, problem.k, problem.v), strict=True))
        zeros = {name: torch.zeros_like(likes[name]) for name in due}

        def receive(name: str, gradient: Tensor | None) -> None:
            seen.update({} if gradient is None else {name: sample(gradient)})
            awaited.discard(name)
            if not awaited and "do" in seen:
                do = seen.pop("do")
                self._or_not_judged(self._judge, zeros | seen, replace(problem, do=do), how)
                seen.clear()

        if len(set(map(id, inputs))) < len(inputs):
            raise Unprobed("attention that is given one tensor twice")
        on_output_gradient(output, call.nodes, self.step.guarded(self.name, functools.partial(receive, "do")))
        for name, tensor in due.items():
            hook = self.step.guarded(self.name, functools.partial(receive, name))
            awaited.update([name] * on_input_gradient(GradientDestination.of(tensor), call.nodes, hook))

    def _judge(self, results: dict[str, Tensor], problem: Problem, how: Convention) -> None:
        ledger, backward = self.ledger, problem.do is not None
        if not all_finite(problem.q, problem.k, problem.v, *([problem.do] if problem.do is not None else [])):
            self._judged.add(backward)  # The cause lies upstream.
            return
        agreements = measure(results, problem, how.recipe)
        if how.causal is None and not backward and not agreements["output"].ok:
            raise Unprobed("it does not say whether it is causal; give it an argument or an attribute `causal`")
        for part, agreement in agreements.items():
            ledger.note(CHECK, self.name, part, None if agreement.ok else agreement.describe())
            ledger.measure(self.name, {f"{part}/error": agreement.error, f"{part}/gain": agreement.gain})
            if agreement.telling:
                ledger.passed[CHECK].add(self.name)
            else:
                ledger.doubts[CHECK][f"{self.name} {part}"] = "its rounding noise is as large as the result"
        ordered = ledger.order.recipe and ledger.recipe and ledger.recipe.attention == "fp8" and not ledger.warming_up
        if ordered and not backward and agreements["output"].error < FP8_ERROR and ledger.is_selected(self.name):
            ledger.note("audit", self.name, CHECK, "should run in FP8 but ran in BF16")
        self._judged.add(backward)


class TeAttentionTap(AttentionTap):
    """Transformer Engine's `DotProductAttention`, when its recipe has `fp8_dpa`."""

    def flops(self, call: ModuleCall) -> int:
        layout = call.kwargs.get("qkv_format") or getattr(call.module, "qkv_format", "sbhd")
        # Queries, keys and values may come in one tensor. Sequences whose lengths are on the device count as none.
        given = [*call.args[1:2], *(call.kwargs.get(key) for key in ("key_layer", "kv_layer", "qkv_layer"))]
        keys, output = next(tensors_in(given), None), next(tensors_in(call.output), None)
        if keys is None or output is None or keys.ndim < 4 or "s" not in layout:
            return 0
        return 4 * output.numel() * keys.shape[layout.index("s")]

    def convention(self, call: ModuleCall) -> Convention | None:
        module: Any = call.module
        state = sys.modules["transformer_engine.pytorch.quantization"].FP8GlobalStateManager
        meta = getattr(module, "fp8_meta", {})
        recipes = (meta.get("recipe"), state.get_fp8_recipe())
        recipe = next((each for each in recipes if any(getattr(each, key, 0) for key in ("fp8_dpa", "fp8_mha"))), None)
        if not (state.is_fp8_enabled() and recipe):
            return None
        self._require_fp8_allowed()

        def setting(key: str, default: object = None) -> Any:
            return getattr(module, key, default) if call.kwargs.get(key) is None else call.kwargs[key]

        layout, mask = setting("qkv_format"), setting("attn_mask_type")
        unknown = {
            "packed sequences": layout not in ("sbhd", "bshd"),
            "its inputs in one tensor, or by keyword": len(list(tensors_in(call.args[:3]))) != 3,
            f"the mask {mask}": mask not in ("causal", "no_mask") or len(call.args) > 4,
            "a sliding window": tuple(setting("window_size") or (-1, -1)) not in ((-1, -1), (-1, 0)),
            "a bias": setting("core_attention_bias_type", "no_bias") != "no_bias" or bool(setting("softcap")),
            "a learned or shifted softmax": setting("softmax_type", "vanilla") != "vanilla",
            "dropout": bool(module.training and module.attention_dropout),
            "context parallelism": setting("cp_group") is not None,
        }
        if what := next((what for what, present in unknown.items() if present), None):
            raise Unprobed(f"FP8 attention with {what}")
        if not self._is_primed(meta):
            return None
        heads = call.args[0].shape[2]

        def by_heads(tensor: Tensor) -> Tensor:
            tensor = tensor.unflatten(2, (heads, -1)) if tensor.ndim == 3 else tensor
            return tensor.permute(1, 2, 0, 3) if layout == "sbhd" else tensor.transpose(1, 2)

        ours = declared_recipe.of_transformer_engine(recipe, call.args[0].device).recipe
        return Convention(recipe=ours, causal=mask == "causal", scale=module.softmax_scale, by_heads=by_heads)

    def _is_primed(self, meta: dict[str, Any]) -> bool:
        """Each step at scale 1 loses one more of the backward pass's tensors, by no fault of the kernel's."""
        history = getattr(meta.get("scaling_bwd"), "amax_history", None)
        primed = history is None or int(history.ne(0).any(1).sum()) >= min(3, len(history) - 1)
        if primed and self.ledger.unjudged.get(self.name) == UNPRIMED:
            del self.ledger.unjudged[self.name]
        elif not primed:
            self.ledger.not_judged(self.name, UNPRIMED)
        return primed
