"""Which variant of the kernel a product gets, and how its work is dealt out. Pure arithmetic."""

from dataclasses import dataclass, replace

STAGE_K = 128
"""Elements along K in one stage of the pipeline: a swizzled row of shared memory."""
CLUSTER_BLOCKS = 2
THREADS = 384
BAND_ROWS = 2048
"""The tiles in flight cover about 2048 x 2048 outputs, the shape that needs the least data from beyond L2."""
SMALL_BAND = 2
"""The small tile goes down this many columns of clusters at once, which measured best at M=N=1024."""
LONGEST_INTERVAL = 256
"""A longer promotion interval would hold more stages than the large tiles have, so it is never chosen."""


def ceil_div(length: int, side: int) -> int:
    return -(-length // side)


@dataclass(frozen=True, kw_only=True)
class Tile:
    """A block's part of the output. `layout.cuh` explains the fields that the kernel sees."""

    name: str
    rows: int
    columns: int
    stages: int
    pair: str
    """The axis along which a cluster's two blocks lie: `m` or `n`."""
    halves: int = 1
    """2 if two clusters each sum half of K."""
    spare_boxes: int = 0
    stage_cycles: tuple[int, int]
    """Roughly what a stage takes on an H100, without and with a descale for each column."""
    fixed_cycles: int
    """Roughly what a tile takes beyond its stages."""

    @property
    def persistent(self) -> bool:
        return self.spare_boxes > 0

    def blocks_along(self, axis: str) -> int:
        return CLUSTER_BLOCKS if axis == self.pair else 1

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.rows * self.blocks_along("m"), self.columns * self.blocks_along("n")


WIDE = Tile(
    name="wide", rows=128, columns=256, stages=4, pair="m", spare_boxes=4, stage_cycles=(1080, 0), fixed_cycles=3000
)
TALL = Tile(
    name="tall", rows=256, columns=128, stages=4, pair="n", spare_boxes=2, stage_cycles=(0, 1470), fixed_cycles=3000
)
SMALL = Tile(name="small", rows=64, columns=128, stages=8, pair="n", stage_cycles=(345, 425), fixed_cycles=3400)
SPLIT = Tile(
    name="split", rows=128, columns=128, stages=6, pair="n", halves=2, stage_cycles=(560, 820), fixed_cycles=7700
)
SHALLOW = replace(SPLIT, name="shallow", stages=4, stage_cycles=(620, 0), fixed_cycles=5200)
"""At M=N=1024 it measured faster than SMALL and SPLIT around the K at which those two meet."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Everything that is fixed when the kernel is compiled."""

    tile: Tile
    interval: int
    """Products summed in the tensor cores between promotions to FP32."""
    column_scales: bool
    bulk_scales: bool
    formats: tuple[str, str]
    grouping: str = "DENSE"
    """Or `BY_ROWS` or `BY_K`."""

    @property
    def shared_bytes(self) -> int:
        tile = self.tile
        descales = 4 * tile.rows + (4 * tile.columns if self.column_scales else 16)
        return tile.stages * ((tile.rows + tile.columns) * STAGE_K + descales + 16) + tile.spare_boxes * 8192

    def macros(self) -> dict[str, int | str]:
        return {
            "TILE_M": self.tile.rows,
            "TILE_N": self.tile.columns,
            "STAGES": self.tile.stages,
            **{f"PAIR_{axis.upper()}": self.tile.blocks_along(axis) for axis in "mn"},
            "HALVES": self.tile.halves,
            "SPARE_BOXES": self.tile.spare_boxes,
            "SPAN": self.interval // STAGE_K,
            "COLUMN_SCALES": int(self.column_scales),
            "BULK_SCALES": int(self.bulk_scales),
            "FORMATS": f'"{".".join(self.formats)}"',
            "SHARED_BYTES": self.shared_bytes,
            "GROUPING": self.grouping,
        }


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    """Stages that a block sums for each tile."""
    tiles_m: int
    tiles_n: int
    band: int
    clusters: int
    waves: int


def schedule(tile: Tile, shape: tuple[int, int, int], interval: int, multiprocessors: int) -> Schedule:
    """How an `(M, N, K)` product is cut into clusters' tiles."""
    m, n, k = shape
    cluster_rows, cluster_columns = tile.cluster_shape
    tiles_m, tiles_n = ceil_div(m, cluster_rows), ceil_div(n, cluster_columns)
    waves = ceil_div(tiles_m * tiles_n * tile.halves, max(1, multiprocessors // CLUSTER_BLOCKS))
    # The tiles that are not persistent are made of two partial sums of equal length.
    padded_k = ceil_div(k, interval if tile.persistent else 2 * interval) * interval * (1 if tile.persistent else 2)
    return Schedule(
        steps=padded_k // STAGE_K // tile.halves,
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        band=min(tiles_n, SMALL_BAND) if tile.rows == SMALL.rows else min(tiles_m, BAND_ROWS // cluster_rows),
        clusters=ceil_div(tiles_m * tiles_n, waves) if tile.persistent else tiles_m * tiles_n * tile.halves,
        waves=waves,
    )


def tiles_for(interval: int, *, column_scales: bool) -> tuple[Tile, ...]:
    """The tiles whose pipelines are deep enough for a promotion interval."""
    if interval > LONGEST_INTERVAL:
        return (SPLIT,)
    if column_scales:
        return TALL, SMALL, SPLIT
    return (WIDE, SMALL, SPLIT, SHALLOW) if interval == STAGE_K else (WIDE, SMALL, SPLIT)


def choose_tile(shape: tuple[int, int, int], interval: int, multiprocessors: int, *, column_scales: bool) -> Tile:
    """By a fixed model and never by timing, so the same product is always summed in the same order."""

    def cycles(tile: Tile) -> int:
        work = schedule(tile, shape, interval, multiprocessors)
        return work.waves * (work.steps * tile.stage_cycles[column_scales] + tile.fixed_cycles)

    return min(tiles_for(interval, column_scales=column_scales), key=cycles)
