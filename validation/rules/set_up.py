"""Mistakes in a set-up that its first baselines show. They are errors: they say nothing about the commit's FP8."""

from collections.abc import Sequence

from fp8gate.validation.arms import Arm
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.pairs import require_sound

NOT_BF16 = ("FP32 baseline", "ran in FP16")
"""How the probes' audit words a baseline in another precision."""
ONE_STEP_TOO_MANY = (
    "make the loop stop one step earlier, and evaluate after its last update: "
    "a loop that counts from 0 and ends at `step > max_steps` takes one too many"
)


def require_fit(baselines: Sequence[Arm]) -> None:
    """Raises `CannotJudge` with the cure. `baselines` are whole runs of different seeds."""
    for arm in baselines:
        require_sound(arm)
        _require_length(arm)
        _require_bf16(arm)
    starts = [arm.manifest.get("first_batch") for arm in baselines]
    if len(starts) > 1 and starts[0] and len(set(starts)) == 1:
        raise CannotJudge(
            f"seeds {' and '.join(str(arm.request.seed) for arm in baselines)} start on the same batch, so the seed "
            "does not change the data's order, and the noise between runs would be underestimated; pass {seed} to the "
            "sampler or shuffle as well as to the weights, and call fp8gate.attach after any warm-up on dummy data"
        )


def _require_length(arm: Arm) -> None:
    asked = arm.request.steps
    if (taken := arm.manifest.get("steps_done", asked)) > asked:
        cure = ONE_STEP_TOO_MANY if taken == asked + 1 else "pass {steps} to the option that ends its loop"
        raise CannotJudge(f"the trainer took {taken} optimiser steps where {{steps}} was {asked}; {cure}")


def _require_bf16(arm: Arm) -> None:
    """A baseline that runs in FP8 stays a failure: there the code does compute something wrongly."""
    # On a CPU, fp8gate's own loop lets FP32 stand in for BF16 in a model's own layers.
    for each in arm.findings if arm.manifest.get("attached") else ():
        if each.check == "audit" and any(words in each.message for words in NOT_BF16):
            cure = "run every arm under torch.autocast with dtype=torch.bfloat16, on a CPU too"
            raise CannotJudge(f"the baseline runs in FP32 or FP16, not in BF16; {cure} ({each.message})")
