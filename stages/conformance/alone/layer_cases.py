"""The scripts that a linear layer is put through."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fp8gate.kernels.recipes import ROLES, Recipe
from fp8gate.stages.conformance.alone.layer_script import LayerCase, Step
from fp8gate.stages.conformance.alone.subjects import LayerSubject
from fp8gate.stages.conformance.sample_tensors import (
    at_unit_scale,
    codes_and_ties,
    draw,
    in_bf16,
    round_up,
    stream,
    with_amax,
)

TILE = 128
"""Every side of a core case is a multiple of this."""
LONG_K = 4096
"""On positive data, Hopper's narrow sum loses 7% by here, and one promoted every 128 products under 0.1%."""
ROUNDS = 75
"""Of two steps each. A fault in one call of twenty escapes 150 calls once in 2,000 checks."""
OVERFLOWING_AMAX = 2.0**-122
"""448 divided by this is beyond FP32. An infinite scale turns each zero into NaN."""
QUICK_EXPIRY, THOROUGH_EXPIRY = 64, 2048
"""Steps: the longest amax history that is run until an old amax leaves it."""


@dataclass(frozen=True)
class LayerSpec:
    """One step on random data."""

    name: str
    shape: tuple[int, int, int]
    """Tokens, inputs, outputs."""
    data: str = "varied"
    exponents: tuple[int, int, int] = (0, -4, -8)
    """Of the sizes of x, the weights and dy."""
    layout: str = "contiguous"
    action: str = "train"


def plans(subject: LayerSubject, thorough: bool) -> Iterator[LayerSpec]:
    cube, few = (TILE, TILE, TILE), TILE if thorough else 32
    yield LayerSpec("varied magnitudes", (256, 256, 256))
    yield LayerSpec("heavy tails", (128, 384, 256), "heavy")
    yield LayerSpec("zero blocks", (256, 256, 256) if thorough else cube, "sparse")
    yield LayerSpec("gradients near 1e-9", cube, exponents=(0, -4, -30))
    yield LayerSpec("everything near 1e-14", cube, "normal", (-48, -48, -48))
    for index, role in enumerate(ROLES):
        for size, exponent, others in (("tiny", -105, 16), ("huge", 90, -8)):
            x, weight, dy = (exponent if each == index else others for each in range(3))
            yield LayerSpec(f"{size} {role}", cube, "normal", (x, weight, dy))
    for gemm, shape in {"fprop": (few, LONG_K, few), "dgrad": (few, few, LONG_K), "wgrad": (LONG_K, few, few)}.items():
        # On positive data a sum that is never promoted loses several percent by right, which would hide other faults.
        declared = subject.accumulations[gemm]
        narrow = declared.model != "fp32" and declared.promote_every is None
        yield LayerSpec(f"long K in {gemm}", shape, "normal" if narrow else "positive")
    yield LayerSpec("ragged", (133, 171, 77))
    yield LayerSpec("ragged and padded", (45, 300, 150), layout="padded")
    yield LayerSpec("transposed", (128, 256, 128), layout="transposed")
    yield LayerSpec("a batch axis", (128, 128, 256), action="batched")
    if thorough:
        yield LayerSpec("many tiles", (1152, 640, 384))
        yield LayerSpec("multiples of 32", (96, 160, 224))
        yield LayerSpec("multiples of 16", (144, 48, 272))
        yield LayerSpec("one token", (1, 128, 128))
        yield LayerSpec("strided", cube, layout="strided")


def gemm_cases(subject: LayerSubject, seed: int, thorough: bool) -> Iterator[LayerCase]:
    """Cases of one checked step, which judge the three GEMMs."""
    recipe, side = subject.recipe, round_up(TILE, subject.multiple)
    for plan in plans(subject, thorough):
        tokens, inputs, outputs = (round_up(length, subject.multiple) for length in plan.shape)
        random = stream(seed, plan.name)
        sides = ((tokens, inputs), (outputs, inputs), (tokens, outputs))
        x, weight, dy = (draw(plan.data, *each, random) * 2.0**e for each, e in zip(sides, plan.exponents, strict=True))
        core = plan.layout == "contiguous" and plan.action == "train" and not any(n % TILE for n in plan.shape)
        steps = _primed(Step(in_bf16(x), in_bf16(weight), in_bf16(dy), plan.action), recipe)
        yield LayerCase(plan.name, steps, need="core" if core else "extra", layout=plan.layout)
    for role in ROLES:
        name, random = recipe.format(role), stream(seed, role)
        sweep = at_unit_scale(in_bf16(codes_and_ties(name, step=2.0**-7)), name, side, random) / 64
        # A power-of-two scale from the wrong block changes only what underflows, so some of every block must.
        wild = draw("wild", 2 * side, 2 * side, random) if thorough else draw("wild", side, side, random)
        for title, values in (("every code and tie", sweep), ("the whole range", wild)):
            # Multiplied by the identity, each value reaches the output alone.
            x, weight, dy = (values if each == role else torch.eye(len(values)) for each in ROLES)
            yield LayerCase(f"{title} of the {role}", _primed(Step(x, weight, dy), recipe))


