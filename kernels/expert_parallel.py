"""Experts sharded over ranks: an all-to-all takes the tokens to them in FP8, and another brings the results back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from fp8gate.kernels.blocks import block_amax
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import WHOLE, Recipe
from fp8gate.kernels.routing import Routes, routes_of
from fp8gate.kernels.scales import scale_for

Group = distributed.ProcessGroup | None


def refusal(recipe: Recipe) -> str | None:
    """Why tokens cannot be cast to this recipe before they are sent, if so."""
    if recipe.history:
        return f"{recipe.name} keeps its scales with the expert, where the sender cannot see them; use tensorwise"
    if not recipe.uniform:
        return f"{recipe.name} treats its GEMMs differently, and one cast before sending would serve them all"
    if not (recipe.block_rows == 1 or recipe.block("input") == (WHOLE, WHOLE)):
        return f"the blocks of {recipe.name} span several tokens, which may come from different ranks"
    return None


class ShardedExperts(nn.Module):
    """This rank's `count` experts, of `count * ranks` numbered rank after rank. All ranks call it together.

    `local` is called with the rows and offsets of this rank's experts, as `Experts` is. Tokens travel as the codes
    that a one-rank layer would cast them to, and arrive as those codes' values, which a second cast leaves as they
    are. With no `recipe` they travel as they are, as results and gradients always do.
    """

    def __init__(self, local: nn.Module, recipe: Recipe | None, group: Group = None, count: int | None = None) -> None:
        super().__init__()
        if recipe and (why := refusal(recipe)):
            raise ValueError(why)
        if count is None and not isinstance(local, Experts):
            raise ValueError("say with `count` how many experts this rank holds")
        self.local, self.recipe, self.group = local, recipe, group
        self.count: int = len(local) if isinstance(local, Experts) else count or 0
        self.ranks = distributed.get_world_size(group)

    def forward(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        """From `x[tokens, K]`, and each token's experts and their weights `[tokens, top_k]`, to FP32 `[tokens, N]`."""
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        routes = self.routes(chosen)
        leaving = routes.offsets.diff(prepend=routes.offsets.new_zeros(1)).long()
        arriving = torch.empty_like(leaving)
        distributed.all_to_all_single(arriving, leaving, group=self.group)
        sent, received = torch.stack([leaving, arriving]).view(2, self.ranks, self.count).sum(2).tolist()
        if sum(sent) != chosen.numel() or (chosen.numel() and int(chosen.min()) < 0):
            raise ValueError(f"a token chose an expert outside 0 to {self.count * self.ranks - 1}")
        trip = Trip(sent, received, self.group)
        rows = routes.dispatch(x)
        rows = _travel(rows, trip, self.cast(rows, leaving) if self.recipe else None)
        # They arrive rank after rank, and each rank's expert after expert.
        numbers = torch.arange(self.count, device=x.device).repeat(self.ranks)
        arrivals = routes_of(numbers.repeat_interleave(arriving, output_size=len(rows))[:, None], self.count)
        results = self.local(arrivals.dispatch(rows), arrivals.offsets).index_select(0, arrivals.order.argsort())
        return routes.combine(_travel(results, trip.back, None), gates)

    def routes(self, chosen: Tensor) -> Routes:
        return routes_of(chosen, self.count * self.ranks)

    def cast(self, rows: Tensor, sizes: Tensor) -> Quantised:
        """With a row of descales for each row. `sizes` counts the rows by expert."""
        assert self.recipe
        if self.recipe.block_rows == 1:
            return quantise(rows, self.recipe, "input")
        experts = torch.arange(len(sizes), device=rows.device).repeat_interleave(sizes, output_size=len(rows))
        # A reduction may drop a NaN, but not an infinity, which gets the same scale.
        by_row = block_amax(rows.detach(), (1, WHOLE))[:, 0].nan_to_num(math.inf, math.inf)
        amaxes = self.over_all_ranks(by_row.new_zeros(len(sizes)).scatter_reduce(0, experts, by_row, "amax"))
        return quantise(rows, self.recipe, "input", scale_for(amaxes, self.recipe, "input")[experts, None])

    def over_all_ranks(self, amaxes: Tensor) -> Tensor:
        """An expert's one scale must suit the tokens that every rank sends it."""
        distributed.all_reduce(amaxes, distributed.ReduceOp.MAX, self.group)
        return amaxes


@dataclass(frozen=True)
class Trip:
    """The rows that this rank sends to each rank, and receives from each."""

    sent: list[int]
    received: list[int]
    group: Group

    @property
    def back(self) -> "Trip":
        return Trip(self.received, self.sent, self.group)

    def carry(self, rows: Tensor) -> Tensor:
        arrived = rows.new_empty(sum(self.received), rows.shape[1])
        distributed.all_to_all_single(arrived, rows.contiguous(), self.received, self.sent, self.group)
        return arrived

    def carry_cast(self, cast: Quantised) -> Quantised:
        """Each row's codes and descales go in one message."""
        grid = cast.descale.contiguous().flatten().view(torch.uint8).view(len(cast.data), 4 * cast.descale.shape[1])
        arrived = self.carry(torch.cat([cast.data.view(torch.uint8), grid], dim=1))
        codes, grid = arrived.split([cast.data.shape[1], grid.shape[1]], dim=1)
        descale = grid.flatten().clone().view(torch.float32).view(len(arrived), cast.descale.shape[1])
        return Quantised(codes.view(cast.data.dtype), descale)


class _Travel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: Trip, cast: Quantised | None) -> Tensor:
        ctx.trip = trip
        return trip.carry(rows) if cast is None else trip.carry_cast(cast).dequantise().to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.trip.back.carry(gradient), None, None


_travel: Callable[[Tensor, Trip, Quantised | None], Tensor] = _Travel.apply
