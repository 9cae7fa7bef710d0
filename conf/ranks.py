"""The settings of the engines that run fp8gate's own loop on a group of ranks."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from fp8gate.conf.ranges import within


@dataclass(frozen=True, kw_only=True)
class RanksConfig:
    built_in_loop: ClassVar[bool] = True

    ranks: int
    launcher: tuple[str, ...] = ()
    """A command that starts the ranks on several nodes. If empty, they start on this machine."""
    address: str = "127.0.0.1"
    """Of this machine, as the launcher's nodes reach it."""
    collectives: Literal["nccl", "gloo"] | None = None
    """If unset: NCCL on GPUs, and else Gloo."""
    timeout: float = 900.0
    """Seconds without progress after which the ranks count as hung."""

    def __post_init__(self) -> None:
        within(self, ranks=(1, 65536), timeout=(1, 86400))
        if self.address != "127.0.0.1" and not self.launcher:
            raise ValueError("address is for the ranks of a launcher; set engine.launcher, or leave it out")

    @property
    def why_no_forks(self) -> str | None:
        return "the ranks of engine.launcher need not share a disk, or meet their own again" if self.launcher else None


@dataclass(frozen=True, kw_only=True)
class ExpertParallelConfig(RanksConfig):
    implementation: ClassVar[str] = "fp8gate.stages.training.engines.expert_parallel:ExpertParallelEngine"

    kind: Literal["expert_parallel"]
