"""torchao's float8 training. Without a GPU it runs in torchao's own emulation, and is labelled so."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends.base import Backend, Unsupported, require_fp8_hardware, require_match
from fp8gate.kernels.formats import format_of
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import BF16, OPERAND_FIELDS, RECIPES, WHOLE, Cast, Recipe

AMAX_FLOOR = 1e-12
"""torchao's, in every recipe."""
CAST_CONFIGS = dict(
    zip(
        OPERAND_FIELDS,
        (
            "cast_config_input",
            "cast_config_weight",
            "cast_config_grad_output",
            "cast_config_weight_for_grad_input",
            "cast_config_grad_output_for_grad_weight",
            "cast_config_input_for_grad_weight",
        ),
        strict=True,
    )
)
"""The field of torchao's config for each operand."""


class Torchao(Backend):
    name = "torchao"
    multiple = 16

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        super().__init__(replace(recipe, amax_floor=recipe.amax_floor or AMAX_FLOOR), device)
        self.emulated = device.type != "cuda"
        if not self.emulated:
            require_fp8_hardware(self.name, recipe, device)
        if recipe.history or recipe.block_k:
            raise Unsupported(f"backend torchao runs tensorwise and rowwise only, not {recipe.name}")
        try:
            from torchao.float8 import Float8LinearConfig
        except ImportError as error:
            raise Unsupported(f"backend torchao needs torchao (the `torchao` extra): {error}") from error
        kind = "tensorwise" if recipe.per_tensor else "rowwise"
        self._config = replace(Float8LinearConfig.from_recipe_name(kind), emulate=self.emulated)
        forward = format_of(torch.empty(0, dtype=self._config.cast_config_input.target_dtype))
        flavour = "fnuz" if forward.name.endswith("fnuz") else "ocp"
        nearest = replace(RECIPES[kind], amax_floor=AMAX_FLOOR, flavour=flavour)
        require_match(self.name, self.recipe, replace(nearest, **_exceptions_offered(self.recipe)))

    def linear(self, master: nn.Linear) -> nn.Module:
        from torchao.float8 import convert_to_float8_training

        layer: nn.Module = convert_to_float8_training(master, config=_with_exceptions(self._config, self.recipe))
        if self.emulated:
            # torchao rounds its results to the input's dtype, which only a GPU's autocast makes BF16.
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].bfloat16(),))
            layer.register_forward_hook(lambda _, inputs, output: output.float())
        return layer

    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised:
        from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
        from torchao.float8.float8_training_tensor import LinearMMConfig

        rule = getattr(self._config, f"cast_config_{'grad_output' if role == 'gradient' else role}")
        cast = hp_tensor_to_float8_dynamic(
            x.detach(),
            rule.target_dtype,
            LinearMMConfig(),
            scaling_granularity=rule.scaling_granularity,
            axiswise_dim=None if self.recipe.per_tensor else -1,
            round_scales_to_power_of_2=self._config.round_scales_to_power_of_2,
        )
        return Quantised(cast._data, cast._scale.reciprocal().view(-1, 1))


def _exceptions_offered(recipe: Recipe) -> dict[str, Any]:
    """Those of the recipe's that torchao runs: a scale per row or per tensor for any operand, and wgrad in BF16.

    Its dgrad does not round an FP32 master weight to BF16, so that GEMM cannot stay in high precision.
    """
    scalings = (Cast(block_rows=WHOLE), Cast(block_rows=1))
    offered: dict[str, Any] = {key: own for key in OPERAND_FIELDS if (own := getattr(recipe, key)) in scalings}
    return offered | ({"wgrad": BF16} if recipe.wgrad == BF16 else {})


def _with_exceptions(config: Any, recipe: Recipe) -> Any:
    from torchao.float8.config import ScalingGranularity, ScalingType

    changes = {}
    for key, field in CAST_CONFIGS.items():
        gemm, role = key.split("_")
        if (own := recipe.cast(gemm, role)) is None:
            off = {"scaling_type": ScalingType.DISABLED, "scaling_granularity": ScalingGranularity.TENSORWISE}
            changes[field] = replace(getattr(config, field), **off)
        else:
            granularity = ScalingGranularity.AXISWISE if own.block(role)[0] else ScalingGranularity.TENSORWISE
            changes[field] = replace(getattr(config, field), scaling_granularity=granularity)
    return replace(config, **changes)
