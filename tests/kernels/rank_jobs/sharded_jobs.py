"""What `test_expert_parallel.py` runs on each rank. Every rank draws all the tokens and experts alike."""

import contextlib
import functools
from dataclasses import dataclass
from unittest import mock

import torch
from torch import distributed, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils.checkpoint import checkpoint

from fp8gate.kernels import grouped_gemm, sliced
from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.backends.native import InOneLaunch
from fp8gate.kernels.expert_mlp import SwigluExperts, expert_mlp
from fp8gate.kernels.expert_parallel import ShardedExperts
from fp8gate.kernels.grouped import Experts, sizes_of
from fp8gate.kernels.hopper import casts, mlp
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import recipe_named
from fp8gate.kernels.routing import Routes, routes_of
from fp8gate.kernels.swiglu import swiglu
from fp8gate.stages.conformance.sharded.shards import Shard

COUNT = 5
"""Experts on a rank, so that two, three and four runs are all uneven."""
WIDTH = 144
"""A slice and a ragged one."""


@dataclass(frozen=True)
class Setup:
    device: str
    recipe: str = "blockwise"
    experts: str = "one launch"
    """Or `emulated`, or `bf16`."""
    swiglu: bool = False
    sends_fp8: bool = True
    tokens: tuple[int, int] = (150, 41)
    idle: tuple[int, ...] = (1,)
    top_k: int = 2
    exact_gates: bool = True
    """Powers of two. With two a token, the weighted sum has the same bits however it is taken."""


def steps_in_torch(name, source, threads, inputs, output, sizes):
    x, extra, positions = inputs
    if isinstance(output, FakeTensor):
        return output
    if name == "swiglu":
        return output.copy_(sliced.values_of(x, source, extra))
    rows = x[positions].float()
    if name == "dot_routes":
        return output.copy_((rows * extra[:, None]).sum(2))
    return output.copy_((rows if extra is None else rows * extra[..., None]).sum(1))


def kernels_on(device):
    """The casts and GEMMs have a path for a CPU, and torch stands in for the other kernels."""
    return mock.patch.object(mlp, "_run", steps_in_torch) if device == "cpu" else contextlib.nullcontext()


def in_one_launch(masters, recipe, device):
    if device == "cuda":
        return open_backend("native", recipe, device).experts(masters)
    return Experts.joined(map(open_backend("emulated", recipe, device).linear, masters), InOneLaunch(recipe))


class Problem:
    def __init__(self, setup):
        torch.manual_seed(0)
        rank, ranks, device = distributed.get_rank(), distributed.get_world_size(), torch.device(setup.device)
        self.setup, self.recipe, self.total = setup, recipe_named(setup.recipe), COUNT * ranks
        sides = [(WIDTH, 256), (128, 40)] if setup.swiglu else [(WIDTH, 40)]
        self.stages = [self._convert(Experts.of(self.total, *each).to(device)) for each in sides]
        tokens, first = sum(setup.tokens[:ranks]), sum(setup.tokens[:rank])
        liking = torch.rand(tokens, self.total)
        liking[:, [each for each in setup.idle if each < self.total]] = -1
        gates = torch.rand(tokens, setup.top_k)
        self.gates = (0.5 ** (4 * gates).floor() if setup.exact_gates else gates).to(device)
        self.chosen = liking.topk(setup.top_k).indices.to(device)
        self.x = (torch.randn(tokens, WIDTH) * 2 ** (6 * torch.rand(tokens, 1) - 3)).bfloat16().to(device)
        self.dy = torch.randn(tokens, 40).to(device)
        self.mine, self.held = slice(first, first + setup.tokens[rank]), slice(COUNT * rank, COUNT * rank + COUNT)
        self.own = [Experts() for _ in sides]
        for share, stage in zip(self.own, self.stages, strict=True):
            # As in `engine=expert_parallel`, each expert keeps its number as its name.
            for name, expert in list(stage.named_children())[self.held]:
                share.add_module(name, expert)
        self.weights = [layer.weight for stage in self.own for layer in stage]

    def _convert(self, masters):
        if self.setup.experts == "one launch":
            return in_one_launch(masters, self.recipe, self.setup.device)
        if self.setup.experts == "emulated":
            return open_backend("emulated", self.recipe, self.setup.device).experts(masters)
        return masters.bfloat16()

    def layer(self, runs=None):
        local = SwigluExperts(*self.own) if self.setup.swiglu else self.own[0]
        layer = ShardedExperts(local, self.recipe if self.setup.sends_fp8 else None)
        if runs:
            layer.runs = lambda: runs
        return layer

    def step(self, function, tokens):
        """By name, on the host."""
        x, gates = (each[tokens].clone().requires_grad_() for each in (self.x, self.gates))
        with kernels_on(self.setup.device):
            with torch.autocast(self.setup.device, torch.bfloat16, enabled=x.is_cuda):
                y = function(x, self.chosen[tokens], gates)
            dx, dgates, *dweights = torch.autograd.grad(y, [x, gates, *self.weights], self.dy[tokens])
        results = {"y": y.detach(), "dx": dx, "dgates": dgates, "first dweight": torch.stack(dweights[:COUNT])}
        return {name: each.cpu() for name, each in (results | {"last dweight": torch.stack(dweights[-COUNT:])}).items()}

    def sharded(self, function):
        return self.step(function, self.mine)

    def on_one_rank(self, function):
        results = self.step(function, slice(None))
        return {name: each if "weight" in name else each[self.mine] for name, each in results.items()}

    def cast_twice(self, x, chosen, gates):
        """No collective: each expert's rows are cast and dequantised, and each stage is then called on all rows."""
        routes = routes_of(chosen, self.total)
        rows = routes.dispatch(x)
        if self.setup.sends_fp8:
            parts = [part for part in rows.split(sizes_of(routes.offsets)) if len(part)]
            values = torch.cat([quantise(part, self.recipe, "input").dequantise() for part in parts])
            rows = values.bfloat16() + (rows - rows.detach())
        rows = self.stages[0](rows, routes.offsets)
        if self.setup.swiglu:
            rows = self.stages[1](self._activation(rows), routes.offsets)
        return routes.combine(rows, gates)

    def _activation(self, both):
        if self.setup.experts == "one launch":
            return swiglu(both)
        gate, up = both.chunk(2, dim=-1)
        return nn.functional.silu(gate) * up


