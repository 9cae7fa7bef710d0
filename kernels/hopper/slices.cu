// Casts 128 rows of one group and 128 columns to the sliced operands of kernels/sliced.py: along the rows and, if
// TURNED, along the columns too. Beside the macros of tile.cuh and sources.cuh, grouped.py defines:
//   WEIGHTS  whether each group is a whole matrix, or a run of tokens
//   SCALING  which values of a group share a scale (amax.cuh)
//   TURNED   whether the transpose is written

#include "ptx.cuh"
#include "tile.cuh"
#include "amax.cuh"
#include "sources.cuh"
#include "groups.cuh"

struct Cast {
    const unsigned char* x;  // null if the weights lie apart
    const void* extra;       // the gradient of SwiGLU's result, or the routes' weights
    const long long* order;  // of each row, its route: top_k times its token, plus its place among that token's choices
    const float* scales;     // GIVEN's, one a group
    float* amaxes;           // one a group, or those of all rows and then of each group's columns; zero at first
    unsigned char *data, *turned_data;
    float *descale, *turned_descale;
    const int* offsets;
    int groups, rows, columns, top_k;  // of what is cast; of weights, `rows` counts one matrix's
    float largest, amax_floor;
    const unsigned char* matrices[WEIGHTS ? 256 : 1];
};

// SwiGLU's gradient is two tiles, half of the columns apart, from one read.
constexpr int TILES_A_BLOCK = SOURCE == SWIGLU_GRADIENT ? 2 : 1;

struct Tile {
    int slice, k_slice;    // of 128 rows and of 128 columns
    int group, row, rows;  // `row` counts within a matrix of weights, or over all tokens
};

DEVICE u32 tiles_across(const Cast& cast) { return (cast.columns + 127) / 128; }
DEVICE u32 blocks_across(const Cast& cast) { return tiles_across(cast) / TILES_A_BLOCK; }

// Each slice of the transpose has a row of blocks. Those in the gaps between groups get -1 rows.
DEVICE Tile tile_of(const Cast& cast, u32 block) {
    const int slice = block / blocks_across(cast), k_slice = block % blocks_across(cast);
    if (WEIGHTS) {
        const int each = (cast.rows + 127) / 128, row = slice % each * 128;
        return {slice, k_slice, slice / each, row, min(128, cast.rows - row)};
    }
    int group = 0;
    for (int later = 1 + threadIdx.x % 32; later <= cast.groups; later += 32) {
        const int start = cast.offsets[later - 1];
        if (block == 0)
            assert("offsets must rise from 0 to at most the rows of x" && start >= 0 && start <= cast.rows &&
                   (later == 1 || start >= cast.offsets[later - 2]));
        group += first_slice({start, start}, later) <= slice;
    }
    group = __reduce_add_sync(~0u, group);
    const Span span = span_of(cast.offsets, cast.groups, cast.rows, group);
    const u32 within = slice - first_slice(span, group);
    const int row = span.start + 128 * within;
    return {slice, k_slice, group, row, within < slices_in(span) ? min(128, span.end - row) : -1};
}

// ---- Reading ----

// Routed rows are found first, by one thread each.
DEVICE void gather(const Cast& cast, const Tile& tile, int column, int readable, u32 (&held)[8][WORDS]) {
    __shared__ __align__(16) u32 tokens[128];
    __shared__ __align__(16) float weights[128];
    if (threadIdx.x < tile.rows) {
        const u32 route = cast.order[tile.row + threadIdx.x];
        tokens[threadIdx.x] = route / cast.top_k;
        if (SOURCE == WEIGHTED) weights[threadIdx.x] = ((const float*)cast.extra)[route];
    }
    __syncthreads();
    float wide[8][8] = {};
    UNROLL for (int i = 0; i < 8; ++i) {
        if (i >= readable) continue;
        const u64 at = (u64)tokens[held_row() + i] * cast.columns + column;
        if (SOURCE == GATHERED) load_row(held[i], cast.x + at * INPUT_BYTES);
        else load_floats(wide[i], (const float*)cast.x + at);
    }
    UNROLL for (int i = 0; i < 8 * (SOURCE == WEIGHTED); ++i) {
        const float weight = i < readable ? weights[held_row() + i] : 0;
        UNROLL for (int j = 0; j < 4; ++j) held[i][j] = packed(wide[i][2 * j] * weight, wide[i][2 * j + 1] * weight);
    }
}

