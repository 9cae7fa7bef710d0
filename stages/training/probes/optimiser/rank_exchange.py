"""Passing samples between ranks through their key-value store. No collective is called, so no job can hang."""

import io
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import distributed

from fp8gate.stages.training.probes.tensors import Unprobed

MOST_RANKS = 64
"""Each rank reads what all the others wrote."""
PATIENCE = 20.0
"""Seconds. Ranks reach the optimiser together, since they have just reduced their gradients."""

Arrays = Mapping[str, NDArray[Any]]


def rank_and_count() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


class RankExchange:
    def __init__(self) -> None:
        self._round, self._refusal = 0, ""

    def post(self, arrays: Arrays) -> None:
        rank, ranks = rank_and_count()
        if ranks > MOST_RANKS:
            self._refusal = f"the job has more than {MOST_RANKS} ranks"
        if self._refusal:
            return
        store, packed = distributed.distributed_c10d._get_default_store(), io.BytesIO()
        np.savez(packed, **arrays)  # type: ignore[arg-type]
        self._round = store.add(f"fp8gate/rounds/{rank}", 1)
        store.set(f"fp8gate/{self._round}/{rank}", packed.getvalue())  # type: ignore[arg-type]
        if self._round > 2:
            store.set(f"fp8gate/{self._round - 2}/{rank}", "")

    def collect(self) -> list[Arrays]:
        """What every rank posted last. After one rank has failed to, this is never waited for again."""
        store, deadline = distributed.distributed_c10d._get_default_store(), time.monotonic() + PATIENCE
        keys = [f"fp8gate/{self._round}/{rank}" for rank in range(rank_and_count()[1])]
        while not (self._refusal or store.check(keys)):
            time.sleep(0.005)
            if time.monotonic() > deadline:
                self._refusal = "another rank sent no gradients to compare; call attach on every rank"
        posted = [] if self._refusal else [store.get(key) for key in keys]
        if not (posted and all(posted)):
            raise Unprobed(self._refusal or "the ranks do not keep in step")
        return [dict(np.load(io.BytesIO(each), allow_pickle=False)) for each in posted]
