"""Which layers of an FP8 model are wrong, and which cost most."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.serving.checkpoint.quantization_config import is_ignored
from fp8gate.stages.serving.checkpoint.select_layers import STAY_WIDE
from fp8gate.stages.serving.served_model import Served, Variant, rounded
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.serving import describe
from fp8gate.validation.stage_names import SERVING

LARGEST_ERROR = 0.15
"""Relative, of a weight matrix. Rounding costs about 0.027 in E4M3 and 0.053 in E5M2."""
NAMED = 5
RELABELLED = {
    0.5: "half the baseline's: these are OCP bytes labelled FNUZ",
    2.0: "twice the baseline's: these are FNUZ bytes labelled OCP",
}


def check_weights(served: Served, weights: Mapping[str, Quantised], subject: str) -> Finding:
    """Against the baseline's. It needs no data, so a model that happens to bear the damage cannot hide it."""
    errors, broken, relabelled = {}, [], defaultdict(list)
    for name, weight in weights.items():
        exact, values = served.layout.plain[name].weight.float().cpu(), weight.dequantise()
        if not values.isfinite().all():
            broken.append(name)
        # OCP's negative zero is NaN in FNUZ, and FNUZ's 240 is NaN in OCP.
        values, exact = (torch.where(values.isfinite(), each, 0) for each in (values, exact))
        errors[name] = _error(values, exact)
        for factor in RELABELLED:
            if _error(values / factor, exact) < LARGEST_ERROR < errors[name]:
                relabelled[factor].append(name)
    worst = max(errors, key=errors.__getitem__)
    status, message = Status.PASS, f"{len(errors)} FP8 weights lie within {errors[worst]:.1%} of the baseline's"
    if relabelled:
        factor, names = max(relabelled.items(), key=lambda item: len(item[1]))
        status = Status.FAIL
        message = (
            f"{len(names)} of {len(errors)} FP8 weights, such as {names[0]}, are {RELABELLED[factor]} without "
            "rescaling; change the original's flavour with `fp8gate port`"
        )
    elif broken:
        status, message = Status.FAIL, f"{len(broken)} FP8 weights, such as {broken[0]}, hold NaN or infinity"
    elif errors[worst] > LARGEST_ERROR:
        status = Status.WARN
        message = f"{worst} is {errors[worst]:.0%} from the baseline's; unless it was smoothed or tuned, one is wrong"
    return Finding(SERVING, "weights", subject, status, message, errors[worst], LARGEST_ERROR)


def check_config(
    served: Served, in_fp8: Collection[str], quantization: Mapping[str, Any], subject: str
) -> Iterator[Finding]:
    """A loader believes the config: it drops an ignored layer's scale, and makes one up where none is stored."""
    for name in served.layout.plain:
        ignored = is_ignored(quantization, name)
        never_cast = any(fnmatchcase(name, pattern) for pattern in STAY_WIDE)
        if ignored == (name in in_fp8) and (ignored or not never_cast):
            stored, said = ("FP8", "BF16") if ignored else ("BF16", "FP8")
            message = f"{name} is stored in {stored}, but by the quantization_config a loader takes it for {said}"
            yield Finding(SERVING, "config", subject, Status.FAIL, f"{message}; correct its list of ignored layers")
            return


def _error(values: Tensor, exact: Tensor) -> float:
    return float((values - exact).norm() / exact.norm().clamp(min=torch.finfo(torch.float32).tiny))


def layer_costs(served: Served, variant: Variant, batches: Iterable[Tensor]) -> dict[str, float]:
    """The KL divergence that each layer alone would cause, in nats per token, from one backward pass in BF16.

    To second order that is half the mean square of (the layer's error) . (the gradient of the log-probability of a
    token drawn from the model). Errors at different positions are taken to be independent.
    """
    costs: dict[str, float] = defaultdict(float)
    probes: list[tuple[str, Tensor]] = []

    def probe(name: str, x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            if name in variant.layers:
                error = rounded(variant.layers[name](x, served.layout.plain[name].bias)) - y
            elif name in variant.cache:
                error = variant.cache[name](x) - y
            else:
                return y
        # Its gradient is that dot product, at each position. Keys and values have their heads before the positions.
        shape = [*y.shape[:-1], 1]
        if name in variant.cache and y.ndim == 4:
            shape[1] = 1
        probes.append((name, y.new_zeros(shape, requires_grad=True)))
        return y + probes[-1][1] * error

    tokens, random = 0, torch.Generator(served.device).manual_seed(0)
    for batch in batches:
        with torch.enable_grad():
            logs = served.logits(batch, watcher=probe).flatten(0, 1).log_softmax(-1)
            drawn = logs.gather(1, torch.multinomial(logs.detach().exp(), 1, generator=random)).sum()
        gradients = torch.autograd.grad(drawn, [each for _, each in probes], materialize_grads=True)
        for (name, _), gradient in zip(probes, gradients, strict=True):
            costs[name] += float(gradient.square().sum()) / 2
        probes.clear()
        tokens += batch.numel()
    return {name: costs[name] / tokens for name in sorted(costs, key=lambda name: -costs[name])}


def name_costliest(costs: Mapping[str, float], variant: str, status: Status, subject: str) -> Finding:
    """`status` is the variant's. This finding only informs, so that it is shown where the variant did not pass."""
    total = sum(costs.values())
    named = ", ".join(f"{name} ({cost / (total or 1):.0%})" for name, cost in list(costs.items())[:NAMED])
    message = f"{describe(variant)}: the largest shares of the KL divergence come from {named}"
    shown = Status.PASS if status is Status.PASS else Status.WARN
    details = {"variant": variant, "costs": dict(costs)}
    return Finding(SERVING, "layers", subject, shown, message, total, required=False, details=details)
