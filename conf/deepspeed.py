"""The settings of `engine=deepspeed`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from fp8gate.conf.ranges import within
from fp8gate.conf.ranks import RanksConfig


@dataclass(frozen=True, kw_only=True)
class DeepSpeedConfig(RanksConfig):
    implementation: ClassVar[str] = "fp8gate.stages.training.engines.deepspeed:DeepSpeedEngine"

    kind: Literal["deepspeed"]
    zero: int | None = None
    """The ZeRO stage. If unset: that of `config`, and else 2."""
    config: str | None = None
    """A DeepSpeed JSON file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        within(self, zero=(1, 3))
