"""Trying new settings on one short arm, with the baselines that show a set-up's mistakes."""

from dataclasses import replace

from fp8gate.conf.schema import Config
from fp8gate.stages.paired_training import pair_requests
from fp8gate.stages.protocol import Work
from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, Request
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import Pair, breakdown
from fp8gate.validation.rules.pairing import UNSEEN, judge_arms

STAGE = "first try"
STEPS = 50
"""A trainer that evaluates every 10, 25 or 50 steps does so at the last one."""
SEEDS = (3_000_000, 3_000_001)


def shortened(config: Config) -> Config:
    train, parity = replace(config.train, steps=min(config.train.steps, STEPS)), replace(config.parity, design="whole")
    return replace(config, recipes=config.recipes[:1], train=train, parity=parity)


def try_out(work: Work) -> list[Finding]:
    """`work` has `shortened` settings. A second baseline shows whether another trainer heeds its seed."""
    config, recipe = work.config, work.config.recipes[0]
    requests = pair_requests([recipe], SEEDS[:1], steps := config.train.steps)
    second = [] if config.engine.built_in_loop else [Request(BASELINE, SEEDS[1], steps)]
    work.train([*requests, *second], f"trying {steps} steps of {recipe} beside {BASELINE}")
    if not all(each in work.arms for each in (*requests, *second)):
        return []
    pair = Pair(*(work.arms[each] for each in requests))
    found = [each for each in pair.candidate.findings if each.status is not Status.PASS or each.check == "audit"]
    if pair.candidate.manifest.get("attached") is False:
        cure = "add `fp8gate.attach(model)` after the model is converted, or the gate will refuse its flows"
        found.append(Finding(STAGE, "attach", recipe, Status.INCONCLUSIVE, f"{UNSEEN}; {cure}"))
        found += [each for each in judge_arms([pair]) if each.status is Status.FAIL]
    else:
        found += [each for each in judge_arms([pair]) if each.status is not Status.PASS]
    if (step := breakdown(pair.candidate)) is not None:
        return [*found, Finding(STAGE, "training", recipe, Status.FAIL, f"it diverged at step {step}; BF16 did not")]
    ends = " and ".join(f"{arm.final(HELD_OUT_LOSS):.4g}" for arm in (pair.candidate, pair.baseline))
    message = f"after {steps} steps, the held-out losses of FP8 and BF16 are {ends}"
    return [*found, Finding(STAGE, "training", recipe, Status.PASS, message)]
