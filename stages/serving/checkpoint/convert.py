"""Writing a checkpoint in one flavour of FP8, a piece at a time."""

import math
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.blocks import amax
from fp8gate.kernels.formats import FORMATS
from fp8gate.stages.serving.checkpoint.destination import writing
from fp8gate.stages.serving.checkpoint.find_scales import FORMAT_OF, Scaled, ScaledWeight, bands, read_descales
from fp8gate.stages.serving.checkpoint.flavours import (
    EXPONENTS_ONLY,
    Tally,
    descale_as,
    holds,
    in_flavour,
    recoder,
    shift,
)
from fp8gate.stages.serving.checkpoint.quantising import quantise_weight, shared_amaxes, static_descale
from fp8gate.stages.serving.checkpoint.quantization_config import (
    BLOCK,
    BLOCKS,
    Scheme,
    compressed_tensors_config,
    fp8_config,
)
from fp8gate.stages.serving.checkpoint.reader import Checkpoint
from fp8gate.stages.serving.checkpoint.safetensors_io import Stored, Writer
from fp8gate.stages.serving.checkpoint.select_layers import Selection
from fp8gate.validation.errors import CannotJudge

Advance = Callable[[int], None]
"""Takes a count of the source's bytes that are done."""
Rows = dict[str, dict[str, Any]]
"""What happened to each FP8 tensor."""


def change_flavour(source: Checkpoint, scaled: Scaled, destination: Path, flavour: str, advance: Advance) -> Rows:
    factor = shift(scaled.flavour, flavour)
    plan = {
        name: replace(each, dtype=in_flavour(FORMAT_OF[each.dtype], flavour).dtype) if each.dtype in FORMAT_OF else each
        for name, each in source.tensors.items()
    }
    scales = [*scaled.static, *(each.scale for each in scaled.weights.values())]
    for each in scales:
        narrow = each.dtype.itemsize < 4 and each.dtype not in EXPONENTS_ONLY
        if not holds(each.dtype, read_descales(each) * factor).all() and narrow:
            plan[each.name] = replace(each, dtype=torch.float32)
    formats = sorted({in_flavour(each.format, flavour).name for each in scaled.weights.values()})
    # transformers refuses a quantization_config without a method, so none is made up.
    quantization = source.quantization and source.quantization | {"fmt": "+".join(formats)}
    rows = {}
    with writing(destination, source, plan.values(), quantization) as writer:
        for each in scaled.static:
            if not holds(plan[each.name].dtype, values := read_descales(each) * factor).all():
                raise CannotJudge(f"the scale {each.name} is at the end of its dtype's range, and cannot be adjusted")
            writer.append(each.name, descale_as(values, plan[each.name].dtype))
        for each in scaled.zero_points:
            writer.append(each.name, torch.zeros(each.shape, dtype=torch.uint8).view(plan[each.name].dtype))
        for name, weight in scaled.weights.items():
            rows[name] = {"values": weight.codes.count} | asdict(_recode(weight, flavour, writer, advance))
        _copy_rest(source, {*rows, *(each.name for each in (*scales, *scaled.zero_points))}, writer, advance)
    return rows


def _recode(weight: ScaledWeight, flavour: str, writer: Writer, advance: Advance) -> Tally:
    table, dtype = recoder(weight.format, flavour), writer.tensors[weight.scale.name].dtype
    descale, tally = read_descales(weight.scale).view(weight.grid), Tally()
    kept = ~holds(dtype, descale * table.factor)
    for band, place in () if table.always_shifts else weight.bands():
        kept[place] |= table.blocked(band, weight.block)
    descale = torch.where(kept, descale, descale * table.factor)
    for band, place in weight.bands():
        writer.append(weight.codes.name, table.recode(band, descale[place], kept[place], tally))
        advance(band.nbytes)
    writer.append(weight.scale.name, descale_as(descale, dtype))
    return tally


def ragged_layers(source: Checkpoint, selection: Selection) -> list[str]:
    """Those that 128x128 blocks do not tile."""
    shapes = {name: source.tensors[f"{name}.weight"].shape for name in selection.layers}
    return [name for name, shape in shapes.items() if any(side % BLOCK for side in shape)]


def quantise_checkpoint(
    source: Checkpoint,
    selection: Selection,
    scheme: Scheme,
    amaxes: dict[str, float],
    destination: Path,
    flavour: str,
    advance: Advance,
) -> Rows:
    """`amaxes` come from calibration, each under the name of the scale that it gives."""
    weights = {name: source.tensors[f"{name}.weight"] for name in selection.layers}
    target, block = in_flavour(FORMATS["e4m3"], flavour), BLOCKS[scheme.weights]
    # Under the `fp8` method, transformers infers a block from the grid, and misreads a ragged one.
    if scheme.weights == "block" and not ragged_layers(source, selection):
        suffix, quantization = "_scale_inv", fp8_config(selection.ignored)
    else:
        suffix, quantization = "_scale", compressed_tensors_config(scheme, selection.ignored)
    added = [Stored(name, torch.float32, (1,), _file_near(name, source)) for name in amaxes]
    for each in weights.values():
        grid = tuple(-(-length // side) if side else 1 for length, side in zip(each.shape, block, strict=True))
        added.append(Stored(each.name + suffix, torch.float32, grid if any(block) else (1,), each.file))
    if clash := next((each.name for each in added if each.name in source.tensors), None):
        raise CannotJudge(f"{source.path} holds {clash} already; start from a checkpoint without scales")
    plan = source.tensors | {each.name: replace(each, dtype=target.dtype) for each in weights.values()}
    largest = {} if any(block) else shared_amaxes({name: _amax(each) for name, each in weights.items()})
    rows = {}
    with writing(destination, source, [*plan.values(), *added], quantization | {"fmt": target.name}) as writer:
        for name, value in amaxes.items():
            writer.append(name, torch.tensor([static_descale(value, flavour)], dtype=torch.float32))
        for name, weight in weights.items():
            error = signal = 0.0
            for index, (band, _) in enumerate(bands(weight, (1, weight.shape[0], weight.shape[1]), block[0])):
                cast = quantise_weight(exact := _finite(band.float(), weight), scheme, flavour, largest.get(name))
                writer.append(weight.name, cast.data)
                if any(block) or index == 0:
                    writer.append(weight.name + suffix, cast.descale)
                error += float((cast.dequantise() - exact).square().sum())
                signal += float(exact.square().sum())
                advance(band.nbytes)
            rows[weight.name] = {"values": weight.count, "error": math.sqrt(error / signal) if signal else 0.0}
        _copy_rest(source, rows, writer, advance)
    return rows


def _amax(weight: Stored) -> float:
    return max(float(_finite(amax(piece), weight)) for piece in weight.pieces())


def _finite(values: Tensor, weight: Stored) -> Tensor:
    if not amax(values).isfinite():
        raise CannotJudge(f"{weight.name} holds NaN or infinity, so it cannot be quantised")
    return values


def _file_near(scale: str, source: Checkpoint) -> Path:
    """The shard that holds the scale's module."""
    module = scale.rpartition(".")[0] + "."
    files = (each.file for name, each in source.tensors.items() if name.startswith(module))
    return next(files, next(iter(source.metadata)))


def _copy_rest(source: Checkpoint, done: Collection[str], writer: Writer, advance: Advance) -> None:
    for name, stored in source.tensors.items():
        for piece in () if name in done else stored.pieces():
            writer.append(name, piece)
            advance(piece.nbytes)
