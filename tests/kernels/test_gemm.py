"""`block_scaled_mm` on any device, and the parts of the Hopper path that need no GPU."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.kernels.gemm import block_scaled_mm, gemm_path, promotion_interval
from fp8gate.kernels.hopper import compiler, launch, plan

E4M3 = torch.float8_e4m3fn
MULTIPROCESSORS = 132
SHARED_MEMORY = 227 * 1024


def arguments(m=5, n=130, k=300, **changes):
    made = {
        "a": torch.ones(m, k).to(E4M3),
        "a_descale": torch.ones(m, math.ceil(k / 128)),
        "b": torch.ones(n, k).to(E4M3),
        "b_descale": torch.ones(math.ceil(n / 128), math.ceil(k / 128)),
    }
    return list((made | changes).values())


def test_each_block_gets_its_own_descales():
    a_descale = torch.tensor([[1.0, 2.0, 4.0], [0.5, 0.0, 1.0]])
    b_descale = torch.tensor([[1.0, 1.0, 1.0], [2.0, 0.25, 0.0]])
    c = block_scaled_mm(*arguments(m=2, k=272, a_descale=a_descale, b_descale=b_descale))
    assert (c.dtype, c.shape) == (torch.bfloat16, (2, 130))
    assert c[:, :128].unique(dim=1).tolist() == [[128 + 256 + 64], [64 + 16]]
    assert c[:, 128:].unique(dim=1).tolist() == [[256 + 64], [128]]


@pytest.mark.parametrize(("m", "n", "k"), [(0, 130, 256), (5, 0, 256), (5, 130, 0)])
def test_empty_sides(m, n, k):
    assert torch.equal(block_scaled_mm(*arguments(m, n, k)), torch.zeros(m, n, dtype=torch.bfloat16))


def test_a_cpu_takes_the_portable_path():
    assert gemm_path(*arguments()) == "portable"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": torch.ones(5, 300)}, "a must have an FP8 dtype, got torch.float32"),
        ({"a": None}, "a must be a tensor"),
        ({"b_descale": 1.0}, "b_descale must be a tensor, got float"),
        ({"b": torch.ones(2, 130, 300).to(E4M3)}, "b must have two dimensions"),
        ({"a_descale": torch.ones(5, 3).double()}, "a_descale must be float32"),
        ({"b": torch.ones(130, 299).to(E4M3)}, "must agree on K"),
        ({"a_descale": torch.ones(4, 3)}, r"a_descale \(4, 3\) does not fit a \(5, 300\)"),
        ({"b_descale": torch.ones(2, 3, device="meta")}, "b_descale is on meta but a is on cpu"),
    ],
)
def test_bad_arguments_are_named_even_after_a_good_call(changes, message):
    block_scaled_mm(*arguments())
    with pytest.raises(ValueError, match=message):
        block_scaled_mm(*arguments(**changes))


def test_it_compiles_without_a_graph_break():
    compiled = torch.compile(lambda *each: block_scaled_mm(*each) * 2, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*arguments()), torch.full((5, 130), 600, dtype=torch.bfloat16))


def test_the_promotion_interval_never_crosses_a_block():
    assert [promotion_interval(each) for each in (32, 128, 256, 1024, 0)] == [32, 128, 256, 256, 256]
    with pytest.raises(ValueError, match="power of two"):
        promotion_interval(96)


@given(
    shape=st.tuples(*[st.integers(1, 50_000)] * 3),
    interval=st.sampled_from([128, 256, 512, 1024]),
    column_scales=st.booleans(),
)
def test_every_schedule_covers_the_product_in_whole_spans(shape, interval, column_scales):
    m, n, k = shape
    for tile in plan.tiles_for(interval, column_scales=column_scales):
        work = plan.schedule(tile, shape, interval, MULTIPROCESSORS)
        assert 0 <= work.tiles_m * tile.rows * tile.blocks_along("m") - m < 2 * tile.rows
        assert 0 <= work.tiles_n * tile.columns * tile.blocks_along("n") - n < 2 * tile.columns
        assert 0 <= work.steps * 128 * tile.halves - k < 2 * interval
        assert work.steps * 128 % (interval * (2 if tile.rows == 64 else 1)) == 0
        tiles, clusters = work.tiles_m * work.tiles_n, work.clusters
        assert 1 <= clusters <= min(tiles, MULTIPROCESSORS // 2) if tile.persistent else clusters == tiles * tile.halves
        variant = plan.Variant(
            tile=tile, interval=interval, column_scales=column_scales, bulk_scales=True, formats=("e4m3", "e4m3")
        )
        assert variant.shared_bytes <= SHARED_MEMORY


def test_large_products_get_large_tiles_and_small_ones_fill_the_gpu():
    def chosen(shape, column_scales=False):
        return plan.choose_tile(shape, 128, MULTIPROCESSORS, column_scales=column_scales)

    assert (chosen((4096, 4096, 4096)), chosen((4096, 4096, 4096), True)) == (plan.WIDE, plan.TALL)
    for k, tile in ((1024, plan.SMALL), (8192, plan.SHALLOW), (32768, plan.SPLIT)):
        assert chosen((1024, 1024, k)) == tile
        work = plan.schedule(tile, (1024, 1024, k), 128, MULTIPROCESSORS)
        assert (2 * work.clusters, work.waves) == (128, 1)


def test_only_aligned_column_major_descales_are_loaded_in_bulk():
    def in_bulk(grid):
        return launch.Operand.of(torch.empty(len(grid), 384, dtype=E4M3), grid).loads_in_bulk

    assert in_bulk(torch.ones(3, 8).T)
    assert not in_bulk(torch.ones(8, 3))
    assert not in_bulk(torch.ones(3, 6).T)
    assert not in_bulk(torch.ones(3, 9)[:, :8].T)
    assert not in_bulk(torch.ones(3, 12)[:, 1:9].T)


class TestKernelCache:
    @pytest.fixture
    def compiled(self, monkeypatch, tmp_path):
        sources = []
        monkeypatch.setenv("FP8GATE_KERNEL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(compiler, "nvrtc_version", lambda: "13.0")
        monkeypatch.setattr(compiler, "_compile", lambda source: sources.append(source) or source.encode()[::-1])
        return sources

    def test_a_source_is_compiled_once_for_each_compiler(self, compiled, monkeypatch):
        assert [compiler.cubin_for(each) for each in ("ab", "cd", "ab")] == [b"ba", b"dc", b"ba"]
        monkeypatch.setattr(compiler, "nvrtc_version", lambda: "13.1")
        compiler.cubin_for("ab")
        assert compiled == ["ab", "cd", "ab"]

    def test_a_damaged_file_is_replaced(self, compiled):
        compiler.cubin_for("ab")
        (stored,) = compiler.cache_folder().iterdir()
        stored.write_bytes(stored.read_bytes()[:-1])
        assert [compiler.cubin_for("ab") for _ in range(2)] == [b"ba", b"ba"]
        assert len(compiled) == 2

    def test_a_cache_that_cannot_be_written_is_done_without(self, compiled, tmp_path):
        (tmp_path / "cache").write_text("a file in the way")
        assert compiler.cubin_for("ab") == b"ba"

    def test_the_source_holds_its_headers(self):
        source = compiler.source_with("gemm.cu", {"SPAN": 2})
        assert source.startswith("#define SPAN 2\n")
        assert "#include" not in source
        assert "wgmma.mma_async" in source
