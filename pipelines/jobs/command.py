"""The jobs of `engine=command`, and what its arms tell of a set-up that the flow cannot survey itself."""

import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from fp8gate.conf.command import CommandConfig
from fp8gate.conf.schema import Config
from fp8gate.pipelines.reuse import tree_digests
from fp8gate.pipelines.reuse.fingerprints import digest
from fp8gate.pipelines.reuse.survey import Setup, inputs_of
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.workers.local import Advance
from fp8gate.stages.training.engines.command.arm import order_for, run_arm
from fp8gate.stages.training.engines.command.run_program import run_command
from fp8gate.validation.arms import BASELINE, Arm, ArmWriter, Request
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.gate.evidence import Evidence

UNSEEN = "unseen"
"""The backend of a recipe, and the hardware, until `attach` tells."""
CODE_SUFFIXES = (".py", ".sh", ".sbatch", ".yaml", ".yml", ".toml", ".cu", ".cuh", ".cpp")
ENVIRONMENT_SECONDS = 600


def survey(config: Config, engine: CommandConfig) -> Setup:
    from fp8gate.stages.training import environment

    if missing := [name for name in config.recipes if engine.flags and name not in engine.flags]:
        raise CannotJudge(f"engine.flags has no {missing[0]}; add it, or choose with recipes=[...]")
    tree, local = tree_digests.of_tree(Path.cwd()), runs_here(engine)
    elsewhere = {"device": "cpu", "name": f"{UNSEEN} hardware", "architecture": UNSEEN}
    return Setup(
        hardware=environment.hardware(environment.choose_device(config.device)) if local else elsewhere,
        versions=environment.versions() if local else {},
        variables=environment.variables(),
        code_digest=_code_digest(tree),
        data_digest=digest(_inputs(engine)),
        workload_digest=digest([tree, _environment(engine)]),
        parameters=0,
        epochs=None,
        backends=dict.fromkeys(config.recipes, UNSEEN),
        emulated=(),
    )


def runs_here(engine: CommandConfig) -> bool:
    """Whether the command starts a program of this Python environment, whose libraries the flow can list."""
    if isinstance(engine.command, str) or not engine.command:
        return False
    program = str(engine.command[0])
    return program == "{python}" or Path(shutil.which(program) or program).parent == Path(sys.executable).parent


def introduction(engine: CommandConfig) -> str:
    line = "Each arm is a run of your own trainer"
    if not (runs_here(engine) or engine.environment):
        line += "\nNote: no arm is reused, since its libraries cannot be seen from here; set engine.environment"
    return line


def arm(
    advance: Advance, config: Config, setup: Setup, request: Request, folder: Path, *, degrade: bool = False
) -> None:
    engine, tree = config.engine, tree_digests.of_tree(Path.cwd())
    assert isinstance(engine, CommandConfig)
    inputs = _inputs(engine)
    sources = {path: value for path, value in (inputs | tree).items() if path.endswith(".py")}
    order = order_for(config, engine, request, git.working_tree(Path.cwd()).tree, sources)
    outputs = folder.parent.parent / "outputs"
    outputs.mkdir(parents=True, exist_ok=True)
    output = Path(tempfile.mkdtemp(prefix=f"{request.precision}-seed{request.seed}-", dir=outputs))
    # A container's user may be another.
    output.chmod(outputs.stat().st_mode)
    with ArmWriter(folder, request) as writer:
        manifest, findings = run_arm(engine, request, replace(order, degrade=degrade), output, writer)
        code = {_code_digest(each) for each in (tree, tree_digests.of_tree(Path.cwd()))}
        if code != {setup.code_digest} or digest(inputs) != setup.data_digest:
            raise CannotJudge("code or inputs changed while the flow ran; git must ignore what the trainer writes")
        writer.finish(manifest | {"inputs": inputs_of(request, config, setup)}, findings)
    advance(request.steps)


def observed(setup: Setup, evidence: Evidence, arms: Iterable[Arm]) -> tuple[Setup, Evidence]:
    """Both, with what `attach` saw in place of what the survey could not."""
    arms = list(arms)
    seen = [each for each in arms if each.manifest["attached"]]
    if not seen:
        return setup, evidence
    candidates = [each for each in seen if each.request.precision != BASELINE]
    first = (candidates or seen)[0].manifest
    setup = replace(
        setup,
        hardware=first["hardware"],
        versions=first["versions"],
        parameters=min(each.manifest["parameters"] for each in seen),
        backends=setup.backends | {each.request.precision: each.manifest["backend"] or "none" for each in candidates},
        emulated=tuple(sorted({each.request.precision for each in candidates if each.manifest["emulated"]})),
    )
    alike = all(each.manifest["versions"] == setup.versions for each in seen)
    return setup, replace(
        evidence,
        attested=alike and all(each.manifest["attested"] for each in arms),
        hardware=setup.hardware,
        versions=setup.versions,
        parameters=setup.parameters,
        backends=setup.backends,
        emulated=list(setup.emulated),
    )


def _inputs(engine: CommandConfig) -> dict[str, str]:
    """A checkpoint that is not on this machine, such as one in a bucket, is known by its name alone."""
    checkpoint = [engine.checkpoint] if engine.checkpoint and Path(engine.checkpoint).exists() else []
    return tree_digests.of_inputs([*engine.inputs, *checkpoint])


def _code_digest(tree: Mapping[str, str]) -> str:
    from fp8gate.stages.training import environment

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
