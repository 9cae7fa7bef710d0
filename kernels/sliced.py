"""The operands of a grouped GEMM and its products, in plain torch. `hopper/grouped.py` has the same as kernels.

An operand is cut along its K into slices of 128, the last filled with zeros: FP8 `data[slices, rows, 128]`, and float32
`descale[slices, blocks of rows]`. A group's K can then start at any token, and every tile is one run of memory.

- Tokens `[T, K]` have one descale a row, and a group's start at 128 times its `first_slice`, so that they are aligned.
  Their transpose holds each group's slices from `first_slice` on, at least one even for an empty group. The gaps
  between groups are never written or read. Rows past the last offset count as one more group, of zeros.
- Weights `[E, N, K]` have one descale for 128 rows. They and their transpose hold one expert's slices after another's.

`blocks` names the built-in recipe whose blocks share a scale: `blockwise`, `rowwise` or `tensorwise`. A scale that
spans several slices or rows is repeated for each, so that one GEMM serves all. Rowwise weights have one descale a row.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from fp8gate.kernels.blocks import amax
from fp8gate.kernels.formats import format_named
from fp8gate.kernels.hopper.casts import GATHERED, ITSELF, SWIGLU, SWIGLU_GRADIENT, WEIGHTED
from fp8gate.kernels.hopper.plan import STAGE_K, ceil_div
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import recipe_named

SLICE = STAGE_K


def first_slice(start: int, group: int) -> int:
    """No earlier group can reach it, so a kernel finds it without a running sum."""
    return start // SLICE + group


def values_of(x: Tensor, source: int, extra: Tensor | None = None, order: Tensor | None = None) -> Tensor:
    """What is cast. All but x itself are BF16, computed in FP32 and rounded once.

    - SWIGLU: `silu(gate) * up`, where x holds the gate and then the up projection.
    - SWIGLU_GRADIENT: the gradient of that x, where `extra` is the result's.
    - GATHERED: for each route in `order`, its token's row of x.
    - WEIGHTED: that row of an FP32 x, times the route's weight in `extra[tokens, top_k]`.
    """
    if source in (GATHERED, WEIGHTED):
        assert order is not None
        rows = x[order // max(1, len(order) // max(1, len(x)))]
        return rows if extra is None else (rows * extra.flatten()[order, None]).bfloat16()
    if source in (SWIGLU, SWIGLU_GRADIENT):
        gate, up = x.float().chunk(2, dim=1)
        if extra is None:
            return (silu(gate) * up).bfloat16()
        return torch.cat([torch.ops.aten.silu_backward(extra * up, gate), extra * silu(gate)], dim=1).bfloat16()
    return x


def sides_of(
    x: Tensor | Sequence[Tensor], offsets: Tensor | None, source: int, order: Tensor | None
) -> tuple[int, int, int]:
    """The groups, rows and columns of what is cast. Of weights, the rows are one matrix's."""
    if not isinstance(x, Tensor):
        return len(x), x[0].shape[0], x[0].shape[1]
    groups, rows = (x if offsets is None else offsets).shape[0], x.shape[-2] if order is None else order.shape[0]
    return groups, rows, x.shape[-1] // (2 if source == SWIGLU else 1)


def operands_like(
    x: Tensor | Sequence[Tensor],
    offsets: Tensor | None,
    name: str,
    rule: str,
    floor: float,
    turned: bool,
    blocks: str = "blockwise",
    scales: Tensor | None = None,
    source: int = ITSELF,
    extra: Tensor | None = None,
    order: Tensor | None = None,
) -> list[Tensor]:
    """Unwritten `data` and `descale`, then if `turned` the transpose's, then with `scales` each group's amax."""
    groups, rows, columns = sides_of(x, offsets, source, order)
    if offsets is None:
        sides, block_rows = ((rows, columns), (columns, rows)), 1 if blocks == "rowwise" else SLICE
        shapes = [(groups * ceil_div(k, SLICE), lines, ceil_div(lines, block_rows)) for lines, k in sides]
    else:
        end = first_slice(rows, groups)
        shapes = [(ceil_div(columns, SLICE), rows, (end + 1) * SLICE), (end, columns, columns)]
    outputs, empty = [], (x if isinstance(x, Tensor) else x[0]).new_empty
    for slices, lines, descales in shapes[: 1 + turned]:
        outputs.append(empty((slices, lines, SLICE), dtype=format_named(name).dtype))
        outputs.append(empty((slices, descales), dtype=torch.float32))
    return outputs if scales is None else [*outputs, empty(groups, dtype=torch.float32)]


