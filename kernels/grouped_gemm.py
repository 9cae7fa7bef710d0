"""The experts of a layer as one FP8 GEMM for each of fprop, dgrad and wgrad."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels import sliced
from fp8gate.kernels.hopper import driver
from fp8gate.kernels.hopper import grouped as hopper
from fp8gate.kernels.recipes import Recipe

__all__ = ["grouped_linear", "refusal"]

MULTIPLE = 8
"""Of N and K: the kernels move 16 bytes of BF16 at a time."""
OPERANDS = "Tensor a, Tensor a_descale, Tensor b, Tensor b_descale, Tensor offsets"


def refusal(recipe: Recipe) -> str | None:
    """Why `grouped_linear` does not run a recipe, or None if it does."""
    blocks = (recipe.block_rows, recipe.weight_block_rows, recipe.block_k)
    if blocks != (1, sliced.SLICE, sliced.SLICE):
        return f"the grouped GEMM cannot run {recipe.name}: it takes blocks of 1x128, and 128x128 for weights"
    if not recipe.uniform:
        return f"the grouped GEMM cannot run {recipe.name}: it casts the operands of all three GEMMs alike"
    if recipe.flavour != "ocp" or recipe.scale_rule not in ("exact", "pow2"):
        return f"the grouped GEMM cannot run {recipe.name}: it takes OCP formats, with exact or pow2 scales"
    return None


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor, recipe: Recipe) -> Tensor:
    """Each run of rows of `x[T, K]` times its own `weight[E, N, K]` transposed, as `[T, N]`, with gradients.

    int32 `offsets[E]` holds the row at which each run ends. Each expert is a blockwise linear layer of its own: in
    wgrad its blocks start at its first row, and with no rows its gradient is zero. Rows past the last offset give
    zeros. Results are rounded to BF16, and have their tensor's dtype.

    On Hopper the host never waits for the device, so offsets that fall or pass T stop it with an assertion, as a bad
    index does. Elsewhere an exact and slow path runs. All other bad arguments raise ValueError.
    """
    _check(x, weight, offsets, recipe)
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    training = torch.is_grad_enabled()
    wanted = (training and x.requires_grad, training and weight.requires_grad)
    y: Tensor = _GroupedGemms.apply(x, weight, offsets.contiguous(), recipe, *wanted)  # type: ignore[no-untyped-call]
    return y


def cast(x: Tensor, offsets: Tensor | None, recipe: Recipe, role: str, *, turned: bool) -> list[Tensor]:
    """`sliced.cast` on the fastest path."""
    outputs: list[Tensor] = _cast(
        x.detach(), offsets, recipe.format(role), recipe.scale_rule, recipe.amax_floor, turned
    )
    return outputs


class _GroupedGemms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor, recipe: Recipe, dgrad: bool, wgrad: bool
    ) -> Tensor:
        # The weights go first, because their cast is the longest for which the host can run ahead.
        cast_weight = cast(weight, None, recipe, "weight", turned=dgrad)
        cast_x = cast(x, offsets, recipe, "input", turned=wgrad)
        ctx.save_for_backward(offsets, *cast_weight[2:], *cast_x[2:])
        ctx.recipe, ctx.dgrad, ctx.wgrad = recipe, dgrad, wgrad
        y: Tensor = _by_rows(*cast_x[:2], *cast_weight[:2], offsets)
        return y if x.dtype == y.dtype else y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        offsets, *turned = ctx.saved_tensors
        cast_dy = cast(dy, offsets, ctx.recipe, "gradient", turned=ctx.wgrad)
        dx = _by_rows(*cast_dy[:2], *turned[:2], offsets) if ctx.dgrad else None
        dweight = _by_k(*cast_dy[2:], *turned[-2:], offsets, dy.shape[0]) if ctx.wgrad else None
        return dx, dweight, None, None, None, None


def _check(x: Tensor, weight: Tensor, offsets: Tensor, recipe: Recipe) -> None:
    if reason := refusal(recipe):
        raise ValueError(reason)
    floats = hopper.INPUT_DTYPES
    for name, tensor, ndim, dtypes in (
        ("x", x, 2, floats),
        ("weight", weight, 3, floats),
        ("offsets", offsets, 1, (torch.int32,)),
    ):
        if not isinstance(tensor, Tensor) or tensor.ndim != ndim:
            raise ValueError(f"{name} must be a {ndim}-D tensor")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device} but x is on {x.device}")
    experts, n, k = weight.shape
    if x.shape[1] != k or offsets.shape[0] != experts:
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, weight, offsets))
        raise ValueError(f"expected x[T, K], weight[E, N, K] and offsets[E], got shapes {shapes}")
    if 0 in (experts, n, k) or n % MULTIPLE or k % MULTIPLE:
        raise ValueError(f"weight needs an expert, and N and K in multiples of {MULTIPLE}; got {tuple(weight.shape)}")


_is_hopper = functools.cache(driver.is_hopper)


def _operator(name: str, schema: str, like: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `sliced`, or its kernel. Eager calls go round the dispatcher, which costs as much as a launch."""

    def run(*arguments: Any) -> Any:
        return getattr(hopper if _is_hopper(arguments[0].device) else sliced, name)(*arguments)

    operator = torch.library.custom_op(
        f"fp8gate::grouped_{name}", run, mutates_args=(), schema=schema, tags=(torch.Tag.needs_exact_strides,)
    )
    operator.register_fake(like)

    def call(*arguments: Any) -> Any:
        return (operator if torch.compiler.is_compiling() or type(arguments[0]) is not Tensor else run)(*arguments)

    return call


_cast = _operator(
    "cast",
    "(Tensor x, Tensor? offsets, str name, str rule, float floor, bool turned) -> Tensor[]",
    sliced.operands_like,
)
_by_rows = _operator(
    "by_rows",
    f"({OPERANDS}) -> Tensor",
    lambda a, _, b, *rest: a.new_empty((a.shape[1], b.shape[1]), dtype=torch.bfloat16),
)
_by_k = _operator(
    "by_k",
    f"({OPERANDS}, SymInt tokens) -> Tensor",
    lambda a, _, b, __, offsets, tokens: a.new_empty((offsets.shape[0], a.shape[1], b.shape[1]), dtype=torch.bfloat16),
)
