"""What must hold among ranks: one scale for one tensor, the same copy of a replica, and a sum of partial results."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8gate.kernels.bounds import BF16_ROUNDING
from fp8gate.stages.training.probes.gemm_check import error_and_gain
from fp8gate.stages.training.probes.ranks.meshes import WHOLE, Local
from fp8gate.stages.training.probes.ranks.peers import Peers, odd_ones, ranks_named
from fp8gate.stages.training.probes.tensors import Unprobed, all_finite, spread

SCALES, SUMS, REPLICAS = "shared_scales", "rank_sums", "replicas"
SAMPLE = 256
"""Elements of a tensor that a rank records."""
SAME_COPY = 0.02
"""Relative RMS. Copies that ranks compute apart may differ by roundings, which flip a few FP8 codes."""


def some_of(tensor: Tensor, turn: int) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return flat[spread(len(flat), turn, SAMPLE)].float()


def require_one_scale(peers: Peers, name: str, role: str, descale: Tensor, ranks: Sequence[int]) -> None:
    """Of shards that are cast apart, and read with one scale."""
    descales = peers.share(f"{name} {role} descale", descale.flatten(), ranks)

    def check() -> None:
        if odd := odd_ones(descales(), lambda a, b: torch.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)):
            peers.ledger.note(SCALES, name, role, f"its scale {odd}: its amax is not reduced over these ranks")
        peers.ledger.passed[SCALES].add(name)

    if len(ranks) > 1:
        peers.later(name, check)


def require_same_copy(peers: Peers, name: str, role: str, tensor: Local) -> None:
    """Of an operand that DTensor takes to be replicated."""
    if len(ranks := tensor.ranks(WHOLE)) == 1:
        return
    samples = peers.share(f"{name} {role} copy", some_of(tensor.values, peers.ledger.turn), ranks)

    def check() -> None:
        by_rank = samples()
        if all_finite(*by_rank.values()) and (odd := odd_ones(by_rank, _is_same_copy)):
            cause = "a reduction before this layer is missing, or the ranks have drifted apart"
            peers.ledger.note_unless_accepted(SUMS, name, role, f"is declared replicated but {odd}: {cause}")

    peers.later(name, check)


def _is_same_copy(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and error_and_gain(a, b)[0] <= SAME_COPY


def require_sum(peers: Peers, name: str, gemm: str, partial: Tensor, reduced: Tensor, ranks: Sequence[int]) -> None:
    """`reduced` must be the sum of the ranks' `partial` results: all of it, or this rank's part along one axis."""
    ledger, place = peers.ledger, list(ranks).index(torch.distributed.get_rank())
    sides = zip(partial.shape, reduced.shape, strict=False)
    axes = [axis for axis, (whole, own) in enumerate(sides) if whole != own]
    parts = partial.chunk(len(ranks), axes[0]) if axes else (partial,)
    place = place if axes else 0
    if len(parts) not in (1, len(ranks)) or parts[place].shape != reduced.shape:
        raise Unprobed(f"its {gemm} of {list(partial.shape)} is reduced to {list(reduced.shape)}")
    terms = [peers.share(f"{name} {gemm} part", some_of(part, ledger.turn), ranks) for part in parts]
    got = some_of(reduced, ledger.turn).double().cpu()

    def check() -> None:
        by_rank = terms[place]()
        stacked = torch.stack(list(by_rank.values())).double()
        if not all_finite(stacked):
            return
        # Each partial sum on the way may be rounded to BF16.
        bound = (1 + math.sqrt(len(ranks))) * BF16_ROUNDING * stacked.abs().sum(0) + torch.finfo(torch.float32).tiny
        if not ((got - stacked.sum(0)).abs() <= bound).all():
            error, gain = error_and_gain(got, stacked.sum(0))
            alone = torch.equal(got, by_rank[peers.rank].double())
            how = "it is that rank's own part, never reduced" if alone else f"error {error:.2g}, gain {gain:.3g}"
            text = f"is not, on rank {peers.rank}, the sum over {ranks_named(ranks)}: {how}"
            ledger.note_unless_accepted(SUMS, name, gemm, text)
        ledger.passed[SUMS].add(name)

    peers.later(name, check)
