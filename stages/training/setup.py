"""What an engine finds on the machine that will train."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Setup:
    hardware: dict[str, str]
    versions: dict[str, str]
    variables: dict[str, str]
    code_digest: str
    data_digest: str
    workload_digest: str | None
    """Of the user's code and initial weights; None if the workload is built in."""
    parameters: int
    epochs: float | None
    """How often the longest arm goes through the training data."""
    backends: dict[str, str]
    """By recipe, the backend that runs it."""
    emulated: tuple[str, ...]
    """The recipes that run without FP8 hardware."""
    engine: dict[str, Any] | None = None
    """DeepSpeed's settings, with the user's file read in."""
    notes: tuple[str, ...] = ()
    """What the user should know before the work starts."""
    tree_digest: str | None = None
    """Of the user's files that must not change during the flow."""
    held_out_tokens: int | None = None
    held_out_examples: int | None = None
    """One of the two is set if fp8gate evaluates: the second where an example is not a run of tokens."""

    def backend_label(self, recipe: str) -> str:
        name = self.backends[recipe]
        return f"{name} (emulated)" if recipe in self.emulated and name != "emulated" else name

    fp8_share: float | None = None
    """Of the GEMM FLOPs, in the layers that the settings select. What ran is measured by the probes."""
