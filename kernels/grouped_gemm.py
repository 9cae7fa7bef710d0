"""The experts of a layer as one FP8 GEMM for each of fprop, dgrad and wgrad."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fp8gate.kernels import sliced
from fp8gate.kernels.delayed import DelayedScales, current_scales, is_recomputing
from fp8gate.kernels.fused_quantise import push_each
from fp8gate.kernels.hopper import casts, driver
from fp8gate.kernels.hopper import grouped as hopper
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import ROLES, WHOLE, Recipe

__all__ = ["grouped_linear", "refusal"]

MULTIPLE = 8
"""Of N and K: the kernels move 16 bytes of BF16 at a time."""
BLOCKS = {(1, sliced.SLICE, sliced.SLICE): "blockwise", (1, 1, WHOLE): "rowwise", (WHOLE, WHOLE, WHOLE): "tensorwise"}
"""By the rows of an input's block, the rows of a weight's, and their length along K."""
OPERANDS = "Tensor a, Tensor a_descale, Tensor b, Tensor b_descale, Tensor offsets"
CAST = "Tensor? offsets, str name, str rule, float floor, bool turned, str blocks, Tensor? scales"


def refusal(recipe: Recipe) -> str | None:
    """Why `grouped_linear` does not run a recipe, or None if it does."""
    if recipe.history:
        return f"grouped_linear cannot run {recipe.name}, whose scales live in layers: use the native backend's experts"
    return kernel_refusal(recipe)


def kernel_refusal(recipe: Recipe) -> str | None:
    """The same for `through_layers`."""
    if _blocks(recipe) is None:
        return f"the grouped GEMM cannot run {recipe.name}: it takes the blocks of blockwise, rowwise or tensorwise"
    if not recipe.uniform:
        return f"the grouped GEMM cannot run {recipe.name}: it casts the operands of all three GEMMs alike"
    if recipe.flavour != "ocp" or recipe.scale_rule not in ("exact", "pow2"):
        return f"the grouped GEMM cannot run {recipe.name}: it takes OCP formats, with exact or pow2 scales"
    return None


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor, recipe: Recipe) -> Tensor:
    """Each run of rows of `x[T, K]` times its own `weight[E, N, K]` transposed, as `[T, N]`, with gradients.

    int32 `offsets[E]` holds the row at which each run ends. Each expert is a linear layer of its own, with its own
    scales: in wgrad its blocks start at its first row, and with no rows its gradient is zero. Rows past the last
    offset give zeros. Results are rounded to BF16, and have their tensor's dtype.

    On Hopper the host never waits for the device, so offsets that fall or pass T stop it with an assertion, as a bad
    index does. Elsewhere an exact and slow path runs. All other bad arguments raise ValueError.
    """
    if reason := refusal(recipe):
        raise ValueError(reason)
    check_operands(x, weight, offsets)
    return _apply(x, [weight], offsets, recipe, [])


def through_layers(
    recipe: Recipe, layers: Sequence[nn.Module], x: Tensor, offsets: Tensor, given: Quantised | None = None
) -> Tensor:
    """`grouped_linear` over `Linear` layers of one shape, with their delayed scales and no copy of their weights.

    `given` is the recipe's cast of x, with descales by row, and x is then only its `stand_in`.
    """
    weights, delayed = parts_of(layers)
    check_operands(x, weights[0], offsets, len(weights))
    return _apply(x, weights, offsets, recipe, delayed, learning=layers[0].training, given=given)


def parts_of(layers: Sequence[Any]) -> tuple[list[Tensor], list[DelayedScales]]:
    """The layers' weights, and their delayed scales if they have any."""
    return [layer.weight for layer in layers], [] if layers[0].delayed is None else [layer.delayed for layer in layers]


class Rows(NamedTuple):
    """What a cast reads, as the arguments of `sliced.values_of`."""

    x: Tensor
    source: int = casts.ITSELF
    extra: Tensor | None = None
    order: Tensor | None = None


