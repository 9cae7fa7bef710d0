"""Recomputation under `dequantised` gradients, on a stand-in for Transformer Engine's autocast."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from fp8gate.kernels.backends.te import TransformerEngine
from fp8gate.kernels.recipes import recipe_named


def test_a_block_is_recomputed_to_its_end_in_fp8_without_transformer_engines_checkpoint():
    active, passes = [], []

    @contextmanager
    def autocast(enabled, recipe):
        active.append(recipe)
        yield
        active.pop()

    def block(x, factor):
        y = x.sin() * factor
        passes.append(list(active))
        return y

    backend = TransformerEngine.__new__(TransformerEngine)
    backend.recipe = recipe_named("blockwise", dgrad="dequantised", wgrad="dequantised")
    backend._te, backend._recipe = SimpleNamespace(autocast=autocast), "blocks"
    x = torch.arange(3.0, requires_grad=True)
    with backend.autocast():
        y = backend.checkpoint(block, x, factor=2)
    y.sum().backward()
    assert passes == [["blocks"], ["blocks"]]
    torch.testing.assert_close(x.grad, 2 * x.detach().cos())
