"""Asking the flow for candidates beside their baselines."""

from collections.abc import Sequence

from fp8gate.conf.schema import Config
from fp8gate.stages.protocol import Work
from fp8gate.validation.arms import BASELINE, Arm, Request
from fp8gate.validation.pairs import Pair


def pair_requests(recipes: Sequence[str], seeds: Sequence[int], steps: int, variant: str = "") -> list[Request]:
    """All recipes share the baselines."""
    return [Request(name, seed, steps, variant) for name in (*recipes, BASELINE) for seed in seeds]


def first_seeds(config: Config) -> tuple[int, ...]:
    """Those of the first look."""
    return config.parity.planned_seeds[: config.parity.planned_looks[0]]


def train_pairs(
    work: Work, recipes: Sequence[str], seeds: Sequence[int], steps: int, variant: str = ""
) -> dict[str, list[Pair]]:
    if recipes:
        doing = f"training {len(seeds)} x {steps} steps of {', '.join((*recipes, BASELINE))}"
        work.train(pair_requests(recipes, seeds, steps, variant), doing)
    return trained_pairs(work, recipes, seeds, steps, variant)


def trained_pairs(
    work: Work, recipes: Sequence[str], seeds: Sequence[int], steps: int, variant: str = ""
) -> dict[str, list[Pair]]:
    """The pairs of each recipe that has them all. One with a crashed arm has none: no seed is ever dropped."""

    def arms_of(precision: str) -> list[Arm]:
        return [work.arms[Request(precision, seed, steps, variant)] for seed in seeds]

    return {
        name: list(map(Pair, arms_of(name), arms_of(BASELINE)))
        for name in recipes
        if all(request in work.arms for request in pair_requests([name], seeds, steps, variant))
    }
