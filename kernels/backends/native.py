"""fp8gate's layer on FP8 tensor cores."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fp8gate.kernels import fused_quantise, grouped_gemm
from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends.base import Unsupported, require_fp8_hardware
from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.kernels.gemm import block_scaled_mm, promotion_interval
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.hopper.driver import is_hopper
from fp8gate.kernels.linear import Linear
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import OPERAND_FIELDS, WHOLE, Cast, Recipe

BLOCK = 128


@dataclass(frozen=True, eq=False)
class InOneLaunch:
    """The grouped GEMM of one layer of experts."""

    recipe: Recipe

    def __call__(self, layers: Sequence[nn.Module], x: Tensor, offsets: Tensor) -> Tensor:
        return grouped_gemm.through_layers(self.recipe, layers, x, offsets)


class Native(Emulated):
    name = "native"
    emulated = False
    has_attention = False
    multiple = 16

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        super().__init__(_for_card(recipe, device), device)
        blocks = (recipe.block_rows, recipe.weight_block_rows, recipe.block_k)
        if recipe.forward_format == "e5m2":
            raise Unsupported(f"backend native cannot run {recipe.name}: its GEMMs take E5M2 for gradients only")
        offered = (None, Cast(format="bf16"), *[Cast(block_rows=WHOLE)] * (blocks == (1, 1, WHOLE)))
        if other := [key for key in OPERAND_FIELDS if getattr(recipe, key) not in offered]:
            raise Unsupported(f"backend native has no GEMM for the {other[0]} of {recipe.name}; use backend=emulated")
        if blocks in ((1, BLOCK, BLOCK), (1, 1, BLOCK)):
            if torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
                raise Unsupported(f"backend native runs {recipe.name} on Hopper only; use backend=te or emulated")
            self.multiple = BLOCK
        elif blocks not in ((WHOLE, WHOLE, WHOLE), (1, 1, WHOLE)):
            raise Unsupported(
                f"backend native has no GEMM for the blocks of {recipe.name}; "
                "use backend=emulated, or backend=te for mxfp8 on Blackwell"
            )

    @property
    def label(self) -> str:
        return f"{self.name} (fnuz)" if self.recipe.flavour == "fnuz" else self.name

    def linear(self, master: nn.Linear) -> nn.Module:
        return Linear(master, self, fused_quantise.FusedScales)

    def experts(self, masters: Experts) -> Experts:
        if grouped_gemm.kernel_refusal(self.recipe) or not is_hopper(self.device):
            return super().experts(masters)
        return Experts.joined(map(self.linear, masters.linears), InOneLaunch(self.recipe))

    def accumulation(self, gemm: str) -> Accumulation:
        if self.recipe.block_k:
            return Accumulation("hopper", promotion_interval(self.recipe.block_k))
        return super().accumulation(gemm)

    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised:
        return fused_quantise.quantise(x, self.recipe, role, scale)

    def quantise_both(self, x: Tensor, role: str, scale: Tensor | None = None) -> tuple[Quantised, Quantised]:
        return fused_quantise.quantise_both(x, self.recipe, role, scale)

    def multiply(self, a: Quantised, b: Quantised, gemm: str) -> Tensor:
        if self.recipe.block_k:
            return block_scaled_mm(a.data, a.descale, b.data, b.descale)
        descales = a.descale, b.descale
        if self.recipe.per_tensor and torch.compiler.is_compiling():
            descales = a.descale.view(()), b.descale.view(())
        elif not self.recipe.per_tensor:
            # An operand with one scale for the tensor has it repeated for each row.
            rows, columns = (each.descale.reshape(-1).expand(len(each.data)).contiguous() for each in (a, b))
            descales = rows.view(-1, 1), columns.view(1, -1)
        fast = self.recipe.fast_accumulation(gemm)
        return torch._scaled_mm(
            _k_major(a.data), _k_major(b.data).t(), *descales, out_dtype=torch.bfloat16, use_fast_accum=fast
        )


def _for_card(recipe: Recipe, device: torch.device) -> Recipe:
    """On an AMD card that has FNUZ only, the default flavour becomes FNUZ. This has not run on AMD hardware."""
    if torch.version.hip:
        with contextlib.suppress(Unsupported):
            require_fp8_hardware(Native.name, fnuz := replace(recipe, flavour="fnuz"), device)
            return fnuz
    require_fp8_hardware(Native.name, recipe, device)
    return recipe


def _k_major(data: Tensor) -> Tensor:
    return data if data.is_contiguous() else data.view(torch.uint8).contiguous().view(data.dtype)
