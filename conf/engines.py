"""The one list of the engines, which train arms. `engine.kind` chooses the class of their settings.

Every class has `ranks`, the devices that an arm takes; `implementation`, the engine's own class; and `built_in_loop`,
which is true if fp8gate builds the model and takes its steps, so that it can also check and time them apart.
`why_no_forks` is None if an arm can start from a state that its baseline saved.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from fp8gate.conf.command import CommandConfig
from fp8gate.conf.deepspeed import DeepSpeedConfig
from fp8gate.conf.ranks import ExpertParallelConfig


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    implementation: ClassVar[str] = "fp8gate.stages.training.engines.local:LocalEngine"
    built_in_loop: ClassVar[bool] = True
    why_no_forks: ClassVar[None] = None

    kind: Literal["torch"]
    ranks: int

    def __post_init__(self) -> None:
        if self.ranks != 1:
            raise ValueError(f"ranks must be 1 for engine=torch, got {self.ranks}")


AnyEngineConfig = EngineConfig | DeepSpeedConfig | ExpertParallelConfig | CommandConfig
ENGINES = {
    "torch": EngineConfig,
    "deepspeed": DeepSpeedConfig,
    "expert_parallel": ExpertParallelConfig,
    "command": CommandConfig,
}
