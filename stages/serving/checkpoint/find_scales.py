"""Finding the scales that belong to an FP8 checkpoint's weights. Every one is a descale, whatever its name."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.blocks import block_of
from fp8gate.kernels.formats import FORMATS, Format
from fp8gate.kernels.recipes import WHOLE
from fp8gate.stages.serving.checkpoint import safetensors_io
from fp8gate.stages.serving.checkpoint.flavours import EXPONENTS_ONLY, descale_values, flavour_of
from fp8gate.stages.serving.checkpoint.quantization_config import declared_blocks, require_fp8
from fp8gate.stages.serving.checkpoint.reader import Checkpoint
from fp8gate.stages.serving.checkpoint.safetensors_io import Stored
from fp8gate.validation.errors import CannotJudge

FORMAT_OF = {each.dtype: each for each in FORMATS.values()}
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scale_weight", "qscale_weight")
INPUT_SCALES = ("input_scale", "activation_scale", "scale_input", "qscale_act")
NOT_SCALES = ("input_scale_ub",)
"""FBGEMM's bound on the activations is in their own units."""
ATTENTION_SCALE = re.compile(r"(^|\.)((k|v|q|kv|prob|output|prob_output)_scale|[kv]_cache\.scale)$")


@dataclass(frozen=True)
class ScaledWeight:
    """An FP8 tensor, seen as a stack of matrices with a grid of descales each."""

    codes: Stored
    scale: Stored
    input_scale: Stored | None
    shape: tuple[int, int, int]
    grid: tuple[int, int, int]
    block: tuple[int, int]

    @property
    def format(self) -> Format:
        return FORMAT_OF[self.codes.dtype]

    def bands(self) -> Iterator[tuple[Tensor, tuple[int, slice]]]:
        return bands(self.codes, self.shape, self.block[0])


@dataclass(frozen=True)
class Scaled:
    flavour: str
    weights: dict[str, ScaledWeight]
    static: list[Stored]
    """The descales of activations and of the KV cache."""
    zero_points: list[Stored]
    """In FP8, and all zero."""


