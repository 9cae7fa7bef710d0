"""Finding, among an optimiser's tensors, the one that trains each of the model's parameters."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8gate.stages.training.probes.taps.weight_checks import first_row
from fp8gate.stages.training.probes.tensors import extremes, is_sharded, local_values, sampled, sampled_places


@dataclass(frozen=True, eq=False)
class Held:
    """A parameter as an optimiser holds it: whole, as an FP32 copy, as this rank's shard, or in a flat buffer."""

    master: Any
    group: dict[str, Any]
    start: int = 0
    """The place of its first element in the flat parameter. It is negative if other parameters come first."""

    @property
    def gradient(self) -> Tensor | None:
        return gradient_of(self.master)

    def sampled_gradient(self, shape: torch.Size, turn: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The parameter's sample of what the optimiser is given, and which of its elements this rank holds."""
        return self.sample_of(self.gradient, shape, turn, device)

    def sample_of(
        self, tensor: Tensor | None, shape: torch.Size, turn: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """The same of any tensor that is laid out as the master is."""
        own = local_values(self.master)
        places = sampled_places(shape, turn, device) - self.start
        inside = (places >= 0) & (places < (0 if own is None else own.numel()))
        if tensor is None:
            return torch.zeros(places.shape, device=device), inside
        chosen = places.clamp(0, tensor.numel() - 1).to(tensor.device)
        return tensor.reshape(-1)[chosen].to(device, torch.float32), inside


def gradient_of(master: Any) -> Tensor | None:
    """Megatron's precision-aware optimiser takes a gradient of another dtype under another name."""
    decoupled = getattr(master, "decoupled_grad", None)
    return local_values(master.grad if decoupled is None else decoupled)


def find_held(optimiser: torch.optim.Optimizer, parameters: Mapping[str, Any], model: set[int]) -> dict[str, Held]:
    """By name. `model` holds the `id` of each of the model's parameters, frozen ones included."""
    held = {id(master): Held(master, group) for group in optimiser.param_groups for master in group["params"]}
    copies: dict[torch.Size, list[Held]] = defaultdict(list)
    for key, each in held.items():
        if key not in model and each.gradient is not None and not is_sharded(each.master):
            copies[each.master.shape].append(each)
    found = {}
    for name, parameter in parameters.items():
        if own := held.get(id(parameter)):
            start = first_row(parameter) if is_sharded(parameter) else 0
            if start is not None:
                found[name] = Held(parameter, own.group, start * parameter.shape[1:].numel())
        elif own := held.get(id(getattr(parameter, "main_param", None))):
            if (start := _start_in_main_grad(parameter, own)) is not None:
                found[name] = Held(own.master, own.group, start)
        elif own := next((each for each in copies[parameter.shape] if _is_copy(each.master, parameter)), None):
            copies[parameter.shape].remove(own)
            found[name] = own
    for flat in [each for shape, left in copies.items() if len(shape) == 1 for each in left]:
        found |= _in_flat(flat, {name: each for name, each in parameters.items() if name not in found})
    return _unambiguous(found, parameters)


def _in_flat(flat: Held, parameters: Mapping[str, Any]) -> dict[str, Held]:
    """The parameters that lie one after another in this buffer, in the model's order."""
    found, start = {}, 0
    for name, parameter in parameters.items():
        part, values = flat.master.detach()[start : start + parameter.numel()], local_values(parameter)
        if values is not None and part.numel() == values.numel() and _is_copy(part.view(values.shape), values):
            # A constant, such as a new norm's weight, could be any other.
            if extremes(values).diff().any():
                found[name] = Held(flat.master, flat.group, -start)
            start += values.numel()
    return found


def _start_in_main_grad(parameter: Any, held: Held) -> int | None:
    """Megatron's distributed optimiser is given a slice of `main_grad`."""
    if held.master.numel() == parameter.numel():
        return 0
    whole, part = local_values(getattr(parameter, "main_grad", None)), held.gradient
    if whole is None or part is None or whole.dtype != part.dtype:
        return None
    start = (part.data_ptr() - whole.data_ptr()) // whole.element_size()
    return start if 0 <= start <= whole.numel() - part.numel() else None


def _is_copy(master: Tensor, parameter: Tensor) -> bool:
    own, other = local_values(master), local_values(parameter)
    if own is None or other is None:
        return False
    return torch.equal(sampled(own, 0).to(other.device, other.dtype).float(), sampled(other, 0))


def _unambiguous(found: dict[str, Held], parameters: Mapping[str, Any]) -> dict[str, Held]:
    """Copies are matched by their values, which says nothing while several are equal, as new norms are."""
    alike: dict[tuple[torch.Size, float], list[str]] = defaultdict(list)
    for name, held in found.items():
        parameter = parameters[name]
        by_value = held.master is not parameter and held.master is not getattr(parameter, "main_param", None)
        if by_value and (values := local_values(parameter)) is not None:
            alike[values.shape, float(sampled(values, 0).sum())].append(name)
    unsure = {name for names in alike.values() if len(names) > 1 for name in names}
    return {name: held for name, held in found.items() if name not in unsure}