@dataclass(frozen=True)
class Products:
    """The casts and GEMMs of one call of a layer of experts. The weights are one stack, or a matrix for each expert."""

    recipe: Recipe
    delayed: list[DelayedScales]
    dgrad: bool
    wgrad: bool
    weight_dtype: torch.dtype
    stacked: bool

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        weights: Sequence[Tensor],
        delayed: list[DelayedScales],
        device: torch.device,
        *,
        dgrad: bool,
    ) -> Self:
        training, first = torch.is_grad_enabled(), weights[0]
        if any((weight.shape, weight.dtype, weight.device) != (first.shape, first.dtype, device) for weight in weights):
            raise ValueError(f"the experts' weights must have one shape and one dtype, and be on {device} as x is")
        wgrad = training and any(weight.requires_grad for weight in weights)
        return cls(recipe, delayed, training and dgrad, wgrad, first.dtype, first.ndim == 3)

    def forward(
        self, rows: Rows, weights: Sequence[Tensor], offsets: Tensor, given: Quantised | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The BF16 result, and what `backward` needs: the transposes, then delayed scaling's scales and amaxes.

        A `given` cast of the rows is multiplied as it is, and wgrad's transpose is cast from its values.
        """
        scales = current_scales(self.delayed) if self.delayed else None
        # The weights go first, because their cast is the longest for which the host can run ahead.
        if self.stacked:
            weight = self._cast(Rows(weights[0]), None, "weight", scales, turned=self.dgrad)
        else:
            weight = _cast_each(list(weights), None, *_rule(self.recipe, "weight", self.dgrad, scales))
        if given is None:
            x = self._cast(rows, offsets, "input", scales, turned=self.wgrad)
        else:
            x = sliced.from_rows(given, offsets)
            if self.wgrad:
                x += self._cast(Rows(given.dequantise().to(rows.x.dtype)), offsets, "input", None, turned=True)[2:]
        seen = [] if scales is None else [scales, x[-1], weight[-1]]
        return _by_rows(*x[:2], *weight[:2], offsets), [
            *weight[2 : 2 + 2 * self.dgrad],
            *x[2 : 2 + 2 * self.wgrad],
            *seen,
        ]

    def backward(self, rows: Rows, kept: Sequence[Tensor], offsets: Tensor) -> tuple[Tensor | None, list[Any]]:
        """From the result's gradient to the BF16 gradient of the input, and the weights' gradients if they are due."""
        dy = self._cast(rows, offsets, "gradient", kept[-3] if self.delayed else None, turned=self.wgrad)
        dx = _by_rows(*dy[:2], *kept[:2], offsets) if self.dgrad else None
        dweights: list[Any] = []
        if self.wgrad:
            x, x_descale = kept[2:4] if self.dgrad else kept[:2]
            # The GEMM is faster if it knows that 128 rows share their descale.
            x_descale = x_descale[:, :: sliced.SLICE] if self.recipe.per_tensor else x_descale
            dweight = _by_k(*dy[2:4], x, x_descale, offsets, dy[0].shape[1])
            dweights = [dweight] if self.stacked else list(dweight.to(self.weight_dtype).unbind())
        if self.delayed:
            self.advance(kept, dy[-1])
        return dx, dweights

    def advance(self, kept: Sequence[Tensor], gradient_amaxes: Tensor) -> None:
        push_each(self.delayed, torch.stack([*kept[-2:], gradient_amaxes], dim=1))

    def _cast(
        self, rows: Rows, offsets: Tensor | None, role: str, scales: Tensor | None, *, turned: bool
    ) -> list[Tensor]:
        outputs: list[Tensor] = _cast(rows.x.detach(), offsets, *_rule(self.recipe, role, turned, scales), *rows[1:])
        return outputs


def cast(x: Tensor, offsets: Tensor | None, recipe: Recipe, role: str, *, turned: bool) -> list[Tensor]:
    """`sliced.cast` on the fastest path."""
    outputs: list[Tensor] = _cast(x.detach(), offsets, *_rule(recipe, role, turned, None), casts.ITSELF, None, None)
    return outputs


def cast_routed(x: Tensor, order: Tensor, offsets: Tensor, recipe: Recipe, scales: Tensor | None) -> Quantised:
    """Each route's row of x, gathered inside the quantiser, with descales by row. `scales` has one for each group."""
    rule = (*_rule(recipe, "input", False, None)[:-1], scales)
    data, descale, *_ = _cast(x.detach(), offsets, *rule, casts.GATHERED, None, order)
    return sliced.to_rows(data, descale if recipe.block_k else descale[:1], offsets, x.shape[1])


def _blocks(recipe: Recipe) -> str | None:
    return BLOCKS.get((recipe.block_rows, recipe.weight_block_rows, recipe.block_k))


def _rule(recipe: Recipe, role: str, turned: bool, scales: Tensor | None) -> tuple[Any, ...]:
    """The arguments of `sliced.cast` from `name` to `scales`."""
    own = None if scales is None else scales[ROLES.index(role)]
    return recipe.format(role), recipe.scale_rule, recipe.amax_floor, turned, _blocks(recipe), own


def _apply(
    x: Tensor,
    weights: list[Tensor],
    offsets: Tensor,
    recipe: Recipe,
    delayed: list[DelayedScales],
    *,
    learning: bool = False,
    given: Quantised | None = None,
) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    products, offsets = Products.of(recipe, weights, delayed, x.device, dgrad=x.requires_grad), offsets.contiguous()
    if products.dgrad or products.wgrad:
        y: Tensor = _GroupedGemms.apply(x, offsets, products, given, *weights)  # type: ignore[no-untyped-call]
        return y
    y, kept = products.forward(Rows(x), weights, offsets, given)
    if delayed and learning and torch.is_grad_enabled() and not is_recomputing():
        # Frozen layers have no backward pass in which to advance.
        products.advance(kept, torch.zeros_like(kept[-1]))
    return y.to(x.dtype)


class _GroupedGemms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, offsets: Tensor, products: Products, given: Quantised | None, *weights: Tensor
    ) -> Tensor:
        y, kept = products.forward(Rows(x), weights, offsets, given)
        ctx.save_for_backward(offsets, *kept)
        ctx.products, ctx.weights = products, len(weights)
        return y if x.dtype == y.dtype else y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        offsets, *kept = ctx.saved_tensors
        dx, dweights = ctx.products.backward(Rows(dy), kept, offsets)
        return dx, None, None, None, *(dweights or [None] * ctx.weights)


