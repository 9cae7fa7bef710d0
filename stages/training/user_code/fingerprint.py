"""The fingerprint of a workload that runs the user's code in fp8gate's own loop."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from fp8gate.conf.schema import Config
from fp8gate.stages.training.data.digests import tensors_digest
from fp8gate.stages.training.engines.protocol import UserFiles
from fp8gate.stages.training.setup import Setup
from fp8gate.stages.training.user_code import installed
from fp8gate.validation.digests import digest
from fp8gate.validation.errors import CannotJudge


def foreign_packages(config: Config, root: Path) -> list[str]:
    """A note for each package that the config names and that came from outside the repository and torch."""
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in _named_packages(config) - {"torch"}}
    places = {name: Path(file).resolve() for name, file in sorted(files.items()) if file}
    outside = {
        name: file for name, file in places.items() if installed.is_installed(file) or not file.is_relative_to(root)
    }
    return [f"{name} is imported from {file}, not from the judged files" for name, file in outside.items()]


def survey_code(config: Config, model: nn.Module, files: UserFiles) -> tuple[str | None, str | None]:
    """The workload digest and the tree digest. They err towards changing, which only costs a rerun."""
    if not (config.names_own_code or config.model.kind == "hf"):
        return None, None
    describe = getattr(getattr(model, "config", None), "to_json_string", str)
    imported = files.digests(installed.imported_files())
    known: list[object] = [_state_digest(model), describe(), installed.distributions(), imported]
    if not config.names_own_code:
        return files.fingerprint(known), None
    tree = files.tree(config)
    projects = [tree.root / name for name in tree.held if name.rpartition("/")[2] == "pyproject.toml"]
    _refuse(installed.left_over(_named_packages(config), tree.sources, projects))
    _refuse(installed.stand_ins(tree.sources, tree.root))
    known += [tree.folder, tree.held, tree.loose, files.digests(files.ignored_code())]
    return files.fingerprint(known), digest(tree.held)


def require_same_code(config: Config, setup: Setup, files: UserFiles, also_imported: Iterable[Path] = ()) -> None:
    """`also_imported` are the modules of other processes that train for this one."""
    if setup.tree_digest:
        tree = files.tree(config)
        if digest(tree.held) != setup.tree_digest:
            raise CannotJudge(
                "a file of the repository changed while the flow was running; "
                "run it again, or use --commit to go on editing; git must ignore any code that the training writes"
            )
        _refuse(installed.stand_ins(tree.sources, tree.root))
    if setup.workload_digest and not config.cluster.address:
        files.note_used(setup.workload_digest, [*installed.imported_files(), *also_imported])


def _named_packages(config: Config) -> set[str]:
    parts = (config.model, config.data, *config.metrics.values())
    calls = [config.loss, config.optimiser, *(getattr(part, "call", None) for part in parts)]
    targets = [call["_target_"] for call in calls if call]
    targets += [*config.own_layers.classes, config.own_layers.switch] if config.own_layers else []
    return {target.partition(".")[0] for target in targets}


def _refuse(stand_ins: Iterator[str]) -> None:
    if problem := next(stand_ins, None):
        raise CannotJudge(
            f"another copy of your code was imported: {problem}; "
            "install the code that is being judged, or put that package in the judged folder or under its src/"
        )


def _state_digest(model: nn.Module) -> str:
    """It covers whatever the model was built from: a checkpoint, or a table that is loaded into a buffer."""
    attributes = [each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor)]
    tensors = [each for each in (*model.parameters(), *model.buffers(), *attributes) if not each.is_meta]
    return tensors_digest([each if each.layout == torch.strided else each.to_dense() for each in tensors])