def cast(
    x: Tensor | Sequence[Tensor],
    offsets: Tensor | None,
    name: str,
    rule: str,
    floor: float,
    turned: bool,
    blocks: str = "blockwise",
    scales: Tensor | None = None,
    source: int = ITSELF,
    extra: Tensor | None = None,
    order: Tensor | None = None,
) -> list[Tensor]:
    """Fills `operands_like` for a format's `name`, a scale rule and an amax floor.

    Weights have no offsets, and may be a list of matrices. Delayed scaling passes its `scales`, one a group.
    """
    recipe = recipe_named(blocks, forward_format=name, scale_rule=rule, amax_floor=floor)
    outputs = operands_like(x, offsets, name, rule, floor, turned, blocks, scales, source, extra, order)

    def cut(matrix: Tensor, group: int) -> tuple[Tensor, Tensor]:
        slices = max(1, ceil_div(matrix.shape[1], SLICE))
        whole, scale = pad(matrix, (0, slices * SLICE - matrix.shape[1])), None
        if scales is not None and group < len(scales):
            scale, outputs[-1][group] = scales[group].view(1, 1), amax(matrix)
        operand = quantise(whole, recipe, "weight" if offsets is None else "input", scale)
        return operand.data.unflatten(1, (slices, SLICE)).transpose(0, 1), operand.descale.T.expand(slices, -1)

    def write(side: int, first: int, matrix: Tensor, group: int) -> None:
        for output, part in zip(outputs[2 * side :], cut(matrix, group), strict=False):
            output[first : first + len(part)] = part

    if offsets is None:
        for expert, weight in enumerate(x):
            for side, matrix in enumerate((weight, weight.T)[: 1 + turned]):
                write(side, expert * ceil_div(matrix.shape[1], SLICE), matrix, expert)
        return outputs
    assert isinstance(x, Tensor)
    x = values_of(x, source, extra, order)
    spans = _spans(offsets, len(x))
    for group, (start, end) in enumerate([*spans, (spans[-1][1], len(x))]):
        rows = x[start:end] if group < len(spans) else torch.zeros_like(x[start:end])
        outputs[0][:, start:end], outputs[1][:, _descales(start, end, group)] = cut(rows, group)
        if turned and group < len(spans):
            write(1, first_slice(start, group), rows.T, group)
    return outputs


def from_rows(cast: Quantised, offsets: Tensor) -> list[Tensor]:
    """The operand that holds these very codes and descales, which are by row. No row may lie past the last offset."""
    (rows, columns), codes = cast.data.shape, cast.data.view(torch.uint8)
    slices, missing = ceil_div(columns, SLICE), -columns % SLICE
    whole = (pad(codes, (0, missing)) if missing else codes).unflatten(1, (slices, SLICE))
    data = whole.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    descale = cast.descale.new_zeros(slices, (first_slice(rows, len(offsets)) + 1) * SLICE)
    descale[:, _descale_places(offsets, rows)] = cast.descale.T
    return [data.view(cast.data.dtype), descale]


def to_rows(data: Tensor, descale: Tensor, offsets: Tensor, columns: int) -> Quantised:
    """The reverse, with a descale for each slice."""
    codes = data.view(torch.uint8).transpose(0, 1).flatten(1)[:, :columns]
    return Quantised(codes.view(data.dtype), descale.T[_descale_places(offsets, len(codes))])


def by_rows(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor, offsets: Tensor) -> Tensor:
    """Each group of tokens times its expert's weights, as BF16 `[T, N]`: fprop and dgrad."""
    slices, tokens, _ = a.shape
    c = a.new_zeros((tokens, b.shape[1]), dtype=torch.bfloat16)
    for group, (start, end) in enumerate(_spans(offsets, tokens)):
        own = slice(group * slices, (group + 1) * slices)
        c[start:end] = (
            _values(a[:, start:end], a_descale[:, _descales(start, end, group)]) @ _values(b[own], b_descale[own]).T
        )
    return c


def by_k(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """Two transposes, summed over each group's tokens, as BF16 `[E, N, K]`: wgrad."""
    c = a.new_empty((len(offsets), a.shape[1], b.shape[1]), dtype=torch.bfloat16)
    for group, (start, end) in enumerate(_spans(offsets, tokens)):
        first = first_slice(start, group)
        own = slice(first, first + max(1, ceil_div(end - start, SLICE)))
        c[group] = _values(a[own], a_descale[own]) @ _values(b[own], b_descale[own]).T
    return c


def _descales(start: int, end: int, group: int) -> slice:
    first = first_slice(start, group) * SLICE
    return slice(first, first + end - start)


def _descale_places(offsets: Tensor, tokens: int) -> Tensor:
    """`_descales` for every row, without the host."""
    rows, ends = torch.arange(tokens, device=offsets.device), offsets.long()
    groups = torch.searchsorted(ends, rows, right=True)
    starts = pad(ends, (1, 0))[groups]
    return (starts // SLICE + groups) * SLICE + rows - starts


def _values(data: Tensor, descale: Tensor) -> Tensor:
    return Quantised(data.transpose(0, 1).flatten(1), descale.T).dequantise(torch.float64)


def _spans(offsets: Tensor, tokens: int) -> list[tuple[int, int]]:
    ends = offsets.tolist()
    if any(start > end for start, end in itertools.pairwise([0, *ends, tokens])):
        raise ValueError(f"offsets must rise from 0 to at most the {tokens} rows of x, got {ends}")
    return list(itertools.pairwise([0, *ends]))
