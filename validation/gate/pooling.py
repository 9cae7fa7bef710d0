"""More seeds for the same code join the earlier ones. Else one could draw new seeds until some happen to pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from fp8gate.validation.arms import BASELINE
from fp8gate.validation.gate.evidence import Evidence


@dataclass(frozen=True)
class Pool:
    seeds: tuple[int, ...]
    looks: tuple[int, ...]
    earlier_looks: int
    """Those taken before and not among `looks`. They widen the bound."""
    earlier_seeds: int


def same_trial(a: Evidence, b: Evidence) -> bool:
    """Whether two flows judge some recipe by arms that differ in their seeds only."""
    return any(b.trials.get(name) == digest for name, digest in a.trials.items() if name != BASELINE)


def joins(new: Evidence, earlier: Evidence) -> bool:
    """Whether the earlier flow saw seeds that bear on the new one."""
    return bool(earlier.seeds_seen) and same_trial(new, earlier) and not earlier.waiver


def pool(new: Evidence, flows: Iterable[Evidence], tried: Iterable[Evidence] = ()) -> Pool | None:
    """The plan that takes the place of the new flow's own, if one must. `flows` come oldest first.

    Those that were only `tried` join in if the new flow picks its seeds, and takes one whose gap they showed.
    """
    looked = (flow for flow in flows if joins(new, flow))
    # A request that is repeated gets the plan that it got before, and so the same verdict.
    earlier = list(takewhile(lambda flow: flow.asked != new.asked, looked))
    picked = new.seeds != list(range(len(new.seeds)))
    shown = [flow for flow in tried if joins(new, flow)] if picked else []
    if any({*flow.seeds_seen} & {*new.seeds} for flow in shown):
        earlier += shown
    taken = {look for flow in earlier for look in _looks(flow, flow.seeds, flow.looks)}
    seen = list(dict.fromkeys(seed for flow in earlier for seed in flow.seeds_seen))
    # A look that is added among the seeds already seen could be at the best of them.
    added = (look for look in new.looks if not _looks(new, new.seeds, [look]) <= taken)
    if taken <= _looks(new, new.seeds, new.looks) and all({*seen} <= {*new.seeds[:look]} for look in added):
        return None
    seeds = tuple(dict.fromkeys([*seen, *new.seeds]))
    sizes = {len({*seen, *new.seeds[:look]}) for look in new.looks}
    looks = tuple(sorted(sizes - {len(seen)} or sizes))
    return Pool(seeds, looks, len(taken - _looks(new, seeds, looks)), len(seen))


def _looks(flow: Evidence, seeds: Sequence[int], counts: Sequence[int]) -> set[object]:
    """The same seeds under another design, or with other forks, are another chance to pass."""
    return {(tuple(flow.forks), frozenset(seeds[:count])) for count in counts}
