"""A plain training loop with torchao's float8, ready for `fp8gate init` and `fp8gate tune`. It runs on a CPU too."""

import argparse
import sysconfig
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from model import Model
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8gate

LENGTH, BATCH = 64, 4


def windows(path):
    """Of the file's bytes, or of Python's own library: those to train on, and those held out."""
    files = [Path(path)] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    tokens = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8).long()
    rows = tokens.unfold(0, LENGTH + 1, LENGTH + 1)
    held_out = torch.arange(len(rows)) % 20 == 0
    return rows[~held_out], rows[held_out][:64]


def convert(model, recipe, exclude):
    config = Float8LinearConfig.from_recipe_name(recipe)
    config = Float8LinearConfig(**vars(config) | {"emulate": not torch.cuda.is_available()})

    def in_fp8(layer, name):
        return not any(fnmatchcase(name, pattern) for pattern in exclude)

    convert_to_float8_training(model, config=config, module_filter_fn=in_fp8)


def loss_of(model, rows):
    with torch.autocast(rows.device.type, torch.bfloat16):
        logits = model(rows[:, :-1])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--precision", choices=["bf16", "tensorwise"], default="tensorwise")
    parser.add_argument("--exclude", default="head", help="shell patterns, with commas, for layers that stay in BF16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--data", help="a text file")
    parser.add_argument("--sinks", type=int, default=0, help="the blocks that get a layer which FP8 cannot take")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(args.seed)
    model = Model(sinks=args.sinks).to(device)
    if args.precision != "bf16":
        convert(model, args.precision, args.exclude.split(","))
    fp8gate.attach(model)

    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, args.steps)
    train, held_out = windows(args.data)
    order = torch.Generator().manual_seed(args.seed)
    for step in range(1, args.steps + 1):
        loss = loss_of(model, train[torch.randint(len(train), (BATCH,), generator=order)].to(device))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        print(f"step {step} | loss {loss.item():.6f}")
    with torch.no_grad():
        print(f"step {args.steps} | val_loss {loss_of(model, held_out.to(device)).item():.6f}")


if __name__ == "__main__":
    main()
