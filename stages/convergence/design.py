"""Which arms a parity verdict rests on: whole pairs only, or forks with a few whole pairs."""

from collections.abc import Sequence

from fp8gate.conf.schema import Config
from fp8gate.stages.paired_training import pair_requests
from fp8gate.stages.protocol import Work
from fp8gate.validation.arms import BASELINE, Request, fork_at
from fp8gate.validation.pairs import Pair


def why_no_forks(config: Config) -> str | None:
    """What keeps this set-up from forking, whichever design is asked for."""
    start, steps = config.train.bf16_steps, fork_steps(config)
    if not start < steps[0]:
        return f"the BF16 warm-up of {start} steps reaches the first fork; set later parity.forks"
    if len(set(steps)) < len(steps) or steps[-1] >= config.train.steps:
        return f"{config.train.steps} steps are too few for three forks"
    if config.parity.planned_looks[0] < 2:
        return "forks need at least two seeds at the first look"
    return config.engine.why_no_forks


def uses_forks(config: Config) -> bool:
    return config.parity.design == "forks" and not why_no_forks(config)


def fork_steps(config: Config) -> list[int]:
    """The BF16 steps of each fork."""
    return [round(share * config.train.steps) for share in config.parity.forks]


def fork_requests(config: Config, recipes: Sequence[str], seeds: Sequence[int]) -> list[Request]:
    """The longest come first, so that the workers end together."""
    steps = config.train.steps
    return [Request(name, seed, steps, fork_at(at)) for at in fork_steps(config) for name in recipes for seed in seeds]


def resume_request(config: Config, seed: int) -> Request:
    """A fork that stays in BF16. It ends as its baseline does, unless the saved state is incomplete."""
    return Request(BASELINE, seed, config.train.steps, fork_at(fork_steps(config)[-1]))


def requests_for(config: Config, whole_pairs: dict[str, int], seeds: Sequence[int]) -> list[Request]:
    """All arms of one look. `whole_pairs` says by recipe for how many of the first seeds a whole run is trained."""
    steps = config.train.steps
    requests = [Request(name, seed, steps) for name, count in whole_pairs.items() for seed in seeds[:count]]
    # In a small model the baselines are the shortest arms, so workers wait least for each other if these come last.
    requests += pair_requests((), seeds, steps)
    if uses_forks(config):
        requests += [*fork_requests(config, list(whole_pairs), seeds), resume_request(config, seeds[0])]
    return requests


def pairs_of(work: Work, requests: Sequence[Request]) -> list[Pair]:
    """Each of these trained arms beside its baseline."""
    return [Pair(work.arms[each], work.arms[each.baseline]) for each in requests]