def _primed(step: Step, recipe: Recipe) -> tuple[Step, ...]:
    return (replace(step, action="unchecked"), step) if recipe.history else (step,)


def life_cases(subject: LayerSubject, seed: int, thorough: bool, any_shape: bool) -> Iterator[LayerCase]:
    """Cases of many steps, which judge what a layer keeps between them. One that takes `any_shape` gets small ones."""
    recipe, random, side = subject.recipe, stream(seed, "life"), round_up(TILE, subject.multiple)
    small = round_up(32, subject.multiple) if any_shape else side

    def step(size: float, note: str = "", action: str = "train", tokens: int = side, width: int = side) -> Step:
        """New weights and data. Sizes differ by no power of two, so a stale scale rounds differently."""
        sides = ((tokens, width), (width, width), (tokens, width))
        amaxes = (3 * size, 0.11 * size, 1.3e-4 * size)
        x, weight, dy = (with_amax(draw("varied", *each, random), a) for each, a in zip(sides, amaxes, strict=True))
        return Step(x, weight, dy, action, note)

    def on_weights_of(earlier: Step, later: Step) -> Step:
        return replace(later, weight=earlier.weight)

    steps = [
        step(1, "the first"),
        step(1, "after the weights were updated"),
        step(5.3, "as magnitudes rise"),
        step(0.013, "as magnitudes fall"),
        step(0.017, "after magnitudes fell", tokens=2 * side),
        step(23, "as magnitudes rise", "frozen_input"),
        step(59, "as magnitudes rise", "frozen_weight"),
        steady := step(59, "after a step with frozen weights"),
        on_weights_of(steady, step(37, "on unchanged weights")),
        step(2900, "on larger values and updated weights", "evaluate"),
        step(59, "after an evaluation on larger values"),
        step(7, "a second time, on updated weights", "evaluate"),
        step(11, "", "resume"),
        step(59),
        step(59, "", "recompute"),
        first := step(59, "", "overlap"),
        on_weights_of(first, step(59, "", "accumulate")),
        # A layer that advances its scales in the forward pass needs a checkpoint function of its own, as TE's does.
        replace(step(170, "as magnitudes rise", "recompute"), lenient=bool(recipe.history) and not subject.built_in),
        step(170, "after a recomputed step"),
        replace(step(170, "", "write_data"), lenient=not subject.built_in),
    ]
    yield LayerCase("a layer's life", tuple(steps), check="life")

    zeros = step(1, "all zeros").holding(torch.zeros(side, side) for _ in ROLES)
    yield LayerCase("zeros first", (zeros, step(1, "after all zeros"), step(1)), check="life")
    if 0 < recipe.history <= (THOROUGH_EXPIRY if thorough else QUICK_EXPIRY):
        spike, calm = (step(size, tokens=small, width=small) for size in (37, 1))
        wait = [replace(calm, action="unchecked", times=recipe.history - 1)] if recipe.history > 1 else []
        last, gone = replace(calm, note="the last to see an old amax"), replace(calm, note="once an old amax has left")
        yield LayerCase("an amax leaves the history", (spike, *wait, last, gone), check="life")

    for index, role in enumerate(ROLES):
        for value in (math.nan, math.inf):
            clean = step(1, tokens=small, width=small)
            tensors = [each.clone() for each in clean.tensors]
            tensors[index][3, 5] = value
            after = replace(clean, note=f"the one after {value}")
            script = (*_primed(clean, recipe)[:-1], clean.holding(tensors), after)
            yield LayerCase(f"{value} in the {role}", script, check="non-finite", need="extra")

    yield LayerCase("a bias", _primed(step(1, action="biased"), recipe), check="bias", need="optional")
    for index, role in enumerate(ROLES):
        plain = step(1, action="extreme", tokens=small, width=small)
        tensors = [each.clone() for each in plain.tensors]
        tensors[index] = with_amax(tensors[index], OVERFLOWING_AMAX)
        tensors[index][::2, ::3] = 0
        script = _primed(plain.holding(tensors), recipe)
        yield LayerCase(f"the {role} near the least float", script, check="non-finite", need="extra")

    # Weights and magnitudes alternate, so a cache or a scale that goes stale only after many steps shows too.
    wide = round_up(2 * TILE if thorough else TILE, subject.multiple)
    pair = tuple(step(size, tokens=wide, width=wide) for size in (1, 0.37))
    yield LayerCase("repeated calls", pair, check="repeats", rounds=ROUNDS)

    if thorough and subject.device.type == "cpu":
        # On a GPU, a kernel that is launched on nothing may take the process down with it.
        full = step(1, "", "unchecked")
        empty = replace(full, x=full.x[:0], dy=full.dy[:0], action="train")
        yield LayerCase("no tokens", (full, empty), check="life", need="optional")
