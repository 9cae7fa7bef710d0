"""A trainer's forward hooks that leave a module's output as it is must leave its gradient so too."""

import torch
from torch import Tensor, nn

from fp8gate.stages.training.probes.autograd_graph import hook_first
from fp8gate.stages.training.probes.gemm_check import error_and_gain
from fp8gate.stages.training.probes.replay import is_users_hook
from fp8gate.stages.training.probes.taps.tap import Step
from fp8gate.stages.training.probes.tensors import all_finite, is_plain, sampled

CHANGED = 0.02
"""Relative RMS. A hook that rounds the gradient to BF16 stays far under it."""


def has_users_hooks(module: nn.Module) -> bool:
    return any(map(is_users_hook, module._forward_hooks.values()))


def check_hooks(step: Step, name: str, before: object, after: object) -> None:
    """`before` and `after` are the module's output on either side of its hooks."""
    if not (isinstance(before, Tensor) and isinstance(after, Tensor) and before.grad_fn and before.numel()):
        return
    if before is after and not before._backward_hooks:
        return
    if not (is_plain(before) and is_plain(after) and before.shape == after.shape):
        return
    if not torch.allclose(before, after.to(before.dtype), rtol=1e-5, atol=0):
        return
    ledger, slot = step.ledger, before.output_nr
    if not after.requires_grad:
        ledger.note_unless_accepted("gradients", name, "output", "is cut off from autograd by a hook")
        return
    given: list[Tensor] = []

    def arrives(gradient: Tensor | None) -> None:
        given[:] = [] if gradient is None else [sampled(gradient, ledger.turn)]

    def leaves(gradients: tuple[Tensor | None, ...]) -> None:
        if given and all_finite(due := given.pop()):
            own = gradients[slot]
            error, gain = error_and_gain(torch.zeros_like(due) if own is None else sampled(own, ledger.turn), due)
            if error > CHANGED and not step.paused:
                text = f"has its gradient changed by a hook (error {error:.2g}, gain {gain:.3g})"
                ledger.note_unless_accepted("gradients", name, "output", text)

    hook_first(after, step.guarded(name, arrives))
    before.grad_fn.register_prehook(step.guarded(name, leaves))