// x is the gate and then the up projection. Rows that do not exist repeat the last, because loads without a condition
// can be interleaved with the arithmetic, and three inputs would spill otherwise.
DEVICE void activate(const Cast& cast, u64 row, int column, int readable, u32 (&held)[TILES_A_BLOCK][8][WORDS]) {
    if (readable <= 0) return;
    const u32 width = cast.columns / TILES_A_BLOCK;
    u32 ups[8][WORDS], gradients[8][WORDS] = {};
    UNROLL for (int i = 0; i < 8; ++i) {
        const u64 start = (row + min(i, readable - 1)) * width;
        load_row(held[0][i], cast.x + (2 * start + column) * INPUT_BYTES);
        load_row(ups[i], cast.x + (2 * start + width + column) * INPUT_BYTES);
        if (SOURCE == SWIGLU_GRADIENT) load_row(gradients[i], (const unsigned char*)cast.extra + (start + column) * INPUT_BYTES);
    }
    UNROLL for (int i = 0; i < 8; ++i) {
        apply_swiglu(held[0][i], ups[i], gradients[i]);
        UNROLL for (int j = 0; j < WORDS; ++j) {
            if (i >= readable) held[0][i][j] = ups[i][j] = 0;
            if (SOURCE == SWIGLU_GRADIENT) held[TILES_A_BLOCK - 1][i][j] = ups[i][j];
        }
    }
}

// What lies past an edge, or past the last offset, stays zero.
DEVICE void load(const Cast& cast, const Tile& tile, u32 (&held)[TILES_A_BLOCK][8][WORDS]) {
    const int column = tile.k_slice * 128 + held_column(), row = tile.row + held_row();
    const int readable = tile.group < cast.groups && column < cast.columns ? tile.rows - (int)held_row() : 0;
    if (SOURCE == GATHERED || SOURCE == WEIGHTED) return gather(cast, tile, column, readable, held[0]);
    if (SOURCE != ITSELF) return activate(cast, row, column, readable, held);
    const u64 pitch = (u64)cast.columns * INPUT_BYTES;
    const unsigned char* matrix = !WEIGHTS ? cast.x : cast.x ? cast.x + pitch * cast.rows * tile.group : cast.matrices[tile.group];
    const unsigned char* from = matrix + row * pitch + (u64)column * INPUT_BYTES;
    UNROLL for (int i = 0; i < 8; ++i)
        if (i < readable) load_row(held[0][i], from + i * pitch);
}

// ---- Scaling and writing ----

// Where the amax of the thread's line is kept, or null if it has none.
DEVICE float* kept_amax(const Cast& cast, const Tile& tile) {
    const int line = own_line(), column = tile.k_slice * 128 + line;
    if (tile.group == cast.groups) return nullptr;
    if (SCALING != LINES) return cast.amaxes + tile.group;
    if (own_side() == 0) return line < tile.rows ? cast.amaxes + (u64)(WEIGHTS ? tile.group : 0) * cast.rows + tile.row + line : nullptr;
    const u64 all_rows = (u64)(WEIGHTS ? cast.groups : 1) * cast.rows;
    return TURNED && column < cast.columns ? cast.amaxes + all_rows + (u64)tile.group * cast.columns + column : nullptr;
}

// Every slice gets its descales, even where a scale spans them all, so that one GEMM serves every recipe.
DEVICE void store_descale(const Cast& cast, const Tile& tile, float descale) {
    const u64 line = own_line(), own_slice = (u64)(WEIGHTS ? tile.group : 0) * tiles_across(cast) + tile.k_slice;
    if (WEIGHTS && SCALING != LINES) {
        if (line) return;
        if (own_side()) cast.turned_descale[(u64)tile.slice * tiles_across(cast) + tile.k_slice] = descale;
        else cast.descale[own_slice * ((cast.rows + 127) / 128) + tile.row / 128] = descale;
    } else if (own_side()) {
        const u64 column = tile.k_slice * 128 + line;
        if (column < cast.columns) cast.turned_descale[(u64)tile.slice * cast.columns + column] = descale;
    } else if (!WEIGHTS) {
        cast.descale[(own_slice * (gridDim.x / blocks_across(cast)) + tile.slice) * 128 + line] = descale;
    } else if (line < tile.rows) {
        cast.descale[own_slice * cast.rows + tile.row + line] = descale;
    }
}

