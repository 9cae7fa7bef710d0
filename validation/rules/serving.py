"""Does FP8 inference answer like BF16? Both saw the same held-out windows of tokens, and each window is one pair."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fp8gate.validation.curve import Floats
from fp8gate.validation.findings import Finding, Status, worst
from fp8gate.validation.rules.parity import Estimate, gap, paired
from fp8gate.validation.stage_names import SERVING

CHECKPOINT = "checkpoint"
"""The subject of the findings where no recipe trained the weights."""
VARIANTS = ("ocp", "ocp_kv", "fnuz", "fnuz_kv")
MEASURES = {
    "loss": ("loss gap", "%"),
    "kl": ("KL divergence as a share of the BF16 loss", "%"),
    "accuracy": ("top-1 accuracy lost", " points"),
    "agreement": ("top-1 disagreement with BF16", " points"),
}
"""Each with its words and unit. In all of them less is better."""
LEAST_WINDOWS = 8
UNSEEN_FLIPS = 4
"""Added to a count's variance. Where no answer flipped, the bound is then 4.6 in n, the exact one at 99%."""


@dataclass(frozen=True, eq=False)
class Answers:
    """Means over each window's tokens."""

    loss: Floats
    correct: Floats
    """The share of likeliest tokens that were the next one."""
    kl: Floats
    """From BF16's distribution, in nats."""
    disagreeing: Floats
    """The share of likeliest tokens that are not BF16's."""
    flipped: Floats
    """The share that are right where BF16 is wrong, or wrong where it is right."""


def estimates(candidate: Answers, baseline: Answers, tokens: int) -> dict[str, Estimate]:
    def counted(shares: Floats, events: Floats) -> Estimate:
        """A few windows can all show the same count by chance, which must not pass for certainty."""
        found, rate = paired(100 * shares), float(events.mean())
        least = 100 * math.sqrt(tokens * rate * (1 - rate) + UNSEEN_FLIPS) / tokens
        return replace(found, standard_error=max(found.standard_error, least))

    losses = float(candidate.loss.mean()), float(baseline.loss.mean())
    # The gap is between two means. Each window adds its first-order share of the noise.
    gaps = gap(*losses) + 100 * (candidate.loss / losses[0] - baseline.loss / losses[1])
    return {
        "loss": paired(gaps),
        "kl": paired(100 * candidate.kl / losses[1]),
        "accuracy": counted(baseline.correct - candidate.correct, candidate.flipped),
        "agreement": counted(candidate.disagreeing, candidate.disagreeing),
    }


def judge_variant(
    variant: str, candidate: Answers, baseline: Answers, tokens: int, margins: Mapping[str, float], *, subject: str
) -> list[Finding]:
    """`margins` has one for each of `MEASURES`."""
    if broken := int(np.count_nonzero(~np.isfinite(candidate.loss + candidate.kl))):
        message = f"{describe(variant)}: the loss is NaN or infinite in {broken} of {len(candidate.loss)} windows"
        return [Finding(SERVING, f"{variant}/loss", subject, Status.FAIL, message, limit=margins["loss"])]
    own = {
        "loss": {"fp8": float(candidate.loss.mean()), "bf16": float(baseline.loss.mean())},
        "kl": {"nats": float(candidate.kl.mean())},
        "accuracy": {"fp8": 100 * float(candidate.correct.mean()), "bf16": 100 * float(baseline.correct.mean())},
        "agreement": {"percent": 100 - 100 * float(candidate.disagreeing.mean())},
    }
    findings = []
    for measure, found in estimates(candidate, baseline, tokens).items():
        (words, unit), margin = MEASURES[measure], margins[measure]
        status = found.against(margin)
        message = f"{describe(variant)}: {words} {found.mean:+.2f}{unit} [{found.lower:+.2f}, {found.upper:+.2f}]"
        message += f" over {tokens:,} tokens, margin {margin:g}{unit}"
        if status is Status.INCONCLUSIVE:
            message += _outlook(found, margin, tokens)
        details = {"lower": found.lower, "upper": found.upper, "tokens": tokens, **own[measure]}
        check = f"{variant}/{measure}"
        findings.append(Finding(SERVING, check, subject, status, message, found.mean, margin, details=details))
    return findings


def _outlook(found: Estimate, margin: float, tokens: int) -> str:
    if abs(margin - found.mean) < found.reach / 30:
        return "; that is too close to the margin for more tokens to settle it"
    needed = tokens * (found.reach / (margin - found.mean)) ** 2
    return f"; about {max(float(f'{needed:.2g}'), tokens):,.0f} would settle it (serving.tokens)"


def judge_learned(baseline: Answers, vocabulary: int, least_progress: float, *, subject: str) -> Finding:
    """A model that knows nothing loses nothing in FP8."""
    loss, guessing = float(baseline.loss.mean()), math.log(vocabulary)
    progress = 100 * (1 - loss / guessing)
    status = Status.PASS if progress >= least_progress else Status.INCONCLUSIVE
    message = f"the BF16 loss is {loss:.4f}, where guessing gives {guessing:.2f}"
    if status is not Status.PASS:
        message += (
            f"; that is not {least_progress:g}% better, so the comparison means little: check that the model is "
            "trained and that the data has its tokenizer"
        )
    return Finding(SERVING, "baseline", subject, status, message, progress, least_progress, details={"loss": loss})


def describe(variant: str) -> str:
    flavour, _, cache = variant.partition("_")
    return flavour.upper() + " with an FP8 KV cache" * bool(cache)


def margins_of(findings: Iterable[Finding]) -> dict[str, float]:
    """What the gate keeps: the margin under which each variant and measure was judged."""
    return {
        each.check: each.limit
        for each in findings
        if each.stage == SERVING and each.check.partition("/")[2] in MEASURES and each.limit is not None
    }


def shortfalls(held: Mapping[str, float], variants: Sequence[str], largest: Mapping[str, float]) -> Iterator[str]:
    """Why a flow with the margins `held` is not what a policy asks for. `largest` is by measure."""
    if missing := [each for each in variants if any(f"{each}/{measure}" not in held for measure in MEASURES)]:
        yield f"its serving stage left out {', '.join(missing)}"
    for measure, (words, unit) in MEASURES.items():
        loosest = max((held.get(f"{each}/{measure}", 0.0) for each in variants), default=0.0)
        if not loosest <= largest[measure]:
            yield f"its serving margin for the {words} is {loosest:g}{unit}, above {largest[measure]:g}{unit}"


def table(findings: Iterable[Finding]) -> list[tuple[str, ...]]:
    """A head, and a row for each subject and variant. Empty if the stage measured nothing."""
    grouped: dict[tuple[str, str], dict[str, Finding]] = {}
    for each in findings:
        variant, _, measure = each.check.partition("/")
        if each.stage == SERVING and measure in MEASURES:
            grouped.setdefault((each.subject, variant), {})[measure] = each
    rows = [(*key, *_cells(found), worst(found.values()).upper()) for key, found in grouped.items()]
    head = ("served", "as", "loss gap, %", "KL, nats", "accuracy lost, points", "agreement, %", "verdict")
    return [head, *rows] if rows else []


def _cells(found: Mapping[str, Finding]) -> tuple[str, ...]:
    if len(found) < len(MEASURES):
        return ("not finite", "-", "-", "-")
    loss, accuracy = (
        f"{each.value:+.2f} [{each.details['lower']:+.2f}, {each.details['upper']:+.2f}]"
        for each in (found["loss"], found["accuracy"])
    )
    return loss, f"{found['kl'].details['nats']:.2g}", accuracy, f"{found['agreement'].details['percent']:.1f}"
