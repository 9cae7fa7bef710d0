"""GEMMs as a user might write them, sharing no code with fp8gate. Those after `declining` are wrong."""

import itertools
import sys

import torch


def expand(grid, shape):
    for axis in (0, 1):
        side = 1
        while side * grid.shape[axis] < shape[axis]:
            side *= 2
        grid = grid.repeat_interleave(side, axis).narrow(axis, 0, shape[axis])
    return grid


def plain(a, a_descale, b, b_descale):
    return ((a.float() * expand(a_descale, a.shape)) @ (b.float() * expand(b_descale, b.shape)).T).bfloat16()


def tiled(a, a_descale, b, b_descale, carry=torch.float32):
    """Sums codes 32 at a time, from the end of K, and scales each partial sum."""
    a_descale, b_descale = expand(a_descale, a.shape), expand(b_descale, b.shape)
    a, b, total = a.float(), b.float(), torch.zeros(len(a), len(b), dtype=carry)
    for k in reversed(range(0, a.shape[1], 32)):
        total += (a[:, k : k + 32] @ b[:, k : k + 32].T) * a_descale[:, k, None] * b_descale[:, k]
    return total.bfloat16()


class Foreign:
    """An array of another framework."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def declining(a, a_descale, b, b_descale):
    if any(side % 128 for side in (*a.shape, *b.shape)) or a.shape[1] > 4096:
        raise NotImplementedError("whole tiles and a short K only")
    return Foreign(plain(a, a_descale, b, b_descale))


def one_percent_high(*operands):
    return plain(*operands).float().mul(1.01).bfloat16()


def truncated_output(a, a_descale, b, b_descale):
    exact = (a.float() * expand(a_descale, a.shape)) @ (b.float() * expand(b_descale, b.shape)).T
    return (exact.view(torch.int32) & -65536).view(torch.float32).bfloat16()


def swapped_grid(a, a_descale, b, b_descale):
    return plain(a, a_descale, b, b_descale.T.reshape(b_descale.shape))


def bf16_carry(*operands):
    return tiled(*operands, carry=torch.bfloat16)


def drops_ragged_tail(a, a_descale, b, b_descale):
    kept = (torch.arange(a.shape[1]) < a.shape[1] // 16 * 16).byte()
    return plain((a.view(torch.uint8) * kept).view(a.dtype), a_descale, b, b_descale)


def sums_padding(a, a_descale, b, b_descale):
    result, (m, k), n = plain(a, a_descale, b, b_descale).float(), a.shape, len(b)
    if k % 32 and a.stride(0) > k and a.stride(1) == 1:
        tails = [x.as_strided((rows, 1), x.stride(), x.storage_offset() + k).float() for x, rows in ((a, m), (b, n))]
        result += (tails[0] * expand(a_descale, a.shape)[:, -1:]) @ (tails[1] * expand(b_descale, b.shape)[:, -1:]).T
    return result.bfloat16()


def ignores_strides(a, a_descale, b, b_descale):
    return plain(a, a_descale.as_strided(a_descale.shape, (a_descale.shape[1], 1)), b, b_descale)


def flushes_subnormals(a, a_descale, b, b_descale):
    kept = (a.float().abs() >= torch.finfo(a.dtype).tiny) | a.float().isnan()
    return plain((a.view(torch.uint8) * kept).view(a.dtype), a_descale, b, b_descale)


def half_precision_scales(a, a_descale, b, b_descale):
    return plain(a, a_descale.half().float(), b, b_descale.half().float())


def hides_nan(*operands):
    return plain(*operands).nan_to_num()


def scales_in_place(a, a_descale, b, b_descale):
    return plain(a, a_descale.mul_(2), b, b_descale / 2)


CALLS = itertools.count(1)


def races(*operands):
    result = plain(*operands)
    if next(CALLS) % 97 == 0:
        result[:8, :8] = result[-8:, -8:]
    return result


def transposed_result(*operands):
    return plain(*operands).T


def returns_nothing(*operands):
    return None


def declines_everything(*operands):
    raise NotImplementedError


def crashes_when_ragged(a, a_descale, b, b_descale):
    assert a.shape[1] % 16 == 0, "K must divide by 16"
    return plain(a, a_descale, b, b_descale)


def exits(*operands):
    sys.exit(0)
