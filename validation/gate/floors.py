"""What makes a pass worth something. A commit's own settings choose these, so every policy has a floor on each."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.stage_names import CONVERGENCE, SERVING, STABILITY

if TYPE_CHECKING:
    from fp8gate.validation.gate.policy import Policy

UNITS = {
    "least_progress": "percent as its baseline's progress",
    "least_fp8_share": "of its GEMM FLOPs in FP8",
    "least_fp8_step_share": "of its steps in FP8",
    "least_held_out_tokens": "held-out tokens",
    "least_held_out_examples": "held-out examples",
    "least_probes": "probes in a run",
}
BINDING_WHEN_SET = ("least_progress", "least_fp8_share")


def binding(usual: Mapping[str, Any], own: Mapping[str, Any]) -> tuple[str, ...]:
    """The floors that a policy file insists on, so that evidence which cannot show one does not count."""
    return tuple(key for key in UNITS if key in own and (key in BINDING_WHEN_SET or own[key] > usual[key]))


def shortfalls(flow: Evidence, policy: "Policy") -> Iterator[str]:
    for key, has in _figures(flow, policy).items():
        least = getattr(policy, key)
        if has is None and least and key in policy.binding:
            yield f"nothing shows that it has {least:,} {UNITS[key]} ({key})"
        elif has is not None and not round(has, 4) >= least:
            yield f"it has {round(has, 4):,} {UNITS[key]}, under {least:,} ({key})"
    for name, fields in flow.altered.items() if not policy.allow_altered_recipes else ():
        yield (
            f"its {name} is not the standard recipe, but differs in {', '.join(fields)}: "
            "give it a name of its own (or allow_altered_recipes)"
        )


def _figures(flow: Evidence, policy: "Policy") -> dict[str, float | None]:
    """By floor that bears on the policy's stages, what the flow has; None if its evidence cannot show that."""
    figures: dict[str, float | None] = {
        "least_fp8_share": flow.fp8_share if flow.fp8_share or flow.fp8_shares else None
    }
    insists = "least_progress" in policy.binding
    if insists or {CONVERGENCE, SERVING} & {*policy.stages}:
        # A comparison of bare logs has no engine, and does not see where the training began.
        figures["least_progress"] = max(flow.least_progress, flow.progress or 0.0) if flow.engine or insists else None
    if {CONVERGENCE, STABILITY} & {*policy.stages}:
        figures |= {"least_fp8_step_share": flow.fp8_step_share, "least_probes": flow.probes}
        if flow.held_out_examples is None:
            figures["least_held_out_tokens"] = flow.held_out_tokens
        if flow.held_out_tokens is None:
            figures["least_held_out_examples"] = flow.held_out_examples
    return figures
