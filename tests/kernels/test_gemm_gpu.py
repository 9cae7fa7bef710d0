"""The Hopper kernel. Small whole numbers make every sum exact, so outputs are compared bit for bit."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp8gate.kernels import bounds
from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.gemm import block_scaled_mm, gemm_path, promotion_interval
from fp8gate.kernels.hopper import compiler, launch, plan
from fp8gate.kernels.hopper.launch import Launch
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import recipe_named

pytestmark = pytest.mark.gpu

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
VARIANTS = [
    pytest.param(tile, interval, b_rows, id=f"{tile.name}-{interval}-{b_rows}")
    for b_rows in (128, 1)
    for interval in (128, 256, 512, 1024)
    for tile in plan.tiles_for(interval, column_scales=b_rows == 1)
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def operand(rows, k, block=(1, 128), dtype=E4M3, column_major=True):
    codes = torch.randint(-3, 4, (rows, k), device="cuda").float().to(dtype)
    grid = [math.ceil(length / side) if side else 1 for length, side in zip((rows, k), block, strict=True)]
    descale = torch.randint(1, 6, grid, device="cuda").float()
    return codes, descale.T.contiguous().T if column_major else descale


def exact(a, a_descale, b, b_descale):
    left, right = Quantised(a, a_descale), Quantised(b, b_descale)
    return (left.dequantise(torch.float64) @ right.dequantise(torch.float64).T).bfloat16()


def assert_exact(tensors, multiply=block_scaled_mm):
    assert gemm_path(*tensors) == "hopper"
    expected = exact(*tensors)
    # The output is likely to be given this memory, so an element that is not written shows.
    torch.full_like(expected, math.nan)
    got = multiply(*tensors)
    assert got.is_contiguous()
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("column_major", [True, False])
@pytest.mark.parametrize(("tile", "interval", "b_rows"), VARIANTS)
def test_every_variant_at_ragged_edges(tile, interval, b_rows, column_major):
    for m, n, k in ((132, 264, 48), (388, 136, 2192)):
        a = operand(m, k, (1, interval), column_major=column_major)
        tensors = *a, *operand(n, k, (b_rows, interval), column_major=column_major)
        assert_exact(tensors, Launch(*tensors, tile=tile, interval=interval))


@pytest.mark.parametrize(("tile", "interval", "b_rows"), VARIANTS)
def test_every_variant_with_more_tiles_than_the_gpu_holds(tile, interval, b_rows):
    for k in (128, 256, 384, 640, 2304):
        tensors = *operand(4500, k, (1, interval)), *operand(2900, k, (b_rows, interval))
        assert_exact(tensors, Launch(*tensors, tile=tile, interval=interval))


@pytest.mark.parametrize("late_half", [0, 1])
def test_a_half_of_k_whose_partner_has_not_started_leaves_it_the_work(late_half, monkeypatch):
    """One half starts up to 65,000 cycles late, so that some warps meet, some depart, and some race."""
    announce, source_with = "DEVICE bool announce() const {", compiler.source_with
    delay = f"for (u32 start = cycles(); half_of_k() == {late_half} && cycles() - start < own * 40503 % 65536;) {{}}"

    def delayed(*arguments):
        source = source_with(*arguments)
        assert announce in source
        return source.replace(announce, f"{announce} wait_for_earlier_kernels(); {delay}")

    monkeypatch.setattr(compiler, "source_with", delayed)
    monkeypatch.setattr(launch, "kernel_for", launch.kernel_for.__wrapped__)
    for m, n, k in ((1024, 1024, 256), (1024, 1024, 512), (256, 4224, 512), (4500, 2900, 640)):
        tensors = *operand(m, k), *operand(n, k, (128, 128))
        split = Launch(*tensors, tile=plan.SPLIT)
        for _ in range(10):
            tensors[1].random_(1, 6)
            assert_exact(tensors, split)


@pytest.mark.parametrize("b_rows", [128, 1])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 300, 4000), (301, 1, 129), (133, 171, 333), (4096, 2048, 4096)])
def test_any_shape(shape, b_rows):
    m, n, k = shape
    assert_exact((*operand(m, k, column_major=False), *operand(n, k, (b_rows, 128), column_major=False)))


@pytest.mark.parametrize(
    ("a_block", "b_block"),
    [((0, 0), (0, 0)), ((1, 0), (1, 0)), ((128, 128), (1, 128)), ((4, 512), (32, 128)), ((1, 128), (256, 1024))],
)
def test_any_blocks(a_block, b_block):
    assert_exact((*operand(300, 2100, a_block), *operand(600, 2100, b_block)))


@pytest.mark.parametrize(("a_dtype", "b_dtype"), [(E5M2, E4M3), (E4M3, E5M2), (E5M2, E5M2)])
def test_e5m2(a_dtype, b_dtype):
    assert_exact((*operand(256, 512, dtype=a_dtype), *operand(256, 512, (128, 128), b_dtype)))


def test_any_strides():
    (a, a_descale), (b, b_descale) = operand(256, 512), operand(256, 512)
    shifted = torch.cat([a_descale.T, a_descale.T], 1)[:, 1:257].T
    inside = torch.cat([a.view(torch.uint8)] * 2, 1).view(E4M3)
    for tensors in (
        (a.T.contiguous().T, a_descale, b[:1].expand(256, -1), b_descale[:1].expand(256, -1)),
        (inside[:, 16:528], shifted, inside[:, 3:515], b_descale),
        (inside[:, ::2], a_descale, b, torch.cat([b_descale] * 2, 1)[:, ::2]),
    ):
        assert_exact(tensors)


def test_short_blocks_and_fnuz_take_the_portable_path():
    for tensors in (operand(64, 128, (1, 32)) * 2, operand(64, 128, dtype=torch.float8_e4m3fnuz) * 2):
        assert gemm_path(*tensors) == "portable"
        assert torch.equal(block_scaled_mm(*tensors), exact(*tensors))


@pytest.mark.parametrize("b_rows", [128, 1])
def test_a_huge_descale_and_a_tiny_one(b_rows):
    (a, a_descale), (b, b_descale) = operand(256, 512), operand(256, 512, (b_rows, 128))
    for factor in (2.0**124, 2.0**-124):
        assert_exact((a, a_descale * factor, b, b_descale / factor))


def test_nan_reaches_only_its_own_row_and_column():
    tensors = *operand(200, 400), *operand(200, 400)
    tensors[0].view(torch.uint8)[7, 399] = 0x7F
    tensors[3][199, 3] = math.nan
    expected = torch.zeros(200, 200, dtype=torch.bool, device="cuda")
    expected[7], expected[:, 199] = True, True
    assert torch.equal(block_scaled_mm(*tensors).isnan(), expected)


@pytest.mark.parametrize(("block_k", "role"), [(128, "weight"), (128, "input"), (1024, "input")])
@pytest.mark.parametrize("size", [512, 2048])
def test_real_data_keeps_the_declared_bound_and_repeats(size, block_k, role):
    recipe = recipe_named("blockwise", scale_rule="exact", block_k=block_k)
    a, b = (quantise(torch.randn(size, 8192, device="cuda"), recipe, each) for each in ("input", role))
    first, *rest = (block_scaled_mm(a.data, a.descale, b.data, b.descale) for _ in range(20))
    agreement = bounds.measure(first, a, b, Accumulation("hopper", promotion_interval(block_k)))
    assert agreement.ok, agreement.describe()
    assert all(torch.equal(first, each) for each in rest)


def test_it_follows_earlier_work_on_the_current_stream():
    a, a_descale, b, b_descale = *operand(1024, 1024), *operand(1024, 1024, (128, 128))
    expected = exact(a, a_descale * 4, b, b_descale)
    block_scaled_mm(a, a_descale, b, b_descale)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        got = block_scaled_mm(a, a_descale.mul_(4), b, b_descale)
    torch.cuda.synchronize()
    assert torch.equal(got, expected)


def test_a_graph_of_dependent_products_replays_on_new_data():
    a, a_descale, b, b_descale = *operand(1024, 2048), *operand(1024, 2048, (128, 128))

    def chain(multiply):
        # The second kernel reads the first one's output with nothing between them; as codes, some of it is NaN.
        return multiply(multiply(a, a_descale, b, b_descale).view(E4M3), a_descale, b, b_descale)

    def synchronised(*tensors):
        torch.cuda.synchronize()
        return block_scaled_mm(*tensors)

    b.view(torch.uint8)[8:] = 0
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(block_scaled_mm)
    for _ in range(3):
        a.copy_(operand(1024, 2048)[0])
        graph.replay()
        torch.testing.assert_close(got, chain(synchronised), rtol=0, atol=0, equal_nan=True)
        assert got.nan_to_num().any()


def test_halves_of_k_never_meet_an_earlier_products_sums():
    """Products in a row get the same mailboxes, and two streams compete for the multiprocessors."""
    cases = [(*operand(1024, 4096), *operand(1024, 4096, (128, 128))) for _ in range(3)]
    expected, split = [exact(*each) for each in cases], Launch(*cases[0], tile=plan.SPLIT)
    streams, got = [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
    for turn in range(90):
        with torch.cuda.stream(streams[turn % 2]):
            got.append(split(*cases[turn % 3]))
    torch.cuda.synchronize()
    assert all(torch.equal(each, expected[turn % 3]) for turn, each in enumerate(got))


def test_from_a_thread_that_has_not_used_cuda():
    tensors = *operand(256, 256), *operand(256, 256)
    block_scaled_mm(*tensors)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(block_scaled_mm, *tensors).result(), exact(*tensors))


def test_under_torch_compile():
    tensors = *operand(256, 512), *operand(250, 512, (128, 128))
    compiled = torch.compile(lambda *each: block_scaled_mm(*each), fullgraph=True)
    assert torch.equal(compiled(*tensors), exact(*tensors))
