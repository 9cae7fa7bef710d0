"""`engine=command`: each arm is a run of the user's own trainer."""

import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from fp8gate.conf.command import CommandConfig
from fp8gate.conf.schema import Config
from fp8gate.stages.training import environment
from fp8gate.stages.training.engines.command.arm import order_for, run_trainer
from fp8gate.stages.training.engines.command.run_program import run_command
from fp8gate.stages.training.engines.protocol import ArmJob, UserFiles
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import Manifest, Sink
from fp8gate.validation.digests import digest
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

UNSEEN = "unseen"
"""The backend of a recipe, and the hardware, until `attach` tells."""
CODE_SUFFIXES = (".py", ".sh", ".sbatch", ".yaml", ".yml", ".toml", ".cu", ".cuh", ".cpp")
ENVIRONMENT_SECONDS = 600


class CommandEngine:
    def __init__(self, config: Config) -> None:
        assert isinstance(config.engine, CommandConfig)
        self.config, self._settings = config, config.engine

    def survey(self, files: UserFiles) -> Setup:
        config, settings = self.config, self._settings
        if missing := [name for name in config.recipes if settings.flags and name not in settings.flags]:
            raise CannotJudge(f"engine.flags has no {missing[0]}; add it, or choose with recipes=[...]")
        tree, local = files.tree(), runs_here(settings)
        elsewhere = {"device": "cpu", "name": f"{UNSEEN} hardware", "architecture": UNSEEN}
        no_reuse = "no arm is reused, since its libraries cannot be seen from here; set engine.environment"
        return Setup(
            hardware=environment.hardware(environment.choose_device(config.device)) if local else elsewhere,
            versions=environment.versions() if local else {},
            variables=environment.variables(),
            code_digest=_code_digest(tree),
            data_digest=digest(self._inputs(files)),
            workload_digest=digest([tree, _environment(settings)]),
            parameters=0,
            epochs=None,
            backends=dict.fromkeys(config.recipes, UNSEEN),
            emulated=(),
            notes=() if local or settings.environment else (no_reuse,),
        )

    def require_unchanged(self, setup: Setup, files: UserFiles) -> None:
        if (_code_digest(files.tree()), digest(self._inputs(files))) != (setup.code_digest, setup.data_digest):
            raise CannotJudge("code or inputs changed while the flow ran; git must ignore what the trainer writes")

    def train(self, job: ArmJob, files: UserFiles, sink: Sink) -> tuple[Manifest, list[Finding]]:
        request, outputs = job.request, job.outputs
        assert outputs
        sources = {path: value for path, value in (self._inputs(files) | files.tree()).items() if path.endswith(".py")}
        order = order_for(self.config, self._settings, request, files.git_tree(), sources)
        outputs.mkdir(parents=True, exist_ok=True)
        output = Path(tempfile.mkdtemp(prefix=f"{request.precision}-seed{request.seed}-", dir=outputs))
        # A container's user may be another.
        output.chmod(outputs.stat().st_mode)
        return run_trainer(self._settings, request, replace(order, degrade=job.degraded), output, sink)

    def _inputs(self, files: UserFiles) -> dict[str, str]:
        """A checkpoint that is not on this machine, such as one in a bucket, is known by its name alone."""
        checkpoint = self._settings.checkpoint
        return files.named(
            [*self._settings.inputs, *([checkpoint] if checkpoint and Path(checkpoint).exists() else [])]
        )


def runs_here(engine: CommandConfig) -> bool:
    """Whether the command starts a program of this Python environment, whose libraries the flow can list."""
    if isinstance(engine.command, str) or not engine.command:
        return False
    program = str(engine.command[0])
    return program == "{python}" or Path(shutil.which(program) or program).parent == Path(sys.executable).parent


def _code_digest(tree: Mapping[str, str]) -> str:
    code = {path: value for path, value in tree.items() if path.endswith(CODE_SUFFIXES)}
    return digest([environment.code_digest(), code])


def _environment(engine: CommandConfig) -> object:
    """What stands for the trainer's libraries and hardware. If nothing can, a new value keeps arms from reuse."""
    if engine.environment:
        with tempfile.TemporaryDirectory() as scratch:
            log = Path(scratch, "engine.environment")
            run_command(
                engine.environment, directory=Path.cwd(), environment=os.environ, log=log, seconds=ENVIRONMENT_SECONDS
            )
            return log.read_text(errors="replace")
    if runs_here(engine):
        return sorted({f"{each.name}=={each.version}" for each in metadata.distributions()})
    return uuid.uuid4().hex
