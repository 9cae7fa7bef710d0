"""Optimisers' rules on flat samples in FP64. Each gives one row of updates for each reading of its rule."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

ELEMENTWISE = tuple(
    getattr(torch.optim, name) for name in ("Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop")
)
"""torch's further optimisers that treat each element by itself, so that they can run on a sample."""
_EXECUTION = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", "maximize")


class Sgd:
    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self.momentum = state.get("momentum_buffer")

    def updates(self, weights: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> Tensor:
        gradient = gradient + group["weight_decay"] * weights
        if rate := group["momentum"]:
            earlier = self.momentum
            self.momentum = gradient if earlier is None else rate * earlier + (1 - group["dampening"]) * gradient
            gradient = gradient + rate * self.momentum if group["nesterov"] else self.momentum
        return torch.mul(gradient[None], -float(group["lr"]))


class Adam:
    """Each row is one reading of the rule: decay inside the moments or outside, with bias correction or without."""

    def __init__(self, state: Mapping[str, Tensor], count: int, readings: list[tuple[bool, bool]]) -> None:
        zero = torch.zeros((), dtype=torch.float64)
        self.first, self.second = state.get("exp_avg", zero), state.get("exp_avg_sq", zero)
        self.largest, self.count = state.get("max_exp_avg_sq", zero), count
        self.decoupled, self.corrected = torch.tensor(readings, dtype=torch.float64).T[:, :, None]

    def updates(self, weights: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> Tensor:
        (beta1, beta2), decay = map(float, group["betas"]), float(group.get("weight_decay", 0.0)) * weights
        gradient, self.count = gradient + (1 - self.decoupled) * decay, self.count + 1
        self.first = beta1 * self.first + (1 - beta1) * gradient
        self.second = beta2 * self.second + (1 - beta2) * gradient.square()
        self.largest = torch.maximum(self.largest, self.second) if group.get("amsgrad") else self.second
        first = self.first / (1 - self.corrected * beta1**self.count)
        second = self.largest / (1 - self.corrected * beta2**self.count)
        step = (first / (second.sqrt() + group["eps"])).nan_to_num(0.0)
        return torch.mul(step + self.decoupled * decay, -float(group["lr"]))


class Elementwise:
    """torch's own code is the reference here. What it shows is a state that something else rounds or resets."""

    def __init__(self, kind: Any, state: Mapping[str, Any], samples: Mapping[str, Tensor], size: int) -> None:
        self._weights = torch.zeros(size, dtype=torch.float64)
        self._optimiser = kind([self._weights], foreach=False)
        for key, value in state.items():
            is_scalar = key in ("step", "mu_product")
            self._optimiser.state[self._weights][key] = (
                torch.tensor(float(value)) if is_scalar else samples[key].clone()
            )

    def updates(self, weights: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> Tensor:
        settings = {key: value for key, value in group.items() if key not in _EXECUTION}
        self._optimiser.param_groups[0].update(settings, lr=float(group["lr"]))
        self._weights.copy_(weights).grad = gradient.clone()
        # Beneath the wrapper that would call everybody's step hooks.
        inspect.unwrap(type(self._optimiser).step)(self._optimiser)
        return (self._weights - weights)[None]