def split_and_alone(setup, splits):
    problem = Problem(setup)
    return [problem.sharded(problem.layer(runs)) for runs in splits], problem.on_one_rank(problem.cast_twice)


def with_fp32_tokens(setup):
    problem = Problem(setup)
    problem.x = problem.x.float() * 1.0001

    def cast_once(x, chosen, gates):
        routes = routes_of(chosen, problem.total)
        return routes.combine(problem.stages[0](routes.dispatch(x), routes.offsets), gates)

    arguments, layer = (problem.x, problem.chosen, problem.gates), problem.layer(2)
    with torch.no_grad():
        return layer(*(each[problem.mine] for each in arguments)).cpu(), cast_once(*arguments)[problem.mine].cpu()


def beside_the_fused_layer(setup):
    problem = Problem(setup)

    def fused(x, chosen, gates):
        return expert_mlp(x, routes_of(chosen, problem.total), gates, *problem.stages)

    return problem.sharded(problem.layer(2)), problem.on_one_rank(fused)


@contextlib.contextmanager
def recording():
    """Each all-to-all as `start` or `wait` and its row's type and width, and each GEMM by rows as `gemm`."""
    events, exchange, by_rows = [], distributed.all_to_all_single, grouped_gemm._by_rows

    def start(arrived, rows, *arguments, **options):
        what = (rows.dtype, rows.shape[1])
        events.append(("start", *what))
        work = exchange(arrived, rows, *arguments, **options)
        return mock.Mock(wait=lambda: (events.append(("wait", *what)), work.wait()))

    def gemm(*operands):
        events.append(("gemm",))
        return by_rows(*operands)

    with mock.patch.object(distributed, "all_to_all_single", start), mock.patch.object(grouped_gemm, "_by_rows", gemm):
        yield events


def events_of(setup, runs):
    problem = Problem(setup)
    with recording() as events:
        problem.sharded(problem.layer(runs))
    return events


class Doubles(ShardedExperts):
    """Sends the same values as half the codes with twice the descales, which no cast would give."""

    def _dispatch(self, *arguments):
        rows, cast = super()._dispatch(*arguments)
        return rows, Quantised((cast.data.float() / 2).to(cast.data.dtype), 2 * cast.descale)


def largest_codes_and_casts(setup):
    """Without gradients: the largest code that fprop multiplies, and the sources of the tokens' casts."""
    problem = Problem(setup)
    layer = Doubles(problem.layer().local, problem.recipe)
    with (
        torch.no_grad(),
        kernels_on(setup.device),
        mock.patch.object(grouped_gemm, "_by_rows", wraps=grouped_gemm._by_rows) as gemms,
        mock.patch.object(grouped_gemm, "_cast", wraps=grouped_gemm._cast) as cast,
    ):
        layer(*(each[problem.mine] for each in (problem.x, problem.chosen, problem.gates)))
    largest = max(float(call.args[0].float().abs().max()) for call in gemms.mock_calls)
    return largest, ["gathered" if call.args[-3] == casts.GATHERED else "other" for call in cast.mock_calls]


def watched_on_rank_0(setup):
    """The results with a hook and without, the rows that it saw and should have, and the collectives."""
    problem, seen = Problem(setup), []
    layer = problem.layer(2)
    unwatched = problem.sharded(layer)
    if distributed.get_rank() == 0:
        problem.own[0][2].register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].detach().cpu()))
    with recording() as events:
        watched = problem.sharded(layer)
    rows = quantise(problem.x[(problem.chosen == 2).any(1)], problem.recipe, "input").dequantise().bfloat16()
    return watched, unwatched, seen, rows.cpu(), [each for each in events if each[0] == "start"]


