"""The settings of `engine=deepspeed`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from fp8gate.conf.ranges import within


@dataclass(frozen=True, kw_only=True)
class DeepSpeedConfig:
    implementation: ClassVar[str] = "fp8gate.stages.training.engines.deepspeed:DeepSpeedEngine"
    built_in_loop: ClassVar[bool] = True

    kind: Literal["deepspeed"]
    ranks: int
    zero: int | None = None
    """The ZeRO stage. If unset: that of `config`, and else 2."""
    config: str | None = None
    """A DeepSpeed JSON file."""
    launcher: tuple[str, ...] = ()
    """A command that starts the ranks on several nodes. If empty, they start on this machine."""
    address: str = "127.0.0.1"
    """Of this machine, as the launcher's nodes reach it."""
    collectives: Literal["nccl", "gloo"] | None = None
    """If unset: NCCL on GPUs, and else Gloo."""
    timeout: float = 900.0
    """Seconds without progress after which the ranks count as hung."""

    def __post_init__(self) -> None:
        within(self, ranks=(1, 65536), zero=(1, 3), timeout=(1, 86400))
        if self.address != "127.0.0.1" and not self.launcher:
            raise ValueError("address is for the ranks of a launcher; set engine.launcher, or leave it out")

    @property
    def why_no_forks(self) -> str | None:
        return "the ranks of engine.launcher need not share a disk, or meet their own again" if self.launcher else None