// Eight rows of which only the first `count` exist.
DEVICE void store_some_rows(unsigned char* to, int count, u32 (&held)[8][WORDS], const float* scales) {
    float values[8];
    forget(held);
    UNROLL for (int i = 0; i < 7; ++i) {
        UNROLL for (int j = 0; j < 8; ++j) values[j] = value_at(held[i], j);
        if (i < count) store_codes<true>(to + 128 * i, values, scales[i]);
    }
}

DEVICE void cast_tile(const Cast& cast, const Tile& tile, u32 (&held)[8][WORDS]) {
    __shared__ __align__(16) float scales[2][128];
    const bool grouped = tile.group < cast.groups, turned = TURNED && grouped;
    const float given = SCALING == GIVEN && grouped ? cast.scales[tile.group] : 1;
    float* kept = kept_amax(cast, tile);
    const float amax = SCALING == STRIPS ? amax_of_line(held) : SCALING == TILES || SCALING == GIVEN ? amax_of_tile(held) : kept ? *kept : 0;
    if (SCALING == GIVEN && kept && threadIdx.x == 0) record(kept, amax);
    const float scale = scales[own_side()][own_line()] = SCALING == GIVEN ? given : scale_for(amax, cast.largest, cast.amax_floor);
    if (own_side() == 0 || turned) store_descale(cast, tile, __frcp_rn(scale));
    const bool may_be_infinite = __syncthreads_or(!is_finite(amax));

    const int y = held_row(), x = held_column(), column = tile.k_slice * 128 + x;
    const u64 own_slice = (u64)(WEIGHTS ? tile.group : 0) * tiles_across(cast) + tile.k_slice;
    unsigned char* to = cast.data + (own_slice * cast.rows + tile.row + y) * 128 + x;
    if (tile.rows - y < 8) store_some_rows(to, tile.rows - y, held, scales[0] + y);
    else if (may_be_infinite) store_lines<true, false>(to, 128, held, scales[0] + y);
    else store_lines<false, false>(to, 128, held, scales[0] + y);
    if (!turned || column >= cast.columns) return;
    to = cast.turned_data + ((u64)tile.slice * cast.columns + column) * 128 + y;
    if (may_be_infinite) store_lines<true, true>(to, 128, held, scales[1] + x);
    else store_lines<false, true>(to, 128, held, scales[1] + x);
}

DEVICE void measure_tile(const Cast& cast, const Tile& tile, u32 (&held)[8][WORDS]) {
    const float amax = SCALING == LINES ? amax_of_line(held) : amax_of_tile(held);
    float* kept = kept_amax(cast, tile);
    if (kept && (SCALING == LINES || threadIdx.x == 0)) record(kept, amax);
}

template <bool MEASURES> DEVICE void visit(const Cast& cast, u32 block) {
    wait_for_earlier_kernels();
    Tile tile = tile_of(cast, block);
    if (tile.rows < 0) return;
    u32 held[TILES_A_BLOCK][8][WORDS] = {};
    load(cast, tile, held);
    UNROLL for (int i = 0; i < TILES_A_BLOCK; ++i, tile.k_slice += blocks_across(cast)) {
        if (i) __syncthreads();
        if (MEASURES) measure_tile(cast, tile, held[i]);
        else cast_tile(cast, tile, held[i]);
    }
}

constexpr int BLOCKS_AT_ONCE = INPUT == 2 || (SOURCE != ITSELF && SOURCE != GATHERED) ? 2 : 3;

extern "C" __global__ __launch_bounds__(256, BLOCKS_AT_ONCE) void cast_slices(const __grid_constant__ Cast cast) {
    visit<false>(cast, blockIdx.x);
}

#if SCALING == 2 || SCALING == 3
// It goes backwards, so it starts on what x's producer left in L2, and leaves there what the cast starts on.
extern "C" __global__ __launch_bounds__(256, BLOCKS_AT_ONCE) void measure_slices(const __grid_constant__ Cast cast) {
    visit<true>(cast, gridDim.x - 1 - blockIdx.x);
}
#endif
