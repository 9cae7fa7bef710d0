"""What `attach` costs a training step: python benchmarks/attach_cost.py [te|torchao] [WIDTH] [TOKENS]."""

import statistics
import sys
import time

import torch
from torch import nn

import fp8gate
from fp8gate.stages.training.attach.attachment import INTERVAL

LAYERS, ROUNDS, STEPS = 4, 9, 8


def build(library, width, device):
    """The model, and the function that calls it."""
    if library == "te":
        import transformer_engine.pytorch as te
        from transformer_engine.common.recipe import Float8CurrentScaling

        options = {"params_dtype": torch.bfloat16, "hidden_dropout": 0, "attention_dropout": 0, "activation": "swiglu"}
        model = nn.Sequential(*(te.TransformerLayer(width, 3 * width, width // 128, **options) for _ in range(LAYERS)))

        def call(x):
            with te.autocast(recipe=Float8CurrentScaling()):
                return model(x)

        return model, call
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    blocks = (
        [nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)] for _ in range(LAYERS)
    )
    model = nn.Sequential(*(each for block in blocks for each in block)).to(device, torch.bfloat16)
    return convert_to_float8_training(model, config=Float8LinearConfig(emulate=device == "cpu")), model


def main(library="torchao", width="256", tokens="512"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, call = build(library, int(width), device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    x = torch.randn(512, int(tokens) // 512, int(width), device=device, dtype=torch.bfloat16)

    def seconds(steps):
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            call(x).float().square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - started) / steps

    seconds(STEPS)
    plain, probed, idle = [], [], []
    for _ in range(ROUNDS):
        plain.append(seconds(STEPS))
        with fp8gate.attach(model) as attachment:
            probed.append(seconds(1))
            idle.append(seconds(STEPS))
            assert attachment.report().verdict == "pass"
    step, probe = statistics.median(plain), statistics.median(probed)
    between = statistics.median(one / other - 1 for one, other in zip(idle, plain, strict=True))
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{card}, {library}, width {width}, {tokens} tokens: a step takes {1000 * step:.1f} ms")
    print(f"a probed step takes {probe / step:.1f} steps, and the others {between:+.2%}")
    print(f"in all {between + (probe / step - 1) / INTERVAL:+.2%} at an interval of {INTERVAL}")


if __name__ == "__main__":
    main(*sys.argv[1:])
