"""Writing a checkpoint so that all of it appears, or none."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fp8gate.stages.serving.checkpoint.reader import CONFIG, INDEX_SUFFIX, SUFFIX, Checkpoint, read_json
from fp8gate.stages.serving.checkpoint.safetensors_io import Stored, Writer
from fp8gate.validation.atomic_files import write_text
from fp8gate.validation.errors import CannotJudge


def require_free(destination: Path, source: Checkpoint, scratch: Path | None = None) -> None:
    if source.path.resolve() in (destination.resolve(), *destination.resolve().parents):
        raise CannotJudge(f"{destination} is the source or lies inside it, and the source is never changed")
    is_file = destination.suffix == SUFFIX
    if destination.is_dir() and not is_file:
        if held := next((each for each in destination.iterdir() if each != scratch), None):
            raise CannotJudge(f"{destination} exists already and holds {held.name}; choose a new or empty folder")
    elif destination.exists() or destination.is_symlink():
        raise CannotJudge(f"{destination} exists already; remove it, or choose another destination")
    if is_file and len(source.metadata) > 1:
        raise CannotJudge(f"{source.path} has {len(source.metadata)} shards; give a folder as the destination")


@contextmanager
def writing(
    destination: Path, source: Checkpoint, tensors: Iterable[Stored], quantization: dict[str, Any]
) -> Iterator[Writer]:
    """Each tensor's `file` is a shard of the source. It goes to the shard of that name."""
    is_file, tensors = destination.suffix == SUFFIX, list(tensors)
    destination = destination.resolve()
    nearest = next(each for each in (destination, *destination.parents) if each.exists())
    if not nearest.is_dir():
        raise CannotJudge(f"cannot write {destination}: {nearest} is not a folder")
    if (size := sum(each.size for each in tensors)) > (free := shutil.disk_usage(nearest).free):
        raise CannotJudge(f"{destination} needs {size / 1e9:.2f} GB, but its disk has {free / 1e9:.2f} GB free")
    with tempfile.TemporaryDirectory(prefix=".fp8gate-unfinished-", dir=nearest) as scratch:
        draft = Path(scratch, "checkpoint")
        draft.mkdir()
        in_config = source.config is not None and not is_file
        metadata, names = {}, {file: file.name.removesuffix(SUFFIX) + SUFFIX for file in source.metadata}
        for file, own in source.metadata.items():
            metadata[draft / names[file]] = {"format": "pt"} | own
            if quantization and (not in_config or "quantization_config" in own):
                metadata[draft / names[file]]["quantization_config"] = json.dumps(quantization)
        tensors = [replace(each, file=draft / names[each.file]) for each in tensors]
        writer = Writer(tensors, metadata)
        yield writer
        writer.finish()
        if not is_file:
            _describe(draft, source, tensors, quantization)
        # Hours may have passed, and a rename would replace a file without a word.
        require_free(destination, source, Path(scratch))
        if destination.is_dir():
            _move_into(destination, draft)
        else:
            destination.parent.mkdir(parents=True, exist_ok=True)
            (next(iter(metadata)) if is_file else draft).rename(destination)


def _move_into(folder: Path, draft: Path) -> None:
    """An empty folder may be a mount point or a shell's working directory, so it is not replaced."""
    files = sorted(draft.iterdir(), key=lambda each: each.name == CONFIG)
    try:
        for file in files:
            file.rename(folder / file.name)
    except BaseException:
        for file in files:
            (folder / file.name).unlink(missing_ok=True)
        raise


def _describe(draft: Path, source: Checkpoint, tensors: list[Stored], quantization: dict[str, Any]) -> None:
    for file in source.companions()[0]:
        shutil.copyfile(file, draft / file.name)
    if source.config is not None:
        key = "compression_config" if "compression_config" in source.config else "quantization_config"
        config = source.config | {key: quantization} if quantization else source.config
        write_text(draft / CONFIG, json.dumps(config, indent=2) + "\n")
    if source.index or len(source.metadata) > 1:
        index = read_json(source.index) if source.index else {}
        own = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
        index["metadata"] = own | {"total_size": sum(each.size for each in tensors)}
        index["weight_map"] = dict(sorted((each.name, each.file.name) for each in tensors))
        name = source.index.name if source.index else f"model{INDEX_SUFFIX}"
        write_text(draft / name, json.dumps(index, indent=2) + "\n")
