"""The example's expert-parallel layer, and ways to get it wrong."""

import runpy
import time
from pathlib import Path
from unittest import mock

import torch
from torch import distributed

from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.expert_parallel import ShardedExperts
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.recipes import recipe_named
from fp8gate.kernels.routing import routes_of

moe = runpy.run_path(str(Path(__file__).parents[6] / "examples/expert_parallel/my_experts.py"))["moe"]
calls = 0


class Mlp(torch.nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = up, down

    def forward(self, rows, offsets):
        return self.down(self.up(rows, offsets).relu(), offsets)


def mlp_both_ways(name):
    """On a rank: its tokens' results with four experts sharded, and with all here; and the all-to-alls' types."""
    torch.manual_seed(0)
    backend, rank = open_backend("emulated", recipe_named(name), "cpu"), distributed.get_rank()
    up, down = backend.experts(Experts.of(4, 256, 32)), backend.experts(Experts.of(4, 32, 256))
    x, (gates, chosen) = torch.randn(100, 256).bfloat16().float(), torch.rand(100, 4).topk(2)
    routes, mine, held = routes_of(chosen, 4), slice(50 * rank, 50 * rank + 50), slice(2 * rank, 2 * rank + 2)
    alone = routes.combine(Mlp(up, down)(routes.dispatch(x), routes.offsets), gates)[mine]
    layer = ShardedExperts(Mlp(up[held], down[held]), backend.recipe, count=2)
    with mock.patch.object(distributed, "all_to_all_single", wraps=distributed.all_to_all_single) as sent:
        sharded = layer(x[mine], chosen[mine], gates[mine])
    return sharded.detach(), alone.detach(), [(call.args[1].dtype, call.args[1].shape[-1]) for call in sent.mock_calls]


def gates_swapped(x, chosen, gates, weight, group):
    return moe(x, chosen, gates.flip(1), weight, group)


def one_percent_large(x, chosen, gates, weight, group):
    return moe(x, chosen, gates, weight, group) * 1.01


def drops_a_token(x, chosen, gates, weight, group):
    kept = torch.ones_like(gates)
    kept[-1:, 0] = 0
    return moe(x, chosen, gates * kept, weight, group)


def misroutes_a_token(x, chosen, gates, weight, group):
    chosen = chosen.clone()
    if group.rank() == 1:
        chosen[5:6, 0] = (chosen[5:6, 0] + 1) % (len(weight) * group.size())
    return moe(x, chosen, gates, weight, group)


def averages_wgrad(x, chosen, gates, weight, group):
    return moe(x, chosen, gates, weight.detach() + (weight - weight.detach()) / group.size(), group)


def router_learns_nothing(x, chosen, gates, weight, group):
    return moe(x, chosen, gates.detach(), weight, group)


def hides_nan(x, chosen, gates, weight, group):
    return moe(x.nan_to_num(), chosen, gates, weight, group)


def sorts_in_place(x, chosen, gates, weight, group):
    y = moe(x, chosen.clone(), gates, weight, group)
    chosen.copy_(chosen.sort().values)
    return y


def races(x, chosen, gates, weight, group):
    global calls
    calls += 1
    y = moe(x, chosen, gates, weight, group)
    return y.roll(1, 0) if calls == 30 and group.rank() else y


def gives_nothing(x, chosen, gates, weight, group):
    return None


@torch.no_grad()
def inference_only(x, chosen, gates, weight, group):
    return moe(x, chosen, gates, weight, group)


def crashes(x, chosen, gates, weight, group):
    if group.rank() == 1:
        raise IndexError("no such buffer")
    return moe(x, chosen, gates, weight, group)


def hangs(x, chosen, gates, weight, group):
    if group.rank() == 1:
        time.sleep(600)
    return moe(x, chosen, gates, weight, group)
