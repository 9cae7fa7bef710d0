"""Probing a compiled model: hooks inside its graphs would change them, so the step is first run once more, eagerly."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fp8gate.stages.training.attach.declared_recipe import ATTENTION, te_kind
from fp8gate.stages.training.attach.model_calls import Arguments
from fp8gate.stages.training.attach.rank_ledger import Account
from fp8gate.stages.training.attach.te_calls import parts_of
from fp8gate.stages.training.probes.gemm_check import error_and_gain
from fp8gate.stages.training.probes.ledger import COARSE_ERROR

OUTPUT_SAMPLES = 1 << 16


def run_eagerly(account: Account, model: nn.Module, arguments: Arguments) -> Tensor | None:
    """A forward pass that leaves buffers and random streams as they were.

    Returns a sample of its output, or None if that is random, as with dropout.
    """
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    buffers = [(each, each.clone()) for each in model.buffers()]
    cached = torch.is_autocast_cache_enabled()
    try:
        # A cast that autocast cached without a gradient would cut the real pass off from its weights.
        torch.set_autocast_cache_enabled(False)
        with torch.random.fork_rng(devices), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            before = _random_state(devices)
            output = _sample(model(*arguments[0], **arguments[1]))
            return output if torch.equal(before, _random_state(devices)) else None
    except Exception as error:
        account.crashes.append(f"the eager run at step {account.step}: {type(error).__name__}: {error}".split("\n")[0])
        return None
    finally:
        torch.set_autocast_cache_enabled(cached)
        for buffer, saved in buffers:
            buffer.data.copy_(saved)


def disagreement(output: Any, eager: Tensor) -> str | None:
    """Fused kernels round in other places, so only a gross difference counts."""
    compiled = _sample(output)
    if compiled is None or compiled.shape != eager.shape or not eager.isfinite().all():
        return None
    error, _ = error_and_gain(compiled, eager)
    return None if error <= COARSE_ERROR else f"differs from the eager run's by {error:.2g} (limit {COARSE_ERROR:g})"


def parameter_counts(models: Mapping[str, nn.Module], te_layers: Mapping[str, nn.Module]) -> dict[str, int]:
    """By Transformer Engine weight, and under the empty name those of all other matrices, embeddings included."""
    counts = {
        part.name: sum(module.get_parameter(key).numel() for key in part.keys)
        for name, module in te_layers.items()
        if (kind := te_kind(module)) and kind != ATTENTION
        for part in parts_of(name, module, kind)
    }
    total = sum(each.numel() for model in models.values() for each in model.parameters() if each.ndim > 1)
    return counts | {"": max(0, total - sum(counts.values()))}


def _sample(output: Any) -> Tensor | None:
    tensors = [each for each in tree_leaves(output) if isinstance(each, Tensor) and each.is_floating_point()]
    if not tensors:
        return None
    values = max(tensors, key=Tensor.numel).detach().flatten()
    return values[:: (len(values) // OUTPUT_SAMPLES) | 1].clone()


def _random_state(devices: list[int]) -> Tensor:
    return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)])
