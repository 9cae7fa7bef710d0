"""Measuring where a mixture of experts sends its tokens."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fp8gate.stages.training.models.moe import Mixture, MoeDecoder, RouterChoice, one_hot
from fp8gate.validation.rules.routing import CHANGED, ENTROPY, EVENNESS, LOAD, ROUTING, TRAIN_EVENNESS


class RoutingWatch:
    """For any model but `model=moe` it sees nothing, and gives no metrics."""

    def __init__(self, model: nn.Module) -> None:
        modules = model.named_modules() if isinstance(model, MoeDecoder) else ()
        self._routers = {name: each.router for name, each in modules if isinstance(each, Mixture)}
        self._passes: list[dict[str, list[RouterChoice]]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        seen: dict[str, list[RouterChoice]] = defaultdict(list)

        def keep(name: str, _: nn.Module, inputs: object, choice: RouterChoice) -> None:
            seen[name].append(RouterChoice(*(each.detach().flatten(0, 1) for each in choice)))

        with ExitStack() as hooks:
            for name, router in self._routers.items():
                hooks.enter_context(router.register_forward_hook(functools.partial(keep, name)))
            yield
        self._passes.append(seen)

    def of_step(self) -> dict[str, Tensor]:
        """After one training step was watched. The host waits for nothing."""
        layers = [_evenness(_visits(choices).float().mean(0)) for choices in self._passes[0].values()]
        return {TRAIN_EVENNESS: torch.stack(layers).min()} if layers else {}

    def of_evaluation(self) -> dict[str, float]:
        """After the held-out batches were watched in the arm's own precision, and then perhaps in BF16."""
        metrics: dict[str, float] = {}
        for name, choices in self._passes[0].items():
            visits, probabilities = _visits(choices), torch.cat([each.probabilities for each in choices])
            load, routes = visits.sum(0).double(), visits.sum()
            values = {
                EVENNESS: _evenness(load),
                ENTROPY: torch.special.entr(probabilities).sum(1).mean(),
                **{f"{LOAD}/{expert}": share for expert, share in enumerate(load / routes)},
            }
            if len(self._passes) > 1:
                values[CHANGED] = (visits & ~_visits(self._passes[1][name])).sum() / routes
            metrics |= {f"{ROUTING}{name}/{key}": float(value) for key, value in values.items()}
        return metrics


def _visits(choices: list[RouterChoice]) -> Tensor:
    """`[tokens, experts]`: whether the token goes there."""
    return one_hot(torch.cat([each.chosen for each in choices]), choices[0].probabilities.shape[1]).any(1)


def _evenness(load: Tensor) -> Tensor:
    """Jain's index: the share of the experts that would carry this load if it were even among them."""
    return load.sum().square() / (len(load) * load.square().sum())
