"""What `attach` costs a training run, and whether it changes a bit of it.

python benchmarks/attach_cost.py [te|torchao] [WIDTH] [TOKENS]

Two equal models train side by side in short turns, one of them attached. The attached one's first steps hold all that
an interval holds besides plain steps: a probed step, and the ten whose updates are followed.
"""

import contextlib
import copy
import io
import statistics
import sys
import time

import torch
from torch import nn

import fp8gate
from fp8gate.stages.training.attach.attachment import INTERVAL
from fp8gate.stages.training.probes.optimiser.weight_watch import STEPS_PER_LOOK

LAYERS, ROUNDS, WARM_UP = 4, 8, 12


def build(library, width, device):
    """The model, and the context in which it is called."""
    torch.manual_seed(0)
    if library == "te":
        import transformer_engine.pytorch as te
        from transformer_engine.common.recipe import Float8CurrentScaling

        options = {"params_dtype": torch.bfloat16, "activation": "swiglu", "normalization": "RMSNorm", "bias": False}
        model = nn.Sequential(*(te.LayerNormMLP(width, 3 * width, **options) for _ in range(LAYERS)))
        return model, lambda: te.autocast(recipe=Float8CurrentScaling())
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    block = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    model = nn.Sequential(*(copy.deepcopy(block) for _ in range(LAYERS))).to(device, torch.bfloat16)
    return convert_to_float8_training(model, config=Float8LinearConfig(emulate=device == "cpu")), contextlib.nullcontext


class Run:
    def __init__(self, library, width, tokens, device):
        self.model, self.context = build(library, width, device)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)

    def seconds(self, steps):
        """Of each step."""
        torch.get_device_module(self.x.device).synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            with self.context():
                y = self.model(self.x)
            (y - self.x).float().square().mean().backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
        torch.get_device_module(self.x.device).synchronize()
        return (time.perf_counter() - started) / steps


def main(library="torchao", width="256", tokens="512"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain, watched = (Run(library, int(width), int(tokens), device) for _ in range(2))
    plain.seconds(2 * WARM_UP)
    with contextlib.redirect_stderr(io.StringIO()):
        with fp8gate.attach(watched.model):
            watched.seconds(WARM_UP)  # The first probes load their kernels.
        with fp8gate.attach(watched.model) as attachment:
            probed, followed = watched.seconds(1), watched.seconds(9)
            watched.seconds(WARM_UP - 10)
            turns = []
            for turn in range(ROUNDS):
                order = (plain, watched) if turn % 2 else (watched, plain)
                turns.append({run: run.seconds(STEPS_PER_LOOK) for run in order})
            verdict = attachment.report().verdict
    step = statistics.median(turn[plain] for turn in turns)
    between = statistics.median(costs := [turn[watched] / turn[plain] - 1 for turn in turns])
    extra = (probed + 10 * followed) / step - 11
    same = all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{card}, {library}, width {width}, {tokens} tokens: a step takes {1000 * step:.1f} ms; verdict {verdict}")
    print(f"a probed step takes {probed / step:.1f} steps, a followed one {followed / step:.2f}, others {between:+.2%}")
    print(f"the others ranged from {min(costs):+.2%} to {max(costs):+.2%} over {ROUNDS} rounds")
    print(f"in all {between + extra / INTERVAL:+.2%} at an interval of {INTERVAL}; every bit is the same: {same}")


if __name__ == "__main__":
    main(*sys.argv[1:])
