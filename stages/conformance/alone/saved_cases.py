"""A failing case as a file: a NumPy archive of plain arrays and one JSON header, read without pickle."""

import hashlib
import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.blocks import block_of
from fp8gate.kernels.formats import format_named
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import GEMMS, ROLES, Recipe
from fp8gate.stages.conformance.alone.cast_cases import CastCase
from fp8gate.stages.conformance.alone.gemm_cases import GemmCase
from fp8gate.stages.conformance.alone.layer_check import CLAIMS, OPERANDS
from fp8gate.stages.conformance.alone.layer_script import ACTIONS, LayerCase, Step
from fp8gate.stages.conformance.alone.shrinking import Case
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.sample_tensors import LAYOUTS
from fp8gate.validation.atomic_files import draft_of
from fp8gate.validation.errors import CannotJudge

EVIDENCE_SCHEMA = 1


@dataclass(frozen=True)
class SavedCase:
    declared: Subject
    case: Case


def save(folder: Path, subject: Subject, case: Case) -> str:
    """Write the case under a name made from its contents, and return the command that replays it."""
    kind, fields, tensors = _flatten(case)
    header = {
        "schema": EVIDENCE_SCHEMA,
        "kind": kind,
        "target": subject.target,
        "device": subject.device.type,
        "recipe": asdict(subject.recipe),
        "accumulations": {gemm: asdict(each) for gemm, each in subject.accumulations.items()},
        "case": fields,
    }
    arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), dtype=np.uint8)}
    arrays |= {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    digest = hashlib.sha256(b"".join(each.tobytes() for each in arrays.values())).hexdigest()[:10]
    folder.mkdir(parents=True, exist_ok=True)
    with draft_of(path := folder / f"{kind}-{digest}.npz", binary=True) as file:
        np.savez_compressed(file, **arrays)
    return shlex.join(["fp8gate", "replay", str(path), subject.target])


def load(path: Path) -> SavedCase:
    if not path.is_file():
        raise CannotJudge(f"{path} is not a file")
    try:
        with np.load(path, allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            if header["schema"] != EVIDENCE_SCHEMA:
                raise CannotJudge(f"{path} has schema {header['schema']!r}; upgrade fp8gate to read it")
            tensors = {name: torch.from_numpy(archive[name]) for name in archive.files if name != "header"}
        declared = Subject(
            target=header["target"],
            recipe=Recipe(**header["recipe"]),
            device=torch.device(header["device"]),
            accumulations={gemm: Accumulation(**header["accumulations"][gemm]) for gemm in GEMMS},
        )
        return SavedCase(declared, _restore(header["kind"], header["case"], tensors, declared.recipe))
    except CannotJudge:
        raise
    except Exception as error:  # NumPy, zipfile, zlib and json each have errors of their own for a damaged file.
        raise CannotJudge(f"{path} is not a case saved by fp8gate, or is damaged ({type(error).__name__})") from error


def _flatten(case: Case) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    def plain(record: object) -> dict[str, Any]:
        return {key: value for key, value in vars(record).items() if not isinstance(value, Tensor | Quantised | tuple)}

    if isinstance(case, CastCase):
        return "cast", plain(case) | {"bf16": case.x.dtype == torch.bfloat16}, {"x": case.x.float()}
    if isinstance(case, GemmCase):
        codes = {"a": case.a.data.view(torch.uint8), "b": case.b.data.view(torch.uint8)}
        return "gemm", plain(case), codes | {"a_descale": case.a.descale, "b_descale": case.b.descale}
    tensors = {
        f"{name}_{index}": tensor
        for index, step in enumerate(case.steps)
        for name, tensor in zip(("x", "weight", "dy"), step.tensors, strict=True)
    }
    return "layer", plain(case) | {"steps": [plain(step) for step in case.steps]}, tensors


def _restore(kind: str, fields: dict[str, Any], tensors: Mapping[str, Tensor], recipe: Recipe) -> Case:
    _require(fields["layout"] in LAYOUTS and all(each.ndim == 2 for each in tensors.values()))
    if kind == "cast":
        _require(fields["role"] in ROLES)
        return CastCase(x=tensors["x"].to(torch.bfloat16 if fields.pop("bf16") else torch.float32), **fields)
    _require(fields["check"] in ("", *CLAIMS))
    if kind == "gemm":
        a, b = (
            Quantised(tensors[name].view(format_named(recipe.format(role)).dtype), tensors[f"{name}_descale"])
            for name, (role, _) in zip("ab", OPERANDS[fields["gemm"]], strict=True)
        )
        for operand in (a, b):
            block_of(operand.data, operand.descale)
        return GemmCase(a=a, b=b, **fields)
    steps = tuple(
        Step(tensors[f"x_{index}"], tensors[f"weight_{index}"], tensors[f"dy_{index}"], **step)
        for index, step in enumerate(fields.pop("steps"))
    )
    _require(kind == "layer" and bool(steps) and all(step.action in ACTIONS for step in steps))
    return LayerCase(steps=steps, **fields)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("a field is out of range")
