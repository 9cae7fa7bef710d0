"""A baseline against the approved one. A bug that hurts both arms cancels out of parity, and shows only here."""

from collections.abc import Mapping

from fp8gate.validation.arms import BASELINE
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.gate.evidence import APPROVED_BASELINE
from fp8gate.validation.rules import parity
from fp8gate.validation.stage_names import CONVERGENCE


def judge_against_approved(
    losses: Mapping[int, float], approved: Mapping[int, float], margin: float, *, source: str, cure: str
) -> Finding:
    """Both hold the last held-out loss by seed. `source` names the approved flow, and `cure` would approve this one.

    The seeds were planned for parity, not for this, so an open gap that seems to lie within the margin only warns.
    """
    shared = [seed for seed in losses if seed in approved]
    new, old = (parity.gap(list(side.values()), 1) for side in (losses, approved))
    details: dict[str, object] = {"against": source}
    if min(len(losses), len(approved)) < 2:
        gap, status = float(new.mean() - old.mean()), Status.INCONCLUSIVE
        measured = f"{gap:+.3f}%, with too few seeds for bounds"
    else:
        gaps = parity.gap([losses[seed] for seed in shared], [approved[seed] for seed in shared])
        estimate = parity.paired(gaps) if len(shared) > 1 else parity.unpaired(new, old)
        gap, status, measured = estimate.mean, estimate.against(margin), str(estimate)
        details |= {"lower": estimate.lower, "upper": estimate.upper, "runs": estimate.runs}
    message = f"the baseline's held-out loss against that of {source}: gap {measured}, margin {margin:g}%"
    if status is Status.INCONCLUSIVE and gap <= margin:
        status, message = Status.WARN, f"{message}; the seeds are too few to exclude a worse baseline"
    elif status is not Status.PASS:
        message += (
            f"; BF16 training itself {'is' if status is Status.FAIL else 'seems'} worse. If that is meant: {cure}"
        )
    return Finding(CONVERGENCE, APPROVED_BASELINE, BASELINE, status, message, gap, margin, details=details)
