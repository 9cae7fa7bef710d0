"""Samples and digests that ranks record during a probed step, and compare once its passes are over.

They travel through the job's key-value store. No collective is called, so a probe cannot hang a job.
"""

import io
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, distributed

from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.optimiser import rank_exchange
from fp8gate.stages.training.probes.optimiser.rank_exchange import rank_and_count
from fp8gate.stages.training.probes.tensors import Unprobed
from fp8gate.validation.wording import some

Shared = Callable[[], dict[int, Tensor]]
"""Gives one recorded value as each rank had it. Call it only from a check that was put off with `Peers.later`."""


class Peers:
    def __init__(self, ledger: ModelLedger) -> None:
        self.ledger, self.rank = ledger, 0
        self._prefix, self._keys = "", list[str]()
        self._silent: set[int] = set()
        """Ranks that once failed to answer. They are not waited for again."""
        self._own: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._wanted: set[int] = set()
        self._checks: list[tuple[str, Callable[[], None]]] = []
        self._of_ranks: dict[int, Mapping[str, Tensor]] = {}

    def share(self, label: str, value: Tensor, ranks: Sequence[int]) -> Shared:
        """Record a small tensor. The n-th under a label is compared with the n-th of each of `ranks`."""
        self._counts[label] += 1
        self._own[key := f"{label} {self._counts[label]}"] = value.detach().to("cpu", copy=True)
        self._wanted.update(ranks)

        def by_rank() -> dict[int, Tensor]:
            if missing := [rank for rank in ranks if key not in self._of_ranks.get(rank, ())]:
                raise Unprobed(f"{ranks_named(missing)} recorded nothing to compare; call attach on every rank")
            return {rank: self._of_ranks[rank][key] for rank in ranks}

        return by_rank

    def later(self, name: str, check: Callable[[], None]) -> None:
        """If the check cannot be made, the module `name` counts as not judged."""
        self._checks.append((name, check))

    def settle(self) -> None:
        """After the step's last pass, on every rank."""
        self.rank, ranks = rank_and_count()
        self._of_ranks = {self.rank: self._own}
        if ranks > 1 and self._own:
            with self.ledger.probing("the other ranks"):
                self._exchange(self._wanted - {self.rank})
        for name, check in self._checks:
            with self.ledger.probing(name):
                try:
                    check()
                except Unprobed as why:
                    self.ledger.not_judged(name, str(why))
        self._own, self._counts, self._wanted, self._checks, self._of_ranks = {}, Counter(), set(), [], {}

    def _exchange(self, others: set[int]) -> None:
        store, packed = distributed.distributed_c10d._get_default_store(), io.BytesIO()
        # A job may attach several models, one after another.
        self._prefix = self._prefix or f"fp8gate/peers/{store.add(f'fp8gate/peers/{self.rank}', 1)}"
        folder = f"{self._prefix}/{self.ledger.step}"
        torch.save(self._own, packed)
        self._keys.append(f"{folder}/{self.rank}")
        store.set(self._keys[-1], packed.getvalue())  # type: ignore[arg-type]
        if len(self._keys) > 2 and (old := self._keys.pop(0)) not in self._keys:
            store.set(old, "")
        deadline = time.monotonic() + rank_exchange.PATIENCE
        for rank in sorted(others):
            key = f"{folder}/{rank}"
            while not (store.check([key]) or rank in self._silent or time.monotonic() > deadline):
                time.sleep(0.005)
            if store.check([key]) and (posted := store.get(key)):
                self._of_ranks[rank] = torch.load(io.BytesIO(posted), weights_only=True)
            else:
                self._silent.add(rank)


def ranks_named(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return f"rank{'s' * (len(listed) > 1)} {some(listed, 4)}"


def odd_ones(values: Mapping[int, Tensor], alike: Callable[[Tensor, Tensor], bool] = torch.equal) -> str | None:
    """Names the ranks that differ from the largest group that agrees, or gives None if all do."""
    groups: list[list[int]] = []
    for rank, value in values.items():
        if group := next((group for group in groups if alike(values[group[0]], value)), None):
            group.append(rank)
        else:
            groups.append([rank])
    usual = max(groups, key=len)
    odd = [rank for rank in values if rank not in usual]
    return f"differs on {ranks_named(odd)} from {ranks_named(usual)}" if odd else None
