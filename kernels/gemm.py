"""The block-scaled FP8 GEMM: a CUDA kernel on Hopper, and plain torch everywhere else."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fp8gate.kernels.blocks import block_of
from fp8gate.kernels.formats import FORMATS
from fp8gate.kernels.hopper import driver, launch
from fp8gate.kernels.hopper.plan import STAGE_K
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import WHOLE

__all__ = ["block_scaled_mm", "gemm_path", "promotion_interval"]

MOST_PREPARED = 4096
"""Mixture-of-experts layers see a new M at every step, so prepared products must not pile up."""

Product = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_prepared: dict[Hashable, Product] = {}


def block_scaled_mm(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor) -> Tensor:
    """FP8 `a[M, K]` times FP8 `b[N, K]` transposed, as contiguous BF16 `[M, N]`.

    A descale is a float32 grid with one entry per block of its matrix, and `value = code * descale`. Any sizes and
    strides are accepted; row-major matrices with column-major descales are fastest. The result is the same on every
    call, is computed on the current stream, and has no gradient. A NaN or infinity reaches only the outputs that
    depend on it. Raises ValueError if the arguments do not fit together.
    """
    if torch.compiler.is_compiling() or type(a) is not Tensor:
        _check_types(a, a_descale, b, b_descale)
        result: Tensor = _operator(a.detach(), a_descale.detach(), b.detach(), b_descale.detach())
        return result
    return _multiply(a, a_descale, b, b_descale)


def gemm_path(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor) -> str:
    """Which path `block_scaled_mm` takes for these arguments: `hopper` or `portable`.

    The kernel needs a Hopper GPU, OCP formats and blocks of at least 128 along K. The portable path multiplies the
    dequantised operands in float64.
    """
    _check_types(a, a_descale, b, b_descale)
    blocks = _block("a", a, a_descale), _block("b", b, b_descale)
    fits = (
        driver.is_hopper(a.device)
        and all(matrix.numel() and matrix.dtype in launch.FORMAT_NAMES for matrix in (a, b))
        and all(block_k == WHOLE or block_k >= STAGE_K for _, block_k in blocks)
    )
    return "hopper" if fits else "portable"


def promotion_interval(block_k: int) -> int:
    """The most products that are ever left in the tensor cores' narrow accumulator, for blocks this long along K.

    0 stands for the whole axis. Blocks shorter than 128 take the portable path, which is within any such bound.
    """
    if block_k < 0 or block_k & (block_k - 1):
        raise ValueError(f"block_k must be a power of two, or 0 for the whole axis; got {block_k}")
    return launch.promotion_interval(block_k)


def _multiply(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor) -> Tensor:
    try:
        key = (_signature(a, a_descale), _signature(b, b_descale))
    except AttributeError:
        _check_types(a, a_descale, b, b_descale)
        raise
    product = _prepared.get(key)
    if product is None:
        if len(_prepared) >= MOST_PREPARED:
            _prepared.clear()
        product = _prepared[key] = _prepare(a, a_descale, b, b_descale)
    return product(a, a_descale, b, b_descale)


def _signature(matrix: Tensor, grid: Tensor) -> Hashable:
    """All that checking and preparing depend on."""
    aligned = grid.data_ptr() % launch.ALIGNMENT == 0
    return matrix.shape, matrix.dtype, matrix.device, grid.shape, grid.stride(), grid.dtype, grid.device, aligned


def _prepare(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor) -> Product:
    if gemm_path(a, a_descale, b, b_descale) == "portable":
        return _portable
    return launch.Launch(a, a_descale, b, b_descale)


@torch.no_grad()
def _portable(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor) -> Tensor:
    product = Quantised(a, a_descale).dequantise(torch.float64) @ Quantised(b, b_descale).dequantise(torch.float64).T
    return product.bfloat16()


def _check_types(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor) -> None:
    fp8 = [each.dtype for each in FORMATS.values()]
    for name, tensor in (("a", a), ("a_descale", a_descale), ("b", b), ("b_descale", b_descale)):
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.ndim != 2:
            raise ValueError(f"{name} must have two dimensions, got shape {tuple(tensor.shape)}")
        if name.endswith("descale") and tensor.dtype != torch.float32:
            raise ValueError(f"{name} must be float32, got {tensor.dtype}")
        if not name.endswith("descale") and tensor.dtype not in fp8:
            raise ValueError(f"{name} must have an FP8 dtype, got {tensor.dtype}")
        if tensor.device != a.device:
            raise ValueError(f"{name} is on {tensor.device} but a is on {a.device}")
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"a[M, K] and b[N, K] must agree on K, got shapes {tuple(a.shape)} and {tuple(b.shape)}")


def _block(name: str, matrix: Tensor, grid: Tensor) -> tuple[int, int]:
    try:
        return block_of(matrix, grid)
    except ValueError as error:
        raise ValueError(
            f"{name}_descale {tuple(grid.shape)} does not fit {name} {tuple(matrix.shape)}: {error}"
        ) from None


# torch.compile sees one opaque operator. Eager calls go round it, because the dispatcher costs as much as the launch.
_operator = torch.library.custom_op("fp8gate::block_scaled_mm", _multiply, mutates_args=())


@_operator.register_fake
def _result_like(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=torch.bfloat16)
