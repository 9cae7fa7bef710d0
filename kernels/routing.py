"""Taking tokens to the experts that they chose, and adding up what comes back, on one rank."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Routes:
    """A route is one token's visit to one expert. Sorted by expert and then by token, they are the experts' rows."""

    order: Tensor
    """Of each row, its route's index in `chosen.flatten()`."""
    offsets: Tensor
    top_k: int

    def positions(self) -> Tensor:
        """Of each route, its row, as `[tokens, top_k]`."""
        rows = torch.arange(self.order.shape[0], device=self.order.device)
        return torch.zeros_like(self.order).scatter_(0, self.order, rows).view(-1, self.top_k)

    def dispatch(self, x: Tensor) -> Tensor:
        # Through a permutation no two gradients meet in an atomic sum, so the backward pass is deterministic.
        return x[:, None].expand(-1, self.top_k, -1).flatten(0, 1).index_select(0, self.order)

    def combine(self, rows: Tensor, gates: Tensor) -> Tensor:
        """Each token's results, weighted by `gates[tokens, top_k]` and added in FP32."""
        by_token: Tensor = rows.index_select(0, self.order.argsort()).unflatten(0, gates.shape)
        return (by_token * gates.float()[..., None]).sum(1)


def routes_of(chosen: Tensor, experts: int) -> Routes:
    """From `chosen[tokens, top_k]`, the experts' numbers. The host waits for nothing."""
    # A radix sort makes one pass for each byte of its keys.
    keys = chosen.flatten().clamp(-1, experts).to(torch.int16 if experts < 2**15 else chosen.dtype)
    by_expert, order = keys.sort(stable=True)
    numbers = torch.arange(experts, dtype=keys.dtype, device=chosen.device)
    return Routes(order, torch.searchsorted(by_expert, numbers, right=True, out_int32=True), chosen.shape[1])
