"""Draw a flow's long run and stress ladder, and print the figures that go with them.

Usage: python benchmarks/long_run_figures.py ARMS_FOLDER OUTPUT_FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, LADDER, LONG, TRAIN_LOSS, read_arm
from fp8gate.validation.compare.plot import BASELINE as BLUE
from fp8gate.validation.compare.plot import CANDIDATE as ORANGE
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.early_warnings import SETTLING_SHARE

BIN = 100
MEBIBYTE = 2**20


def style(arm):
    return {"color": BLUE if arm.request.precision == BASELINE else ORANGE, "linewidth": 1.2}


def binned(steps, values):
    size = min(BIN, len(steps) // 10)
    return (each[: len(each) // size * size].reshape(-1, size).mean(axis=1) for each in (steps, values))


def largest(arm, ending):
    curves = [curve for name, curve in arm.curves.items() if name.startswith("watch/") and name.endswith(ending)]
    return curves[0].steps, np.max([curve.values for curve in curves], axis=0)


def draw_long_run(arms, path):
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    (loss, gap, device), (outlier, logit, host) = figure.subplots(2, 3, sharex=True)
    baseline = next(arm for arm in arms if arm.request.precision == BASELINE).curves[TRAIN_LOSS]
    for arm in arms:
        own, name = arm.curves[TRAIN_LOSS], arm.request.precision
        loss.plot(*binned(own.steps, own.values), label=name, **style(arm))
        if name != BASELINE:
            gap.plot(*binned(own.steps, parity.gap(own.values, baseline.values)), **style(arm))
        outlier.plot(*largest(arm, "/outlier"), **style(arm))
        logit.plot(*largest(arm, "/logit"), **style(arm))
        print(f"{arm.request}: {arm.manifest['seconds']:.0f} s, held-out loss {arm.final(HELD_OUT_LOSS):.4f}")
        for axes, key in ((device, "device_bytes"), (device, "device_reserved_bytes"), (host, "host_bytes")):
            if curve := arm.curves.get(f"memory/{key}"):
                axes.plot(
                    curve.steps, curve.values / MEBIBYTE, linestyle="--" if "reserved" in key else "-", **style(arm)
                )
                settled = curve.values[curve.steps >= SETTLING_SHARE * arm.request.steps] / MEBIBYTE
                print(f"  {key} after the first fifth: {settled.min():.1f} to {settled.max():.1f} MiB")
    titles = {
        loss: "Training loss, binned",
        gap: "Its gap to BF16, %",
        device: "GPU memory in use and (dashed) reserved, MiB",
        outlier: "SwiGLU product: largest channel over median",
        logit: "Largest attention logit",
        host: "Host memory, MiB",
    }
    for axes, title in titles.items():
        axes.set_title(title, fontsize=10)
        axes.grid(alpha=0.3)
    for axes in (device, host):
        axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    for axes in (outlier, logit, host):
        axes.set_xlabel("step")
    gap.axhline(0, color="grey", linewidth=0.6)
    loss.legend()
    figure.savefig(path, dpi=90)


def draw_ladder(arms, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, labelled = figure.subplots(), set()
    for arm in arms:
        inputs, name = arm.manifest["inputs"], arm.request.precision
        losses = arm.curves[HELD_OUT_LOSS].values[1:]
        rates = inputs["train"]["learning_rate"] * inputs["stability"]["factor"] ** np.arange(len(losses))
        axes.plot(rates, losses, marker=".", alpha=0.7, label=None if name in labelled else name, **style(arm))
        labelled.add(name)
    axes.set(xscale="log", yscale="log", xlabel="learning rate of the rung", ylabel="held-out loss at its end")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    folder, output = map(Path, sys.argv[1:])
    found = [read_arm(each.parent) for each in sorted(folder.glob("*/manifest.json"))]
    for variant, draw, name in ((LONG, draw_long_run, "long-run.png"), (LADDER, draw_ladder, "ladder.png")):
        if chosen := [arm for arm in found if arm.request.variant == variant]:
            draw(chosen, output / name)
