"""The parallel example on CPU ranks, healthy or with a fault planted in it."""

import runpy
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor import parallel as styles
from torchao.float8 import float8_ops, float8_utils

import fp8gate

EXAMPLE = runpy.run_path(str(Path(__file__).parents[5] / "examples" / "parallel" / "train.py"))
EXAMPLE["build"].__globals__["EXCHANGES_FP8"] = True
ALL_GATHER = torch.ops._c10d_functional.all_gather_into_tensor.default
_meshes = []


def gather_as_bytes(operator, args, kwargs=None):
    """What lets torchao's FP8 styles run over gloo."""
    own, *others = args
    codes = torch.ops._c10d_functional.wait_tensor(operator(own._data.contiguous().view(torch.uint8), *others))
    return type(own)(
        codes.view(own._data.dtype), own._scale, own._orig_dtype, own._linear_mm_config, own._gemm_input_role
    )


float8_ops.FLOAT8_OPS_TABLE[ALL_GATHER] = gather_as_bytes


def mesh_of_pairs():
    shape = (distributed.get_world_size() // 2, 2)
    _meshes[:] = _meshes or [init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))]
    return _meshes[0]


def healthy(model):
    pass


def forgets_a_reduction(model):
    """The row-parallel result is cut to this rank's tokens, and never summed."""
    layer = model.blocks["1"].down
    layer._forward_hooks.clear()
    layer.register_forward_hook(lambda _, __, y: y.to_local().chunk(2, 1)[distributed.get_rank() % 2])


def lets_a_replica_drift(model):
    """Each rank keeps its own tokens' part of a norm's gradient."""

    def unreduced(weight):
        weight.grad = DTensor.from_local(weight.grad.to_local(), weight.device_mesh, [Replicate()], run_check=False)

    model.blocks["0"].mlp_norm.weight.register_post_accumulate_grad_hook(unreduced)


def sums_different_shards(model):
    """A split weight's gradient is reduced as if it were a replica's."""
    weight = model.blocks["0"].up.weight
    weight.register_post_accumulate_grad_hook(lambda weight: distributed.all_reduce(weight.grad.to_local()))


def halves_one_shard(model):
    def halve(weight):
        weight.grad.to_local().div_(1 + distributed.get_rank())

    model.blocks["0"].up.weight.register_post_accumulate_grad_hook(halve)


def keeps_gathered_weights(model):
    model.blocks["1"].set_reshard_after_backward(False)


def own_amax(x, *args, **kwargs):
    """Over no group at all, for a tensor-parallel shard."""
    if not isinstance(x, DTensor):
        return AMAX(x, *args, **kwargs)
    return DTensor.from_local(x.to_local().abs().max(), x.device_mesh, [Replicate()], run_check=False)


def amax_over_the_tensor_group(x, reduce_amax=False, device_mesh=None, *args):
    """Where FSDP2's shards of a weight need it over theirs."""
    return AMAX(x, reduce_amax, mesh_of_pairs()["model"] if reduce_amax else device_mesh, *args)


AMAX = float8_utils.tensor_to_amax
AMAXES = {"own_amax": own_amax, "amax_over_the_tensor_group": amax_over_the_tensor_group}


def findings(precision, fault="healthy", pipeline=False, steps=2):
    args, mesh = Namespace(precision=precision, seed=0, steps=steps, pipeline=pipeline), mesh_of_pairs()
    model = EXAMPLE["build"](args, mesh)
    (healthy if fault in AMAXES else globals()[fault])(model)
    with (
        patch.object(float8_utils, "tensor_to_amax", AMAXES.get(fault, AMAX)),
        patch.dict(
            EXAMPLE["train"].__globals__,
            windows=lambda: (
                rows := torch.randint(256, (64, 65), generator=torch.Generator().manual_seed(0)),
                rows[:8],
            ),
        ),
        fp8gate.attach(model, recipe=precision, interval=1) as attachment,
    ):
        EXAMPLE["train"](args, mesh, model)
    return attachment.report()


def of_mlp(fault, bias=False):
    """Column- then row-parallel without sequence parallelism, so that all-reduces follow fprop and dgrad."""
    torch.manual_seed(0)
    mesh, model = mesh_of_pairs()["model"], nn.Sequential(*(nn.Linear(32, 32, bias=bias) for _ in range(3)))
    EXAMPLE["convert"](model, "tensorwise", gather_in_fp8=False)
    styles.parallelize_module(model, mesh, {"1": styles.ColwiseParallel(), "2": styles.RowwiseParallel()})
    if fault:
        model[1]._forward_pre_hooks.clear()
        model[1].register_forward_pre_hook(
            lambda _, inputs: DTensor.from_local(inputs[0], mesh, [Replicate()], grad_placements=[Partial()])
        )
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    with fp8gate.attach(model, interval=1) as attachment:
        for _ in range(2):
            model(torch.randn(64, 32)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    return attachment.report()


def general_gemm(A, B, layout, bias=None, out=None, accumulate=False, use_split_accumulator=True):
    return ({"TN": lambda: B @ A.T, "NN": lambda: B @ A, "NT": lambda: B.T @ A}[layout](),)


TE = SimpleNamespace(general_gemm=general_gemm)


class TeGemms(torch.autograd.Function):
    __module__ = "transformer_engine.pytorch.module.linear"

    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        return layer.summed("row", TE.general_gemm(weight, x, "TN")[0])

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return ctx.layer.summed("column", TE.general_gemm(weight, dy, "NN")[0]), TE.general_gemm(x, dy, "NT")[0], None


class Linear(nn.Module):
    """A stand-in with the attributes of Transformer Engine 2.21's class, which reduces in place as that does."""

    __module__ = "transformer_engine.pytorch.module.linear"
    weight_names, tp_size = ("weight",), 2

    def __init__(self, parallel_mode, reduces):
        super().__init__()
        self.parallel_mode, self.reduces, self.tp_group = parallel_mode, reduces, distributed.group.WORLD
        self.weight = nn.Parameter(torch.randn(32, 32) / 6)

    def summed(self, mode, partial):
        if self.reduces and mode == self.parallel_mode:
            distributed.all_reduce(partial)
        return partial

    def forward(self, x):
        return TeGemms.apply(x, self.weight, self)


def of_megatron(forgets):
    torch.manual_seed(distributed.get_rank())
    model = nn.Sequential(*(Linear(mode, reduces=mode != forgets) for mode in ("column", "row")))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    modules = {"transformer_engine.pytorch.cpp_extensions.gemm": SimpleNamespace(), Linear.__module__: TE}
    sys.modules.update(modules)
    with fp8gate.attach(model) as attachment:
        model(torch.ones(64, 32, requires_grad=True)).square().mean().backward()
        optimiser.step()
    for name in modules:
        del sys.modules[name]
    return attachment.report()
