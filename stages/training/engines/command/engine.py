"""`engine=command`: each arm is a run of the user's own trainer."""

import os
import shutil
import sys
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

from fp8gate.conf.command import CommandConfig
from fp8gate.conf.schema import Config
from fp8gate.stages.training import environment
from fp8gate.stages.training.engines.command.arm import order_for, run_trainer
from fp8gate.stages.training.engines.command.run_program import run_command
from fp8gate.stages.training.engines.protocol import ArmJob, UserFiles
from fp8gate.stages.training.setup import Setup
from fp8gate.stages.training.user_code.installed import distributions
from fp8gate.validation.arms import Manifest, Sink
from fp8gate.validation.digests import digest
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

UNSEEN = "unseen"
"""The backend of a recipe, and the hardware, until `attach` tells."""
CHANGED = "code or inputs changed while the flow ran; git must ignore what the trainer writes"
ENVIRONMENT_SECONDS = 600


class CommandEngine:
    def __init__(self, config: Config) -> None:
        assert isinstance(config.engine, CommandConfig)
        self.config, self._settings = config, config.engine

    def survey(self, files: UserFiles) -> Setup:
        config, settings = self.config, self._settings
        if missing := [name for name in config.recipes if settings.flags and name not in settings.flags]:
            raise CannotJudge(f"engine.flags has no {missing[0]}; add it, or choose with recipes=[...]")
        tree, local = files.tree(config), runs_here(settings)
        outside = files.digests([*map(Path, self._input_names()), *files.ignored_code()])
        elsewhere = {"device": "cpu", "name": f"{UNSEEN} hardware", "architecture": UNSEEN}
        no_reuse = "no arm is reused, since its libraries cannot be seen from here; set engine.environment"
        return Setup(
            hardware=environment.hardware(environment.choose_device(config.device)) if local else elsewhere,
            versions=environment.versions() if local else {},
            variables=environment.variables(),
            code_digest=environment.code_digest(),
            tree_digest=digest(tree.held),
            data_digest=digest(self._inputs(files)),
            workload_digest=files.fingerprint([tree.folder, tree.held, tree.loose, outside, _environment(settings)]),
            parameters=0,
            epochs=None,
            backends=dict.fromkeys(config.recipes, UNSEEN),
            emulated=(),
            notes=() if local or settings.environment else (no_reuse,),
        )

    def require_unchanged(self, setup: Setup, files: UserFiles) -> None:
        now = (environment.code_digest(), digest(files.tree(self.config).held), digest(self._inputs(files)))
        if now != (setup.code_digest, setup.tree_digest, setup.data_digest):
            raise CannotJudge(CHANGED)
        if setup.workload_digest and not self.config.cluster.address:
            files.note_used(setup.workload_digest, files.ignored_code())

    def train(self, job: ArmJob, files: UserFiles, sink: Sink) -> tuple[Manifest, list[Finding]]:
        request, outputs, tree = job.request, job.outputs, files.tree(self.config)
        assert outputs
        sources = {path: value for path, value in self._inputs(files).items() if path.endswith(".py")} | tree.sources
        order = order_for(self.config, self._settings, request, files.git_tree(), sources)
        outputs.mkdir(parents=True, exist_ok=True)
        output = Path(tempfile.mkdtemp(prefix=f"{request.precision}-seed{request.seed}-", dir=outputs))
        # A container's user may be another.
        output.chmod(outputs.stat().st_mode)
        if job.trunk and not request.fork:
            job.trunk.mkdir(parents=True, exist_ok=True)
            job.trunk.chmod(outputs.stat().st_mode)
        result = run_trainer(self._settings, job, replace(order, degrade=job.degraded), output, sink)
        # An edit that was undone shows in no digest, but the trainer may have loaded it.
        if files.tree(self.config).edited != tree.edited:
            raise CannotJudge(CHANGED)
        return result

    def _inputs(self, files: UserFiles) -> dict[str, str]:
        return files.named(self._input_names())

    def _input_names(self) -> list[str]:
        """A checkpoint that is not on this machine, such as one in a bucket, is known by its name alone."""
        checkpoint = self._settings.checkpoint
        return [*self._settings.inputs, *([checkpoint] if checkpoint and Path(checkpoint).exists() else [])]


def runs_here(engine: CommandConfig) -> bool:
    """Whether the command starts a program of this Python environment, whose libraries the flow can list."""
    if isinstance(engine.command, str) or not engine.command:
        return False
    program = str(engine.command[0])
    return program == "{python}" or Path(shutil.which(program) or program).parent == Path(sys.executable).parent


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
        return distributions()
    return uuid.uuid4().hex
