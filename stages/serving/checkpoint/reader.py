"""A checkpoint on disk: one safetensors file, or a folder of shards with their index and config."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8gate.stages.serving.checkpoint.safetensors_io import PICKLE_ADVICE, Stored, read_header
from fp8gate.validation.errors import CannotJudge

CONFIG = "config.json"
SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".distcp")
OTHER_WEIGHTS = (*PICKLES, SUFFIX, ".index.json", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite")
SHARD = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.safetensors")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    path: Path
    tensors: dict[str, Stored]
    metadata: dict[Path, dict[str, str]]
    """By file."""
    config: dict[str, Any] | None
    index: Path | None = None

    @property
    def quantization(self) -> dict[str, Any]:
        """From the config. A checkpoint without one keeps it in its files' metadata."""
        if self.config is None:
            text = next(iter(self.metadata.values())).get("quantization_config", "{}")
            return _object(text, f"the quantization_config in {self.path}")
        found = self.config.get("quantization_config") or self.config.get("compression_config") or {}
        if not isinstance(found, dict):
            raise CannotJudge(f"the quantization_config in {self.path / CONFIG} is not a JSON object")
        return found

    def companions(self) -> tuple[list[Path], list[Path]]:
        """What else the folder holds: files such as the tokenizer's, then subfolders and other copies of weights."""
        own = {*self.metadata, self.index, self.path / CONFIG}
        rest = [each for each in _visible(self.path) if each not in own] if self.path.is_dir() else []
        files = [each for each in rest if each.is_file() and not each.name.lower().endswith(OTHER_WEIGHTS)]
        return files, [each for each in rest if each not in files]


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads only the headers. An index, or a `model.safetensors` beside a config, stands for its folder."""
    if not path.exists():
        raise CannotJudge(f"{path} does not exist; fetch a model from the Hub with `hf download NAME --local-dir DIR`")
    if not (path.is_dir() or path.is_file()):
        raise CannotJudge(f"{path} is neither a file nor a folder")
    index = path if path.is_file() and path.name.endswith(INDEX_SUFFIX) else None
    if index or (path.name == f"model{SUFFIX}" and path.is_file() and path.with_name(CONFIG).exists()):
        files, path = [path], path.parent
    elif path.is_dir():
        index = _index_in(path)
        files = [] if index else _files_in(path)
    elif (shard := SHARD.fullmatch(path.name)) and int(shard["count"]) > 1:
        raise CannotJudge(f"{path} is one of {int(shard['count'])} shards; name their folder")
    else:
        files = [path]
    promised = _weight_map(index) if index else {}
    tensors: dict[str, Stored] = {}
    metadata = {}
    for file in sorted(set(promised.values())) if index else files:
        if not file.is_file():
            raise CannotJudge(f"the shard {file} is missing")
        held, metadata[file] = read_header(file)
        for each in held:
            if tensors.setdefault(each.name, each) is not each:
                raise CannotJudge(f"{each.name} is in both {tensors[each.name].file} and {file}")
    for name, file in promised.items():
        if name not in tensors or tensors[name].file != file:
            raise CannotJudge(f"{index} puts {name} in {file.name}, which does not hold it")
    if not tensors:
        raise CannotJudge(f"{path} holds no tensor")
    config = read_json(path / CONFIG) if path.is_dir() and (path / CONFIG).exists() else None
    return Checkpoint(path, tensors, metadata, config, index)


def read_json(file: Path) -> dict[str, Any]:
    return _object(file.read_bytes(), str(file))


def _object(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CannotJudge(f"{where} is not JSON: {error}") from error
    if not isinstance(found, dict):
        raise CannotJudge(f"{where} is not a JSON object")
    return found


def _visible(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if not each.name.startswith("."))


def _index_in(folder: Path) -> Path | None:
    indices = [each for each in _visible(folder) if each.name.endswith(INDEX_SUFFIX)]
    if (usual := folder / f"model{INDEX_SUFFIX}") in indices:
        if (folder / f"model{SUFFIX}").exists() and folder / f"model{SUFFIX}" not in _weight_map(usual).values():
            raise CannotJudge(f"{folder} holds both model{SUFFIX} and an index of other shards; name the one to read")
        return usual
    if len(indices) > 1:
        raise CannotJudge(f"{folder} holds {len(indices)} checkpoints; name one index, such as {indices[0]}")
    return indices[0] if indices else None


def _weight_map(index: Path) -> dict[str, Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict):
        raise CannotJudge(f"{index} has no weight_map")
    for file in names.values():
        if not isinstance(file, str) or Path(file).name != file:
            raise CannotJudge(f"{index} names the shard {file!r}, which is not a file beside it")
    return {name: index.with_name(file) for name, file in names.items()}


def _files_in(folder: Path) -> list[Path]:
    held = _visible(folder)
    files = [each for each in held if each.suffix == SUFFIX]
    if not files and (pickle := next((each for each in held if each.suffix in PICKLES), None)):
        raise CannotJudge(f"{folder} holds no safetensors file, and {pickle.name} is a pickle: {PICKLE_ADVICE}")
    if not files:
        raise CannotJudge(f"{folder} holds no {SUFFIX} file")
    if (usual := folder / f"model{SUFFIX}") in files:
        return [usual]
    shards = [found for each in files if (found := SHARD.fullmatch(each.name))]
    for shard in shards:
        if (present := sum(each["stem"] == shard["stem"] for each in shards)) < int(shard["count"]):
            raise CannotJudge(f"a shard is missing: {folder} holds {present} of {int(shard['count'])}")
    return files
