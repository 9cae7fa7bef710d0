"""Experts sharded over ranks: all-to-alls take the tokens to them in FP8 and bring the results back, run by run."""

import enum
import itertools
import math

import torch
from torch import Tensor, distributed, nn

from fp8gate.kernels import exchange, expert_mlp
from fp8gate.kernels.backends.native import InOneLaunch
from fp8gate.kernels.blocks import block_amax
from fp8gate.kernels.exchange import Group, Lane, Trip
from fp8gate.kernels.expert_mlp import SwigluExperts
from fp8gate.kernels.grouped import Experts, gemm_of, one_by_one
from fp8gate.kernels.grouped_gemm import MULTIPLE, cast_routed, through_layers
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import WHOLE, Recipe
from fp8gate.kernels.routing import Routes, routes_of
from fp8gate.kernels.scales import scale_for
from fp8gate.kernels.swiglu import autocast, has_backward, is_watched

MOST_RUNS = 4
"""Only the first run's way out and the last run's way back have no GEMM beside them, but each run costs launches."""
LEAST_IN_A_RUN = 2
"""Experts."""


class _Reach(enum.IntEnum):
    """How far back gradients must go. Every rank carries them as far as any rank needs, or that rank would wait."""

    NOWHERE = 0
    EXPERTS = 1
    TOKENS = 2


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
    that a one-rank layer would cast them to. One-launch experts of the same recipe multiply those codes, and all others
    get their values, which a second cast leaves as they are. With no `recipe` tokens travel as they are, as results and
    gradients always do.

    `Experts` and `SwigluExperts` work in a few runs, each while the others' rows travel. If something watches them on
    any rank, every rank has one run, and the watched ones are called as any other module is. So are those of a
    subclass with its own `routes`, `cast` or `over_all_ranks`, which see the experts in the order of their numbers.
    """

    def __init__(self, local: nn.Module, recipe: Recipe | None, group: Group = None, count: int | None = None) -> None:
        super().__init__()
        if recipe and (why := refusal(recipe)):
            raise ValueError(why)
        first = local.gate_up if isinstance(local, SwigluExperts) else local
        if count is None and not isinstance(first, Experts):
            raise ValueError("say with `count` how many experts this rank holds")
        self.local, self.recipe, self.group = local, recipe, group
        self.count: int = len(first) if isinstance(first, Experts) else count or 0
        self.ranks = distributed.get_world_size(group)

    def forward(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        """From `x[tokens, K]`, and each token's experts and their weights `[tokens, top_k]`, to FP32 `[tokens, N]`."""
        _check(x, chosen, gates)
        x, stages = autocast(x), _stages(self.local)
        if any(map(self._overrides, ("routes", "cast", "over_all_ranks"))):
            # Runs would renumber the experts, and the kernels would take those methods' place.
            stages = []
        unwatched = bool(stages) and not is_watched((self.local, *stages, *itertools.chain(*stages)))
        divisible = unwatched and all(map(_is_divisible, stages))
        routes, lanes, reach = self._plan(chosen, self.runs() if divisible else 1, self._reach(x))
        gemm = gemm_of(stages[0].first) if stages else None
        casts_alike = isinstance(gemm, InOneLaunch) and gemm.recipe == self.recipe
        fused = isinstance(gemm, InOneLaunch) and _suits_kernels(x)
        rows, cast = self._dispatch(x, routes, fused, fused and casts_alike)
        ticket, tickets, first = exchange.send(lanes, rows, cast, _anchor(rows, reach >= _Reach.TOKENS)), [], 0
        for lane in lanes:
            rows, arrived = exchange.receive(lane, ticket, cast)
            if arrived is not None and not (casts_alike and unwatched):
                rows, arrived = exchange.arrived_values(rows, arrived), None
            run = slice(first, first := first + len(lane.arrivals.offsets))
            local = _run_of(self.local, run) if len(lanes) > 1 else self.local
            results = self._multiply(local, rows, lane.arrivals.offsets, arrived)
            tickets.append(exchange.send_back(lane, results, _anchor(rows, reach >= _Reach.EXPERTS)))
        results = exchange.receive_back(lanes, tickets)
        if fused and _suits_kernels(results):
            return expert_mlp.combine(results, routes, gates)
        return routes.combine(results, gates)

    def routes(self, chosen: Tensor) -> Routes:
        return routes_of(chosen, self.count * self.ranks)

    def runs(self) -> int:
        """Into how many this rank would split its experts. All ranks take the fewest that any of them names."""
        return max(1, min(MOST_RUNS, self.count // LEAST_IN_A_RUN)) if self.ranks > 1 else 1

    def cast(self, rows: Tensor, sizes: Tensor) -> Quantised:
        """With a row of descales for each row. `sizes` counts the rows by expert."""
        assert self.recipe
        if self.recipe.block_rows == 1:
            return quantise(rows, self.recipe, "input")
        scales = self._scales(_amax_by_row(rows), sizes).repeat_interleave(sizes, output_size=len(rows))
        return quantise(rows, self.recipe, "input", scales[:, None])

    def over_all_ranks(self, amaxes: Tensor) -> Tensor:
        """An expert's one scale must suit the tokens that every rank sends it."""
        distributed.all_reduce(amaxes, distributed.ReduceOp.MAX, self.group)
        return amaxes

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(ShardedExperts, method)

    def _reach(self, x: Tensor) -> _Reach:
        if not has_backward(x, self.local.parameters()):
            return _Reach.NOWHERE
        return _Reach.TOKENS if x.requires_grad else _Reach.EXPERTS

    def _plan(self, chosen: Tensor, most_runs: int, reach: _Reach) -> tuple[Routes, list[Lane], _Reach]:
        """The routes, sorted by run, then rank, then expert; a lane for each run; and the furthest reach of any rank.

        The host waits here.
        """
        routes, ones = self.routes(chosen), [1] * self.ranks
        leaving = nn.functional.pad(_sizes(routes).view(self.ranks, self.count), (0, 2), value=most_runs)
        leaving[:, -1] = int(reach)
        arriving = Trip(ones, ones, self.group).carry(leaving)
        sent, received = torch.stack([leaving, arriving]).tolist()
        if sum(sum(row[: self.count]) for row in sent) != chosen.numel() or (chosen.numel() and int(chosen.min()) < 0):
            raise ValueError(f"a token chose an expert outside 0 to {self.count * self.ranks - 1}")
        count, reach = min(row[-2] for row in received), _Reach(max(row[-1] for row in received))
        runs, lanes = [slice(self.count * run // count, self.count * (run + 1) // count) for run in range(count)], []
        for run in runs:
            trip = Trip([sum(row[run]) for row in sent], [sum(row[run]) for row in received], self.group)
            numbers = torch.arange(run.stop - run.start, device=chosen.device).repeat(self.ranks)
            experts = numbers.repeat_interleave(arriving[:, run].flatten(), output_size=sum(trip.received))
            lanes.append(Lane(trip, routes_of(experts[:, None], run.stop - run.start)))
        if count == 1:
            return routes, lanes, reach
        pieces = routes.order.split([lane.trip.sent[rank] for rank in range(self.ranks) for lane in lanes])
        order = torch.cat([piece for run in range(count) for piece in pieces[run::count]])
        offsets = torch.cat([leaving[:, run].flatten() for run in runs]).cumsum(0).int()
        return Routes(order, offsets, routes.top_k), lanes, reach

    def _dispatch(self, x: Tensor, routes: Routes, fused: bool, in_quantiser: bool) -> tuple[Tensor, Quantised | None]:
        """The routes' rows or their stand-in, and their cast if there is a recipe."""
        rows = expert_mlp.dispatch(x, routes, gather=not in_quantiser) if fused else routes.dispatch(x)
        if self.recipe is None:
            return rows, None
        if not in_quantiser:
            return rows, self.cast(rows, _sizes(routes))
        if self.recipe.block_rows == 1:
            # No scale spans two rows, so they are cast as one group, in full tiles.
            return rows, cast_routed(x, routes.order, routes.offsets[-1:].clone(), self.recipe, None)
        scales = self._scales(_amax_by_row(x)[routes.order // routes.top_k], _sizes(routes))
        return rows, cast_routed(x, routes.order, routes.offsets, self.recipe, scales)

    def _scales(self, by_row: Tensor, sizes: Tensor) -> Tensor:
        """By expert, from each row's amax."""
        assert self.recipe
        experts = torch.arange(len(sizes), device=sizes.device).repeat_interleave(sizes, output_size=len(by_row))
        amaxes = self.over_all_ranks(by_row.new_zeros(len(sizes)).scatter_reduce(0, experts, by_row, "amax"))
        return scale_for(amaxes, self.recipe, "input")

    def _multiply(self, local: nn.Module, rows: Tensor, offsets: Tensor, given: Quantised | None) -> Tensor:
        if given is not None and isinstance(local, Experts):
            assert self.recipe
            return through_layers(self.recipe, list(local), rows, offsets, given)
        results: Tensor = local(rows, offsets) if given is None else local(rows, offsets, given)
        return results


def _check(x: Tensor, chosen: Tensor, gates: Tensor) -> None:
    """The kernels trust these sizes."""
    if not (x.ndim == chosen.ndim == 2 and len(x) == len(chosen) and gates.shape == chosen.shape):
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, chosen, gates))
        raise ValueError(f"expected x[tokens, K], chosen[tokens, top_k] and gates[tokens, top_k], got shapes {shapes}")
    if not x.device == chosen.device == gates.device:
        raise ValueError(f"chosen and gates must be on {x.device}, as x is")


def _anchor(rows: Tensor, is_due: bool) -> Tensor:
    """The rows, or an empty tensor that needs a gradient if one is due and they need none."""
    return rows.new_empty(0, requires_grad=True) if is_due and not rows.requires_grad else rows


def _stages(local: nn.Module) -> list[Experts]:
    """The grouped GEMMs that `local` consists of, or none if it may do anything else."""
    stages = [local.gate_up, local.down] if type(local) is SwigluExperts else [local]
    plain = [stage for stage in stages if type(stage) is Experts]
    return plain if len(plain) == len(stages) else []


def _is_divisible(experts: Experts) -> bool:
    """Whether some of them can be called without the rest. A library's grouped GEMM may be built for all."""
    gemm = gemm_of(experts.first)
    return gemm is None or isinstance(gemm, InOneLaunch) or getattr(gemm, "func", None) is one_by_one


def _run_of(local: nn.Module, run: slice) -> nn.Module:
    stages = [Experts(list(stage)[run]) for stage in _stages(local)]
    return SwigluExperts(*stages) if isinstance(local, SwigluExperts) else stages[0]


def _suits_kernels(rows: Tensor) -> bool:
    return rows.dtype == torch.bfloat16 and len(rows) > 0 and rows.shape[1] % MULTIPLE == 0


def _sizes(routes: Routes) -> Tensor:
    return routes.offsets.diff(prepend=routes.offsets.new_zeros(1)).long()


def _amax_by_row(rows: Tensor) -> Tensor:
    """A reduction may drop a NaN, but not an infinity, which gets the same scale."""
    return block_amax(rows.detach(), (1, WHOLE))[:, 0].nan_to_num(math.inf, math.inf)
