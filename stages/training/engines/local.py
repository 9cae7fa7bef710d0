"""`engine=torch`: fp8gate's own loop, in the worker's process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend, Unsupported, open_backend
from fp8gate.kernels.backends.own import Own
from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.training import environment
from fp8gate.stages.training.data.sources import held_out_size
from fp8gate.stages.training.engines.protocol import ArmJob, UserFiles
from fp8gate.stages.training.engines.run_arm import run_arm
from fp8gate.stages.training.environment import choose_device
from fp8gate.stages.training.graph_replay import ReplayingTrainer, can_replay
from fp8gate.stages.training.probes.flops import flop_shares
from fp8gate.stages.training.setup import Setup
from fp8gate.stages.training.trainer import Trainer
from fp8gate.stages.training.user_code.fingerprint import foreign_packages, require_same_code, survey_code
from fp8gate.stages.training.workload import open_workload
from fp8gate.validation.arms import Manifest, Sink
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

T = TypeVar("T")
MANY_EPOCHS = 4
"""Beyond this, a language model starts to learn its training data by heart."""


class LocalEngine:
    """A config made concrete on this machine: its device, its workload and a backend for each recipe."""

    settings: dict[str, Any] | None = None
    """DeepSpeed's settings, where it trains."""
    _selected_share: float | None = None
    """Of the GEMM FLOPs, as `rehearse` found it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.device = choose_device(config.device)
        self.workload = open_workload(config, self.device)
        try:
            self.backends = {name: self.backend(config.recipe[name]) for name in config.recipes}
        except Unsupported as error:
            raise CannotJudge(str(error)) from error

    def backend(self, recipe: Recipe) -> Backend:
        if self.workload.own_layers:
            return Own(recipe, self.device, self.workload.own_layers)
        return open_backend(self.config.backend, recipe, self.device)

    def trainer(self, config: Config, *, seed: int, backend: Backend | None) -> Trainer:
        """`config` is the engine's own, or differs from it in how it trains."""
        kind = ReplayingTrainer if can_replay(config, self.device, backend) else Trainer
        return kind(config, self.workload, self.device, seed=seed, backend=backend)

    def run(self, job: Callable[..., T], sink: Sink, *args: Any) -> T:
        """Call `job(engine, sink, *args)` where the engine's trainers live."""
        return job(self, sink, *args)

    def survey(self, files: UserFiles) -> Setup:
        config, data, model = self.config, self.workload.data, self.rehearse()
        longest = max(config.train.steps, config.stability.long_steps) * data.batch_size
        epochs = longest / data.examples if data.examples else 0.0
        repeats = f"the longest arm repeats the training data {epochs:.0f} times; give it more data"
        workload_digest, tree_digest = survey_code(config, model, files)
        tokens, examples = held_out_size(data)
        return Setup(
            hardware=environment.hardware(self.device),
            versions=environment.versions(),
            variables=environment.variables(),
            code_digest=environment.code_digest(),
            data_digest=data.digest,
            parameters=sum(each.numel() for each in model.parameters()),
            workload_digest=workload_digest,
            tree_digest=tree_digest,
            held_out_tokens=tokens,
            held_out_examples=examples,
            fp8_share=self._selected_share,
            epochs=epochs or None,
            backends={name: backend.name for name, backend in self.backends.items()},
            emulated=tuple(name for name, backend in self.backends.items() if backend.emulated),
            engine=self.settings,
            notes=(*[repeats] * (epochs > MANY_EPOCHS), *foreign_packages(config, files.root)),
        )

    def require_unchanged(self, setup: Setup, files: UserFiles) -> None:
        if (self.workload.data.digest, environment.code_digest()) != (setup.data_digest, setup.code_digest):
            raise CannotJudge("the data or the code changed while the flow was running; run it again")
        for key, own in (("hardware", environment.hardware(self.device)), ("versions", environment.versions())):
            if own != getattr(setup, key):
                raise CannotJudge(f"this worker has the {key} {own}, but the flow began with {getattr(setup, key)}")
        if self.settings != setup.engine:
            raise CannotJudge("engine.config changed while the flow was running; run it again")
        require_same_code(self.config, setup, files, self.imported_elsewhere() if setup.workload_digest else ())

    def imported_elsewhere(self) -> list[Path]:
        """The user's modules that other processes have imported to train for this engine."""
        return []

    def train(self, job: ArmJob, files: UserFiles, sink: Sink) -> tuple[Manifest, list[Finding]]:
        return self.run(run_arm, sink, job)

    def rehearse(self) -> nn.Module:
        """Build the model and compute one loss, refusing what the backends cannot take."""
        trainer, parts = self.trainer(self.config, seed=0, backend=None), self.config.train.accumulation
        layout, tokens = trainer.precision.layout, self.workload.tokens_per_step // parts
        if self.workload.data.batch_size % parts:
            raise CannotJudge(
                f"a batch of {self.workload.data.batch_size} does not divide by train.accumulation={parts}"
            )
        if narrow := [name for name, each in trainer.model.named_parameters() if each.element_size() < 4]:
            raise CannotJudge(f"the master weights must be FP32, but {narrow[0]} is not; build the model in FP32")
        for recipe, backend in self.backends.items():
            on = f"{recipe} on backend {backend.name}"
            if layout.uses_transformer_engine and backend.name != "te":
                raise CannotJudge(f"the model has Transformer Engine's layers, so it cannot run {on}")
            if self.workload.data.sequence_length and tokens % backend.multiple:
                raise CannotJudge(f"{on} needs a multiple of {backend.multiple} tokens in a micro-batch, not {tokens}")
            selected, left_out = layout.select(self.config.layers, backend.multiple)
            if not (selected or layout.fused):
                why = next((f"{name} is {why}" for name, why in left_out.items()), "see layers.include and exclude")
                raise CannotJudge(f"none of the model's {len(layout.masters)} linear layers would run {on}: {why}")
        with trainer.evaluating():
            loss = trainer.loss(trainer.micro_batches()[0])
        if not (isinstance(loss, Tensor) and loss.ndim == 0):
            raise CannotJudge(f"the loss must be a scalar tensor, got {getattr(loss, 'shape', type(loss).__name__)}")
        if not layout.fused:
            with trainer.evaluating():
                shares = flop_shares(trainer.precision.bf16, lambda: trainer.loss(trainer.micro_batches()[0]))
            chosen = (layout.select(self.config.layers, backend.multiple)[0] for backend in self.backends.values())
            self._selected_share = round(min(sum(shares.get(name, 0.0) for name in names) for names in chosen), 4)
        return trainer.model
