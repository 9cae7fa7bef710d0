"""Launches every kind of Hopper GEMM kernel once, on ragged shapes, for compute-sanitizer to watch:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python benchmarks/sanitise_gemm.py

Inputs and references are made on the CPU, so that the sanitizer sees little but these kernels.
Without the caching allocator each tensor is an allocation of its own, so an access past its end shows.
"""

import torch

from fp8gate.kernels import sliced
from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.expert_mlp import expert_mlp
from fp8gate.kernels.gemm import block_scaled_mm
from fp8gate.kernels.grouped import Experts
from fp8gate.kernels.hopper import grouped, plan
from fp8gate.kernels.hopper.launch import Launch
from fp8gate.kernels.recipes import recipe_named
from fp8gate.kernels.routing import Routes, routes_of


def whole_numbers(*shape: int) -> torch.Tensor:
    """Small enough that every sum is exact."""
    return torch.randint(-3, 4, shape).float()


def expect(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(got.cpu(), expected):
        raise SystemExit(f"{name}: wrong result")
    print(f"{name}: exact", flush=True)


def dense(m: int, n: int, k: int, block: tuple[int, int], tile: plan.Tile, *, column_major: bool) -> None:
    tensors = []
    for rows, block_rows in ((m, 1), (n, block[0])):
        descale = torch.randint(1, 4, (plan.ceil_div(rows, block_rows), plan.ceil_div(k, block[1]))).float()
        tensors += [
            whole_numbers(rows, k).to(torch.float8_e4m3fn),
            descale.T.contiguous().T if column_major else descale,
        ]
    on_gpu = [each.cuda() for each in tensors]
    got = Launch(*on_gpu, tile=tile)(*on_gpu)
    expect(f"{m}x{n}x{k} {tile.name} {block} {column_major=}", got, block_scaled_mm(*tensors))


def experts(ends: list[int], tokens: int, n: int, k: int) -> None:
    offsets = torch.tensor(ends, dtype=torch.int32)
    x, weight, dy = (
        whole_numbers(tokens, k).bfloat16(),
        whole_numbers(len(ends), n, k),
        whole_numbers(tokens, n).bfloat16(),
    )

    def cast(module, tensor, groups):
        return module.cast(tensor, groups, "e4m3", "pow2", 0.0, True)

    host = [cast(sliced, x, offsets), cast(sliced, weight, None), cast(sliced, dy, offsets)]
    on_gpu = offsets.cuda()
    card = [cast(grouped, x.cuda(), on_gpu), cast(grouped, weight.cuda(), None), cast(grouped, dy.cuda(), on_gpu)]
    for tile in (plan.WIDE, grouped.WIDE_BESIDE):
        got = grouped.by_rows(*card[0][:2], *card[1][:2], on_gpu, tile)
        expect(f"grouped fprop {tile.name}", got, sliced.by_rows(*host[0][:2], *host[1][:2], offsets))
    got = grouped.by_k(*card[2][2:], *card[0][2:], on_gpu, tokens)
    expect("grouped wgrad", got, sliced.by_k(*host[2][2:], *host[0][2:], offsets, tokens))


def fused_experts(name: str) -> None:
    """Every source of the sliced casts, and the kernels between the layers. The layers called one by one must agree."""
    backend = open_backend("native", recipe_named(name), "cuda")
    masters = [Experts.of(3, *sides).cuda() for sides in ((136, 256), (128, 136))]
    routes = routes_of(torch.randint(3, (77, 3)), 3)
    routes = Routes(routes.order.cuda(), routes.offsets.cuda(), routes.top_k)
    x, gates, dy = torch.randn(77, 136).bfloat16().cuda(), torch.rand(77, 3).cuda(), torch.randn(77, 136).cuda()
    results = []
    for watched in (False, True):
        gate_up, down = map(backend.experts, masters)
        if watched:
            down.register_forward_hook(lambda *_: None)
        y = expert_mlp(x.requires_grad_(), routes, gates.requires_grad_(), gate_up, down)
        results.append(torch.autograd.grad(y, x, dy)[0])
    expect(f"fused experts {name}", results[0], results[1].cpu())


def main() -> None:
    torch.manual_seed(0)
    for block_rows in (128, 1):
        tiles = plan.tiles_for(128, column_scales=block_rows == 1)
        for tile in tiles:
            for column_major in (True, False):
                dense(132, 264, 1168, (block_rows, 128), tile, column_major=column_major)
            dense(132, 264, 1168, (block_rows, 256), tile, column_major=True)
        # More tiles than the GPU holds at once.
        dense(17200, 136, 272, (block_rows, 128), tiles[0], column_major=True)
    experts([0, 1, 130, 130, 133, 433, *range(434, 500)], 510, 136, 264)
    for name in ("blockwise", "delayed", "tensorwise", "rowwise"):
        fused_experts(name)


if __name__ == "__main__":
    main()