def bands(stored: Stored, shape: tuple[int, int, int], block_rows: int) -> Iterator[tuple[Tensor, tuple[int, slice]]]:
    """Runs of whole rows of blocks, each with its place in the stack of grids."""
    matrices, rows, columns = shape
    unit = block_rows or 1
    step = max(1, safetensors_io.PIECE // (max(columns, 1) * unit)) * unit
    for matrix in range(matrices if stored.count else 0):
        for first in range(0, rows, step):
            count = min(step, rows - first)
            band = stored.piece((matrix * rows + first) * columns, count * columns).view(count, columns)
            yield band, (matrix, slice(first // unit, (first + step) // unit) if block_rows else slice(1))


def read_descales(stored: Stored) -> Tensor:
    """As float64."""
    if stored.dtype in FORMAT_OF or not (stored.dtype.is_floating_point or stored.dtype in EXPONENTS_ONLY):
        raise CannotJudge(f"the scale {stored.name} is {safetensors_io.LABELS[stored.dtype]}, not a float or E8M0")
    values = descale_values(stored.read())
    if not (values.isfinite() & (values >= 0)).all():
        raise CannotJudge(f"the scale {stored.name} holds a value that is negative, NaN or infinite")
    return values


def find_scales(checkpoint: Checkpoint) -> Scaled | None:
    """None for a checkpoint that is not quantised. One that cannot be read safely is refused."""
    tensors, quantization = checkpoint.tensors, checkpoint.quantization
    require_fp8(quantization, checkpoint.path)
    in_fp8 = [each for each in tensors.values() if each.dtype in FORMAT_OF]
    if not in_fp8:
        if stray := next((name for name in tensors if name.endswith((".weight_scale", ".weight_scale_inv"))), None):
            raise CannotJudge(f"{checkpoint.path} holds the scale {stray}, but no tensor of an FP8 dtype")
        if quantization:
            raise CannotJudge(f"{checkpoint.path} has a quantization_config, but no tensor of an FP8 dtype")
        return None
    flavours = {flavour_of(FORMAT_OF[each.dtype]): each.name for each in in_fp8}
    if len(flavours) > 1:
        raise CannotJudge(f"the flavours are mixed: {flavours['ocp']} is OCP and {flavours['fnuz']} is FNUZ")
    zero_points = [each for each in in_fp8 if each.name.endswith("_zero_point")]
    for each in zero_points:
        if each.read().float().ne(0).any():
            raise CannotJudge(f"{each.name} is not zero; only symmetric FP8 quantisation is read")
    blocks = declared_blocks(quantization)
    weights = {each.name: _pair(each, tensors, blocks) for each in in_fp8 if not each.name.endswith("_zero_point")}
    static = [each.input_scale for each in weights.values() if each.input_scale]
    # A learned vector can have such a name too. A descale is one number, or one for each head.
    static += [
        each
        for name, each in tensors.items()
        if ATTENTION_SCALE.search(name) and (each.count == 1 or each.shape[1:] == (1, 1))
    ]
    _require_all_known(weights, {each.name for each in (*static, *(one.scale for one in weights.values()))}, tensors)
    return Scaled(next(iter(flavours)), weights, static, zero_points)


def _pair(codes: Stored, tensors: dict[str, Stored], blocks: set[tuple[int, int]]) -> ScaledWeight:
    def one_of(leaves: tuple[str, ...], suffixes: tuple[str, ...]) -> Stored | None:
        names = [codes.name + suffix for suffix in suffixes]
        if codes.name.rpartition(".")[2] == "weight":
            names += [codes.name.removesuffix("weight") + leaf for leaf in leaves]
        found = [tensors[name] for name in dict.fromkeys(names) if name in tensors]
        if len(found) > 1:
            raise CannotJudge(f"{codes.name} has two scales, {found[0].name} and {found[1].name}")
        return found[0] if found else None

    if not (scale := one_of(WEIGHT_SCALES, ("_scale", "_scale_inv"))):
        raise CannotJudge(
            f"{codes.name} is FP8 but has no scale, so its values are unknown; "
            f"expected {codes.name}_scale or {codes.name}_scale_inv"
        )
    shape, grid = _geometry(codes, scale)
    try:
        block = block_of(torch.empty(shape[1:], device="meta"), torch.empty(grid[1:], device="meta"))
    except ValueError as error:
        raise _misfit(codes, scale) from error
    if max(block) > 1 and blocks and not any(_is_block(block, each, shape[1:]) for each in blocks):
        raise CannotJudge(f"{scale.name} does not fit {codes.name} in the config's blocks of {list(min(blocks))}")
    return ScaledWeight(codes, scale, one_of(INPUT_SCALES, ("_input_scale", "_activation_scale")), shape, grid, block)


def _geometry(codes: Stored, scale: Stored) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    if scale.count == 1:
        return (1, math.prod(codes.shape[:-1]), math.prod(codes.shape[-1:])), (1, 1, 1)
    if len(codes.shape) > 3 and scale.shape[0] == scale.count == codes.shape[0]:
        return (1, scale.count, math.prod(codes.shape[1:])), (1, scale.count, 1)
    stack = codes.shape[:-2]
    sides = scale.shape[len(stack) :]
    # Some tools keep an axis of one for each side of a block, as in ModelOpt's [rows, 1, columns, 1].
    if len(sides) == 4 and sides[1] == sides[3] == 1:
        sides = sides[::2]
    elif len(sides) > 2 and math.prod(sides[2:]) == 1:
        sides = sides[:2]
    grid, by_row = (*sides, 1, 1)[:2], len(sides) == 1
    if len(codes.shape) < 2 or scale.shape[: len(stack)] != stack or len(sides) > 2:
        raise _misfit(codes, scale)
    if by_row and grid[0] not in (1, codes.shape[-2]):
        raise _misfit(codes, scale)
    return (math.prod(stack), codes.shape[-2], codes.shape[-1]), (math.prod(stack), grid[0], grid[1])


def _is_block(found: tuple[int, int], declared: tuple[int, int], shape: tuple[int, int]) -> bool:
    sides = zip(found, declared, shape, strict=True)
    return all(side == said or (side == WHOLE and said >= length) for side, said, length in sides)


def _misfit(codes: Stored, scale: Stored) -> CannotJudge:
    return CannotJudge(
        f"the scale {scale.name} {list(scale.shape)} does not fit {codes.name} {list(codes.shape)}: "
        "expected one scale per tensor, per row, or per block whose sides are powers of two"
    )


def _require_all_known(weights: dict[str, ScaledWeight], known: set[str], tensors: dict[str, Stored]) -> None:
    """A scale that is left as it was would be wrong by a factor of two in the other flavour."""
    unknown = defaultdict(list)
    for name in tensors:
        module, _, leaf = name.rpartition(".")
        if "scale" in leaf and leaf not in NOT_SCALES and name not in known and name not in weights:
            unknown[module].append(name)
    for name in weights:
        for stray in unknown[name.rpartition(".")[0]]:
            raise CannotJudge(f"{stray} lies beside the FP8 weight {name}, and it is not known what it scales")
