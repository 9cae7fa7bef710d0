"""What fp8gate's own loop guarantees by construction must be checked of another trainer's arms."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fp8gate.validation.arms import TRAIN_LOSS, Arm
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import Pair
from fp8gate.validation.rules.forks import USE_WHOLE
from fp8gate.validation.stage_names import CONVERGENCE

UNSEEN = (
    "the trainer does not call fp8gate.attach, so nothing shows which layers ran in FP8, whether their GEMMs are "
    "right, or that the runs came from this tree"
)
SHARED = ("config", "tokens", "topology", "hardware", "versions")
"""What the two arms of a pair must have in common."""
SHARED_WITH_A_FORK = ("topology", "hardware", "versions")
"""A fork sees fewer tokens, and starts at another learning rate."""
LATE_SHARE = 0.02
"""Of the run. A fork that enters FP8 this late misses about as much of the gap."""
SURE_TIES = 10
"""Fewer logged losses than this may tie through rounding."""


def judge_arms(pairs: Sequence[Pair], forks: Sequence[Pair] = ()) -> list[Finding]:
    """Nothing for the arms of fp8gate's own loop."""
    first = (*pairs, *forks)[0].candidate
    if "attached" not in first.manifest:
        return []
    subject = first.request.precision
    checks = {"attestation": _attestation([*pairs, *forks]), "pairing": _pairing(pairs, forks)}
    return [Finding(CONVERGENCE, check, subject, *outcome) for check, outcome in checks.items()]


def _attestation(pairs: Sequence[Pair]) -> tuple[Status, str]:
    arms = dict.fromkeys(each for pair in pairs for each in (pair.candidate, pair.baseline))
    for arm in arms:
        if not arm.manifest["attached"]:
            return Status.WARN, f"unattested: {UNSEEN}"
        if not arm.manifest["attested"]:
            cure = "commit it, install it, or name its folder in engine.inputs"
            return Status.WARN, f"unattested: in {arm.request}, {arm.manifest['foreign'][0]}; {cure}"
    return Status.PASS, f"attach saw all {len(arms)} arms run this tree's code"


def _pairing(pairs: Sequence[Pair], forks: Sequence[Pair]) -> tuple[Status, str]:
    for pair in (*pairs, *forks):
        candidate, baseline = pair.candidate, pair.baseline
        if _same_losses(candidate, baseline) and (not candidate.request.fork or _followed(pair).size >= SURE_TIES):
            return Status.FAIL, f"the trainer ignores the FP8 flag: {candidate.request} has its baseline's every loss"
        for key in SHARED_WITH_A_FORK if candidate.request.fork else SHARED:
            if (ours := candidate.manifest.get(key)) != (theirs := baseline.manifest.get(key)):
                if isinstance(ours, dict) and isinstance(theirs, dict):
                    key = next(each for each in (*ours, *theirs) if ours.get(each) != theirs.get(each))
                    ours, theirs = ours.get(key), theirs.get(key)
                differs = f"{candidate.request} has {key} {ours}, and its baseline {theirs}"
                return Status.INCONCLUSIVE, f"{differs}; the arms must differ in precision only"
    for step in sorted({pair.candidate.request.fork for pair in forks}):
        # One seed's losses may tie by chance, but a trainer that is late is late for all.
        if until := min(_late_until(pair) for pair in forks if pair.candidate.request.fork == step):
            return (
                Status.INCONCLUSIVE,
                f"the forks after step {step} log no loss that differs from their baseline's up to step {until}; "
                f"a fork must start from the state of {{fork}} and run FP8 at once, or else use {USE_WHOLE}",
            )
    for one, other in itertools.combinations(dict.fromkeys(pair.baseline for pair in (*pairs, *forks)), 2):
        start, other_start = ([arm.manifest.get(key) for key in ("seed", "first_batch")] for arm in (one, other))
        if _same_losses(one, other) or (start == other_start and one.manifest["attached"]):
            seeds = f"seeds {one.request.seed} and {other.request.seed}"
            return (
                Status.INCONCLUSIVE,
                f"{seeds} give the same run, which hides the noise; use {{seed}}",
            )
    if any(pair.candidate.manifest.get("first_batch") != pair.baseline.manifest.get("first_batch") for pair in pairs):
        return (
            Status.WARN,
            "the arms of a pair start on different batches, which adds noise",
        )
    return Status.PASS, "the seeds give different runs, and no difference but precision was seen within a pair"


def _late_until(fork: Pair) -> int:
    """The logged step up to which a fork was skipped or still in BF16, or 0 if nothing shows that it was late."""
    request, followed = fork.candidate.request, _followed(fork)
    if not followed.size:
        return 0
    steps, tied = _ties(fork)
    after = tied[steps > followed[-1]][: max(followed.size, SURE_TIES)]
    if not after.size:
        return int(followed[-1])
    # In a log with few digits, ties thin out slowly. After a late start they end at once.
    late = followed.size > 1 and followed[-1] > request.fork + LATE_SHARE * request.steps and after.mean() <= 0.1
    return int(followed[-1]) if late else 0


def _followed(fork: Pair) -> NDArray[np.int64]:
    """The baseline's logged steps from the fork on, until the fork logs a loss of its own."""
    steps, tied = _ties(fork)
    logged = fork.baseline.curves[TRAIN_LOSS].steps
    own = min(steps[~tied], default=np.inf)
    return np.asarray(logged[(logged > fork.candidate.request.fork) & (logged < own)], dtype=np.int64)


def _ties(fork: Pair) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """A fork's logged steps, and at which of them it has its baseline's loss."""
    ours, theirs = (arm.curves[TRAIN_LOSS] for arm in (fork.candidate, fork.baseline))
    known = dict(zip(theirs.steps.tolist(), theirs.values.tolist(), strict=True))
    tied = [known.get(step) == loss for step, loss in zip(ours.steps.tolist(), ours.values.tolist(), strict=True)]
    later = ours.steps > fork.candidate.request.fork
    return np.asarray(ours.steps[later], dtype=np.int64), np.array(tied, dtype=bool)[later]


def _same_losses(one: Arm, other: Arm) -> bool:
    """From the fork on, if `one` is a fork."""
    ours, theirs = (arm.curves[TRAIN_LOSS] for arm in (one, other))
    fork = one.request.fork or -1
    return bool(np.array_equal(ours.values[ours.steps > fork], theirs.values[theirs.steps > fork]))