def check_operands(x: Tensor, weight: Tensor, offsets: Tensor, experts: int | None = None) -> None:
    """With `experts`, the weight is one of that many."""
    floats = hopper.INPUT_DTYPES
    for name, tensor, ndim, dtypes in (
        ("x", x, 2, floats),
        ("weight", weight, 3 if experts is None else 2, floats),
        ("offsets", offsets, 1, (torch.int32,)),
    ):
        if not isinstance(tensor, Tensor) or tensor.ndim != ndim:
            raise ValueError(f"{name} must be a {ndim}-D tensor")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device} but x is on {x.device}")
    experts, (n, k) = experts or weight.shape[0], weight.shape[-2:]
    if x.shape[1] != k or offsets.shape[0] != experts:
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, weight, offsets))
        raise ValueError(f"expected x[T, K], weight[E, N, K] and offsets[E], got shapes {shapes}")
    if 0 in (experts, n, k) or n % MULTIPLE or k % MULTIPLE:
        raise ValueError(f"weight needs an expert, and N and K in multiples of {MULTIPLE}; got {tuple(weight.shape)}")


_is_hopper = functools.cache(driver.is_hopper)


def _operator(name: str, schema: str, like: Callable[..., Any], function: str = "") -> Callable[..., Any]:
    """A function of `sliced`, or its kernel. Eager calls go round the dispatcher, which costs as much as a launch."""

    def first(arguments: Sequence[Any]) -> Any:
        return arguments[0][0] if isinstance(arguments[0], list) else arguments[0]

    def run(*arguments: Any) -> Any:
        return getattr(hopper if _is_hopper(first(arguments).device) else sliced, function or name)(*arguments)

    operator = torch.library.custom_op(
        f"fp8gate::grouped_{name}", run, mutates_args=(), schema=schema, tags=(torch.Tag.needs_exact_strides,)
    )
    operator.register_fake(like)

    def call(*arguments: Any) -> Any:
        return (operator if casts.is_traced(first(arguments)) else run)(*arguments)

    return call


_cast = _operator(
    "cast", f"(Tensor x, {CAST}, int source, Tensor? extra, Tensor? order) -> Tensor[]", sliced.operands_like
)
_cast_each = _operator("cast_each", f"(Tensor[] x, {CAST}) -> Tensor[]", sliced.operands_like, "cast")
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
