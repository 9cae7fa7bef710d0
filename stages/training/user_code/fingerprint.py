"""The fingerprint of a workload that runs the user's code in fp8gate's own loop."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from fp8gate.conf.schema import Config
from fp8gate.stages.training.data.digests import tensors_digest
from fp8gate.stages.training.engines.protocol import Tree, UserFiles
from fp8gate.stages.training.setup import Setup
from fp8gate.stages.training.user_code import installed
from fp8gate.validation.digests import digest
from fp8gate.validation.errors import CannotJudge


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
    _require_no_stand_in(tree)
    known += [tree.folder, tree.held, tree.loose, files.digests(files.ignored_code())]
    return files.fingerprint(known), digest(tree.held)


def require_same_code(config: Config, setup: Setup, files: UserFiles, also_imported: Iterable[Path] = ()) -> None:
    """`also_imported` are the modules of other processes that train for this one."""
    if setup.tree_digest:
        tree = files.tree(config)
        if digest(tree.held) != setup.tree_digest:
            raise CannotJudge(
                "a file of the repository changed while the flow was running; "
                "run it again, or use --commit, which judges a checkout of its own"
            )
        _require_no_stand_in(tree)
    if setup.workload_digest and not config.cluster.address:
        files.note_used(setup.workload_digest, [*installed.imported_files(), *also_imported])


def _require_no_stand_in(tree: Tree) -> None:
    if problem := next(installed.stand_ins(tree.sources, tree.root), None):
        raise CannotJudge(
            f"another copy of your code was imported: {problem}; "
            "install the code that is being judged, or put that package in the judged folder or under its src/"
        )


def _state_digest(model: nn.Module) -> str:
    """It covers whatever the model was built from: a checkpoint, or a table that is loaded into a buffer."""
    attributes = [each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor)]
    tensors = [each for each in (*model.parameters(), *model.buffers(), *attributes) if not each.is_meta]
    return tensors_digest([each if each.layout == torch.strided else each.to_dense() for each in tensors])
