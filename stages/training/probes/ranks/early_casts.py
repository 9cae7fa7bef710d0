"""The casts that torchao's parallel styles make outside their layers, so that ranks exchange FP8 and not BF16."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from fp8gate.kernels.backends.ao import AMAX_FLOOR
from fp8gate.kernels.blocks import amax
from fp8gate.kernels.formats import format_of
from fp8gate.stages.training.probes.gemm_check import CLIPPED, Operand, losses_of, rows_of, sample
from fp8gate.stages.training.probes.operators import is_being_recorded
from fp8gate.stages.training.probes.ranks.agreement import SCALES
from fp8gate.stages.training.probes.ranks.meshes import COLUMNS, ROWS, Local
from fp8gate.stages.training.probes.ranks.peers import odd_ones, ranks_named
from fp8gate.stages.training.probes.taps.cast_check import miscast
from fp8gate.stages.training.probes.taps.tap import Step
from fp8gate.stages.training.probes.tensors import all_finite, is_sharded

MODULE, FUNCTION = "torchao.float8.float8_scaling_utils", "hp_tensor_and_scale_to_float8"


class EarlyCasts:
    """For one step. A cast goes by the name of the next layer that is handed an FP8 operand."""

    def __init__(self, step: Step, hooks: ExitStack, place: Callable[[], str | None]) -> None:
        """`place` names the module that is running, or gives None inside a layer, whose tap judges its casts."""
        self.step, self.ledger, self._place = step, step.ledger, place
        self._unclaimed: list[list[str]] = []
        if (module := sys.modules.get(MODULE)) and (original := getattr(module, FUNCTION, None)):
            setattr(module, FUNCTION, self._wrapped(original))
            hooks.callback(setattr, module, FUNCTION, original)

    def claim(self, layer: str, role: str) -> None:
        for names in self._unclaimed:
            names[:] = layer, role
        self._unclaimed = []

    def _wrapped(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def cast(source: Any, scale: Any, *args: Any, **kwargs: Any) -> Any:
            watching = not is_being_recorded() and self.step.open and not self.step.paused
            if not (watching and is_sharded(source) and scale.numel() == 1 and (place := self._place())):
                return original(source, scale, *args, **kwargs)
            self.step.paused = True
            try:
                result = original(source, scale, *args, **kwargs)
            finally:
                self.step.paused = False
            judged = False
            with self.ledger.probing(place):
                self._record(place, Local.of(source), Local.of(result))
                judged = True
            if not judged:
                self.ledger.not_judged(place, "a cast of a DTensor to FP8")
            return result

        return cast

    def _record(self, place: str, source: Local, result: Local) -> None:
        ledger, peers, cast, names = self.ledger, self.step.peers, result.cast, [place, "cast"]
        assert cast
        self._unclaimed.append(names)
        rows, ranks = sample(len(source.values), ledger.turn), source.ranks(ROWS, COLUMNS)
        wrong = miscast(Operand(rows, source.values[rows], rows_of(cast, rows)), may_clip=False)
        shared = peers.share(f"{place} cast", torch.stack([amax(source.values), cast.descale[0, 0]]), ranks)
        losses = losses_of(source.values[rows].float(), rows_of(cast, rows))
        largest = format_of(cast.data).largest

        def check() -> None:
            by_rank, (name, role) = shared(), names
            if not all_finite(*by_rank.values()):
                return
            top = max(AMAX_FLOOR, *(float(each[0]) for each in by_rank.values())) / float(by_rank[peers.rank][1])
            if odd := odd_ones({rank: each[1] for rank, each in by_rank.items()}):
                ledger.note(SCALES, name, role, f"its scale {odd}: its amax is not reduced over these ranks")
            elif not largest / 2 <= top * CLIPPED <= largest * CLIPPED**2:
                text = f"its scale takes the amax of {ranks_named(ranks)} to {top:.4g}, not to {largest:g}"
                ledger.note(SCALES, name, role, text)
            ledger.note("layers", name, role, wrong and f"its cast does not match its source: {wrong}")
            ledger.passed[SCALES].add(name)
            ledger.measure(name, {f"{role}/{loss}": float(share) for loss, share in losses.items()})

        peers.later(place, check)
