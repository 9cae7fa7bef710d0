from collections import OrderedDict
from dataclasses import asdict

import pytest
import torch
from torch import nn

from fp8gate import attach
from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.tools.faults.workloads import OwnLinear, use_fp8
from fp8gate.validation.attestation import Order, write_order


class Loop:
    """A user's training loop on random rows, with or without `attach`."""

    def __init__(self, folder):
        self.folder = folder

    def ordered(self, model, recipe, steps, **fields):
        """Attach as a flow would have it."""
        definition = asdict(RECIPES[recipe]) if recipe != "bf16" else None
        settings = {"interval": 1000, "include": ["*"], "exclude": ["*head"]} | fields
        write_order(self.folder, Order(precision=recipe, recipe=definition, steps=steps, **settings))
        return attach(model, output=self.folder)

    @staticmethod
    def train(model, steps, *, call=None, micro_batches=1, each_step=None, optimiser=None, shape=(64, 32)):
        """Returns every loss and the last weights, as one tensor."""
        weight = next(model.parameters())
        optimiser = optimiser or torch.optim.Adam(model.parameters(), lr=3e-3)
        generator, losses = torch.Generator().manual_seed(0), []
        for step in range(1, steps + 1):
            if each_step:
                each_step(step)
            for _ in range(micro_batches):
                x = torch.randn(shape, generator=generator).to(weight.device, weight.dtype).requires_grad_()
                loss = ((call or model)(x).float() - x.detach().float().roll(1, -1)).square().mean()
                loss.backward()
                losses.append(loss.detach())
            optimiser.step()
            optimiser.zero_grad()
        return torch.cat([torch.stack(losses), *(each.detach().float().flatten() for each in model.parameters())])

    @staticmethod
    def found(attachment):
        attachment.close()
        return {each.check: each for each in attachment.report().findings}

    @staticmethod
    def mlp(**parts):
        """Hand-written tensorwise layers, with these parts replaced or appended."""
        torch.manual_seed(0)
        usual = {"norm": nn.RMSNorm(32), "up": OwnLinear(32, 64), "act": nn.GELU(), "down": OwnLinear(64, 32)}
        model = nn.Sequential(OrderedDict(usual | parts))
        use_fp8(model, "tensorwise")
        return model

    def objections(self, model, steps=12, accept=(), **how):
        """By check, the status and message of what keeps this training from a pass."""
        with attach(model, recipe="tensorwise", accept=accept) as attachment:
            self.train(model, steps, **how)
        findings = attachment.report().findings
        return {
            each.check: f"{each.status}: {each.message}" for each in findings if each.status not in ("pass", "warn")
        }


@pytest.fixture
def loop(tmp_path):
    return Loop(tmp_path)
