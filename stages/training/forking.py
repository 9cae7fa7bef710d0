"""The two ends of a fork: a baseline that saves its state on the way, and an arm that starts from such a state."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fp8gate.conf.schema import TrainConfig
from fp8gate.stages.training.arm import LoopHooks, Probes
from fp8gate.stages.training.checkpoints import Checkpoints
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.arms import Sink
from fp8gate.validation.errors import CannotJudge


@dataclass(frozen=True, kw_only=True)
class ForkedTraining(TrainConfig):
    """The baseline's schedule, with FP8 from the fork on."""

    fork: int

    @property
    def bf16_steps(self) -> int:
        return self.fork


class SaveStates(LoopHooks):
    def __init__(self, trainer: Trainer, folders: Mapping[int, Path]) -> None:
        """`folders` are by the step after which the state goes there."""
        self.trainer, self.folders = trainer, folders

    def pauses_after(self, step: int) -> bool:
        return step in self.folders

    def goes_on(self) -> bool:
        trainer = self.trainer
        if folder := self.folders.get(trainer.steps_done):
            Checkpoints(folder, trainer.rank).write(trainer.steps_done, {"trainer": trainer.state_dict()})
        return True


class StartFromState(LoopHooks):
    def __init__(self, trainer: Trainer, folder: Path, step: int) -> None:
        self.trainer, self.folder, self.step = trainer, folder, step

    def begin(self, probes: Probes, sink: Sink) -> Sink:
        content = Checkpoints(self.folder, self.trainer.rank).read(self.step)
        if not all(self.trainer.of_all_ranks(content is not None)):
            raise CannotJudge(f"the baseline's state is damaged; delete {self.folder.parent} and run again")
        assert content
        self.trainer.load_state_dict(content["trainer"])
        return sink
