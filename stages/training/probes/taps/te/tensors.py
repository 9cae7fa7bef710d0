"""Transformer Engine's operands as plain codes and scales, and the values that its fused modules cast into them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fp8gate.kernels.formats import decode_e8m0, format_named
from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.training.probes.tensors import Unprobed, classes_of

BLOCK = 128
MX_BLOCK = 32
FORMATS = {"kFloat8E4M3": "e4m3", "kFloat8E5M2": "e5m2"}
_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "srelu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
}
_GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}


def is_quantised(tensor: object) -> bool:
    kinds = classes_of(tensor, "transformer_engine")
    return "QuantizedTensorStorage" in kinds and "IdentityTensorStorage" not in kinds


def flavour_of(device: torch.device) -> str:
    """ROCm's Transformer Engine keeps the formats' names, but writes FNUZ on an MI300. This has not run on one."""
    on_amd = torch.version.hip and device.type == "cuda"
    return "fnuz" if on_amd and torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94") else "ocp"


def unswizzled(scales: Tensor) -> Tensor:
    """A padded grid `[rows, blocks]` from cuBLAS's order: tiles of 128 x 4, with 4 x 32 rows interleaved."""
    rows, blocks = scales.shape
    return scales.reshape(rows // 128, blocks // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, blocks)


def codes_of(tensor: Any, *, transposed: bool) -> Quantised:
    """The copy that a GEMM reads: TE keeps one for each orientation."""
    kinds = classes_of(tensor, "transformer_engine")
    name = FORMATS.get(getattr(getattr(tensor, "_fp8_dtype", None), "name", ""))
    fnuz = bool(torch.version.hip) and flavour_of(torch.device("cuda")) == "fnuz"
    dtype = format_named(name + "fnuz" * fnuz).dtype if name else None
    if dtype and "Float8TensorStorage" in kinds:
        if transposed and tensor._transpose is not None and not tensor._transpose_invalid:
            data = tensor._transpose.flatten(1)
        else:
            data = tensor._data.flatten(0, -2).T if transposed else tensor._data.flatten(0, -2)
        return Quantised(data.view(dtype), tensor._scale_inv.reshape(1, 1))
    if dtype and "Float8BlockwiseQTensorStorage" in kinds:
        data = tensor._columnwise_data.flatten(1) if transposed else tensor._rowwise_data.flatten(0, -2)
        grid = tensor._columnwise_scale_inv if transposed else tensor._rowwise_scale_inv
        rows, grid = (-(-len(data) // BLOCK), grid) if tensor._is_2D_scaled else (len(data), grid.T)
        # TE pads its grids.
        return Quantised(data.view(dtype), grid[:rows, : -(-data.shape[1] // BLOCK)])
    if dtype and "MXFP8TensorStorage" in kinds:
        data = tensor._columnwise_data.flatten(0, -2).T if transposed else tensor._rowwise_data.flatten(0, -2)
        grid = tensor._columnwise_scale_inv.T if transposed else tensor._rowwise_scale_inv
        if getattr(tensor, "_with_gemm_swizzled_scales", False):
            # The columns' scales are swizzled as the rows' of the transpose would be.
            grid = unswizzled(grid.T.reshape(grid.shape) if transposed else grid)
        return Quantised(data.view(dtype), decode_e8m0(grid[: len(data), : data.shape[1] // MX_BLOCK]))
    raise Unprobed(f"its operands are {type(tensor).__name__}s in a layout that is not read")


def normalised(module: Any, x: Tensor) -> Tensor:
    """What a fused module's norm hands to its first GEMM."""
    dtype = module.activation_dtype
    x, gamma = x.to(dtype).float(), module.layer_norm_weight.to(dtype).float() + module.zero_centered_gamma
    if module.normalization == "RMSNorm":
        return functional.rms_norm(x, x.shape[-1:], gamma, module.eps)
    return functional.layer_norm(x, x.shape[-1:], gamma, module.layer_norm_bias.to(dtype).float(), module.eps)


def norm_weight_gradient(module: Any, x: Tensor, dy: Tensor) -> tuple[Tensor, float]:
    """From the gradient of a fused norm's output; and the 2-norm of the terms of that sum."""
    norm = functional.rms_norm if module.normalization == "RMSNorm" else functional.layer_norm
    terms = norm(x.detach().to(module.activation_dtype).float(), x.shape[-1:], eps=module.eps).mul_(dy)
    return terms.sum(0), float(terms.norm())


def activated(name: str, x: Tensor) -> Tensor | None:
    """None for an activation that is not known here."""
    if name in _GATED:
        gate, value = x.float().chunk(2, dim=-1)
        return _PLAIN[_GATED[name]](gate) * value
    return _PLAIN[name](x.float()) if name in _PLAIN else None


def activation_gradient(name: str, x: Tensor, dy: Tensor) -> Tensor | None:
    # The identity hooks keep this small graph out of an enclosing checkpoint's count of saved tensors.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
        x = x.detach().float().requires_grad_()
        y = activated(name, x)
    return None if y is None else torch.autograd.grad(y, x, dy.float())[0]
