"""torchao's float8 training. Without a GPU it runs in torchao's own emulation, and is labelled so."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends.base import Backend, Unsupported, require_fp8_hardware, require_match
from fp8gate.kernels.formats import format_of
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import RECIPES, Recipe

AMAX_FLOOR = 1e-12
"""torchao's, in every recipe."""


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
        require_match(self.name, self.recipe, replace(RECIPES[kind], amax_floor=AMAX_FLOOR, flavour=flavour))

    def linear(self, master: nn.Linear) -> nn.Module:
        from torchao.float8 import convert_to_float8_training

        layer: nn.Module = convert_to_float8_training(master, config=self._config)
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