class OwnCast(ShardedExperts):
    """Doubles the tokens, and gives each row one descale whatever the recipe."""

    def cast(self, rows, sizes):
        self.seen = sizes.tolist()
        return quantise(2 * rows, recipe_named("rowwise"), "input")


class OwnAmaxes(ShardedExperts):
    def over_all_ranks(self, amaxes):
        self.seen = amaxes.tolist()
        return super().over_all_ranks(amaxes)


class TwiceTheSum(Routes):
    def combine(self, rows, gates):
        return 2 * super().combine(rows, gates)


class OwnRoutes(ShardedExperts):
    def routes(self, chosen):
        return TwiceTheSum(**vars(super().routes(chosen)))


def with_a_subclass(setup, method):
    """What the subclass gave or saw, and what it should have."""
    problem = Problem(setup)
    plain, (x, chosen, gates) = problem.layer(), (e[problem.mine] for e in (problem.x, problem.chosen, problem.gates))
    layer = {"cast": OwnCast, "over_all_ranks": OwnAmaxes, "routes": OwnRoutes}[method](plain.local, plain.recipe)
    by_expert = [x[(chosen == expert).any(1)] for expert in range(problem.total)]
    with torch.no_grad(), kernels_on(setup.device):
        y = layer(x, chosen, gates).tolist()
        if method == "routes":
            return y, (2 * plain(x, chosen, gates)).tolist()
        if method == "over_all_ranks":
            return layer.seen, [float(rows.abs().max()) if len(rows) else 0.0 for rows in by_expert]
        values = quantise(2 * x, recipe_named("rowwise"), "input").dequantise().bfloat16()
        due = ShardedExperts(plain.local, None)(values, chosen, gates)
    return (y, getattr(layer, "seen", None)), (due.tolist(), [len(rows) for rows in by_expert])


def recomputed(setup):
    problem = Problem(setup)
    layer = problem.layer(2)
    return problem.sharded(functools.partial(checkpoint, layer, use_reentrant=False)), problem.sharded(layer)


def with_a_frozen_run(setup):
    """The last expert's gradient where the tokens need none and rank 0's first run is frozen; and the usual one."""
    problem = Problem(setup)
    layer = problem.layer(2)
    usual = problem.sharded(layer)["last dweight"][-1]
    for weight in problem.weights[: 2 * (distributed.get_rank() == 0)]:
        weight.requires_grad_(False)
    with kernels_on(setup.device):
        y = layer(*(each[problem.mine] for each in (problem.x, problem.chosen, problem.gates)))
        y.backward(problem.dy[problem.mine])
    return problem.weights[-1].grad.cpu(), usual


class SkipsIdleCalls(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, rows, offsets):
        return self.experts(rows, offsets) if len(rows) else rows.new_zeros(0, 40)


def where_the_last_rank_lacks(setup, lack):
    """The gradients that this rank asked for, and the usual ones; and the collectives."""
    problem, is_last = Problem(setup), distributed.get_rank() == distributed.get_world_size() - 1
    layer = problem.layer(2)
    usual = problem.sharded(layer)
    x, chosen, gates = (each[problem.mine].clone() for each in (problem.x, problem.chosen, problem.gates))
    x.requires_grad_({"tokens": not is_last, "weights": False, "rows": True}[lack])
    if lack == "weights":
        layer.requires_grad_(not is_last)
    if lack == "rows":
        layer = ShardedExperts(SkipsIdleCalls(layer.local), layer.recipe, count=COUNT)
    with kernels_on(setup.device), recording() as events:
        layer(x, chosen, gates.requires_grad_()).backward(problem.dy[problem.mine])
    got = {"dx": x.grad.cpu()} if x.requires_grad else {}
    if not is_last or lack == "tokens":
        got["last dweight"] = torch.stack([weight.grad for weight in problem.weights[-COUNT:]]).cpu()
    return got, usual, [each for each in events if each[0] != "gemm"]


def refusals(setup):
    problem, messages = Problem(setup), []
    x, chosen, gates = problem.x, problem.chosen, problem.gates
    for arguments in ((x[1:], chosen, gates), (x, chosen, gates[:, :1]), (x, chosen + problem.total, gates)):
        try:
            problem.layer()(*arguments)
        except ValueError as error:
            messages.append(str(error))
    return messages


def native_on_a_cpu(subject, weight):
    """What `check-experts native` checks, as an `Implementation`."""
    masters = Experts.of(len(weight), weight.shape[2], weight.shape[1])
    for master, own in zip(masters, weight, strict=True):
        master.weight.detach().copy_(own)
    layer = ShardedExperts(in_one_launch(masters, subject.recipe, "cpu"), subject.recipe)
    mlp._run = steps_in_torch
    return Shard(lambda x, chosen, gates: layer(x.bfloat16(), chosen, gates), [each.weight for each in masters])
