"""Is a gradient that of the function that ran? Central differences of the function itself tell, whatever it is."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fp8gate.stages.training.probes.tensors import Unprobed, all_finite

STEPS = (2.0**-7, 2.0**-11, 2.0**-4)
"""Relative to each value. A gradient is wrong only if all three disagree with it, and agree with each other."""
TOLERANCE = {4: 0.02, 2: 0.05}
"""Relative, by the bytes of the narrowest tensor in the real pass. One rounding to BF16 is 0.004."""
SMOOTH = 0.1
"""Relative RMS difference of the steps' slopes, above which the function rounds, selects or has kinks."""
LARGEST = 1 << 26
"""Elements of a tensor. A few FP32 copies of it are needed."""

Function = Callable[[Mapping[str, Tensor]], Sequence[Tensor]]


def wrong_gradients(
    function: Function,
    point: Mapping[str, Tensor],
    output_gradients: Sequence[Tensor | None],
    claimed: Mapping[str, Tensor | None],
    seed: int,
    left_out: Mapping[str, int] | None = None,
) -> dict[str, str]:
    """By name, what is wrong with the claimed gradients of a function of named tensors, which it must not change.

    Raises `Unprobed` if its slope cannot be measured. A gradient that passes straight through a rounding is such a
    case, and no fault. `left_out` gives tensors a row that is not judged, as an embedding's padding is not.
    """
    given = [each for each in (*point.values(), *output_gradients) if each is not None]
    if not all_finite(*given):
        return {}
    tolerance = TOLERANCE[2 if any(each.element_size() < 4 for each in given) else 4]
    point = {name: value.detach().float() for name, value in point.items()}
    dy = _flat([each for each in output_gradients if each is not None]).double()
    random = torch.Generator(dy.device).manual_seed(seed)
    wrong: dict[str, str] = {}

    def slope(name: str, direction: Tensor, step: float) -> Tensor:
        ends = (function({**point, name: point[name] + side * step * direction}) for side in (1, -1))
        above, below = ([y for y, used in zip(end, output_gradients, strict=True) if used is not None] for end in ends)
        # Masked outputs are infinite at both ends.
        return ((_flat(above) - _flat(below)) / (2 * step)).nan_to_num(0.0, 0.0, 0.0)

    for name, gradient in claimed.items():
        value = point[name]
        gradient = torch.zeros_like(value) if gradient is None else gradient.float()
        if not all_finite(gradient):
            continue  # The weights will show it, unless the trainer skips the step.
        size = value.abs() + (value.abs().mean(-1, keepdim=True) / 4 if value.any() else 0.1)
        if left_out and name in left_out:
            size[left_out[name]] = 0
        signs = torch.randint(2, value.shape, generator=random, device=dy.device).to(value) * 2 - 1
        # Along the gradient a wrong factor shows, and in a random direction what is left out.
        for direction in (gradient.sign() * size, signs * size):
            terms, slopes = (gradient * direction).double(), []
            said = float(terms.sum())
            for step in STEPS:
                slopes.append(dy * slope(name, direction, step))
                found = float(slopes[0].sum())
                allowed = tolerance * max(abs(found), float(slopes[0].norm()), float(terms.norm()))
                if abs(said - float(slopes[-1].sum())) <= allowed:
                    break
            else:
                differences = [other - slopes[0] for other in slopes[1:]]
                if not slopes[0].any() or max(each.norm() for each in differences) > SMOOTH * slopes[0].norm():
                    raise Unprobed("its forward pass is not smooth")
                doubt = max(abs(float(each.sum())) + float(each.norm()) for each in differences)
                if abs(said - found) > allowed + 3 * doubt:
                    share = f"{said / found:.3g} times the slope of the forward pass" if found else "without a slope"
                    wrong.setdefault(name, f"gets a gradient {share}" if gradient.any() else "gets no gradient")
    return wrong


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().float().flatten() for each in tensors])
