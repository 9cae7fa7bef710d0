// Casts a 128 x 128 tile to FP8 along its rows and, if TURNED, along its columns too.
//
// casts.py defines what tile.cuh needs, and:
//   SCALING  which values share a scale (amax.cuh)
//   SOURCE   what is cast (sources.cuh): x itself, or SwiGLU's result or gradient
//   TURNED   whether the transpose is written

#include "ptx.cuh"
#include "tile.cuh"
#include "amax.cuh"
#include "sources.cuh"

struct Cast {
    const unsigned char* x;
    const void* extra;  // the contiguous gradient of SwiGLU's result
    const float* scale;  // GIVEN's
    float* amaxes;      // the tensor's, or those of the rows and then of the columns; zero before they are recorded
    unsigned char *data, *turned_data;
    float *descale, *turned_descale;  // column-major
    u64 pitch;                        // of x, in bytes
    u32 rows, columns;                // of what is cast; multiples of 8, and the columns of 256 for SwiGLU's gradient
    float largest, amax_floor;
};

// A thread's part of a tile.
struct Place {
    u32 down, across;
    DEVICE u64 row() const { return down * 128 + held_row(); }
    DEVICE u64 column() const { return across * 128 + held_column(); }
    DEVICE bool inside(const Cast& cast) const { return row() < cast.rows && column() < cast.columns; }
    DEVICE u32 line() const { return (own_side() ? across : down) * 128 + own_line(); }
    DEVICE bool has_line(const Cast& cast) const { return own_side() ? TURNED && line() < cast.columns : line() < cast.rows; }
    DEVICE float* line_amax(const Cast& cast) const { return cast.amaxes + (u64)own_side() * cast.rows + line(); }
};

DEVICE u32 tiles_in(u32 length) { return (length + 127) / 128; }

DEVICE float amax_for(const Cast& cast, const Place& at, u32 (&held)[8][WORDS]) {
    if (SCALING == STRIPS) return amax_of_line(held);
    if (SCALING == LINES) return at.has_line(cast) ? *at.line_amax(cast) : 0;
    if (SCALING != TENSOR) return amax_of_tile(held);
    // torch.compile may have taken the amax before it rounded the values to their type.
    const u32 rounded = packed(*cast.amaxes, 0);
    return value_at(&rounded, 0);
}

DEVICE void store_descale(const Cast& cast, const Place& at, float scale) {
    const u32 lines = own_side() ? cast.columns : cast.rows, k_block = own_side() ? at.down : at.across;
    if (!at.has_line(cast) || (SCALING > TILES && k_block)) return;
    float* grid = own_side() ? cast.turned_descale : cast.descale;
    const float descale = __frcp_rn(scale);
    if (SCALING == STRIPS || SCALING == LINES) grid[(u64)k_block * lines + at.line()] = descale;
    else if (SCALING == TILES ? at.line() % 128 == 0 : at.line() == 0) grid[(u64)k_block * tiles_in(lines) + at.line() / 128] = descale;
}

template <bool MAY_BE_INFINITE>
DEVICE void store_all(const Cast& cast, const Place& at, u32 (&held)[8][WORDS], const float (&scales)[2][128]) {
    const u64 row = at.row(), column = at.column();
    store_lines<MAY_BE_INFINITE, false>(cast.data + row * cast.columns + column, cast.columns, held, scales[0] + held_row());
    if (TURNED) store_lines<MAY_BE_INFINITE, true>(cast.turned_data + column * cast.rows + row, cast.rows, held, scales[1] + held_column());
}

DEVICE void cast_tile(const Cast& cast, const Place& at, u32 (&held)[8][WORDS]) {
    __shared__ __align__(16) float scales[2][128];
    const float given = SCALING == GIVEN ? *cast.scale : 0;
    const float amax = amax_for(cast, at, held);
    if (SCALING == GIVEN && threadIdx.x == 0) record(cast.amaxes, amax);
    const float scale = SCALING == GIVEN ? given : scale_for(amax, cast.largest, cast.amax_floor);
    scales[own_side()][own_line()] = scale;
    store_descale(cast, at, scale);
    const bool may_be_infinite = __syncthreads_or(!is_finite(amax));
    if (!at.inside(cast)) return;
    if (may_be_infinite) store_all<true>(cast, at, held, scales);
    else store_all<false>(cast, at, held, scales);
}

DEVICE void load(const Cast& cast, const Place& at, u32 (&held)[8][WORDS]) {
    if (!at.inside(cast)) return;
    const unsigned char* from = cast.x + at.row() * cast.pitch + at.column() * INPUT_BYTES;
    UNROLL for (int i = 0; i < 8; ++i) load_row(held[i], from + i * cast.pitch);
}

// x is the gate and then the up projection, side by side.
DEVICE void cast_swiglu(const Cast& cast, const Place& at, u32 width) {
    u32 gates[8][WORDS] = {}, ups[8][WORDS] = {}, gradients[8][WORDS] = {};
    if (at.inside(cast)) {
        const unsigned char* from = cast.x + at.row() * cast.pitch + at.column() * INPUT_BYTES;
        const unsigned char* gradient = (const unsigned char*)cast.extra + (at.row() * width + at.column()) * INPUT_BYTES;
        UNROLL for (int i = 0; i < 8; ++i) {
            load_row(gates[i], from + i * cast.pitch);
            load_row(ups[i], from + i * cast.pitch + width * INPUT_BYTES);
            if (SOURCE == SWIGLU_GRADIENT) load_row(gradients[i], gradient + i * width * INPUT_BYTES);
        }
        // Within the branch the assembler interleaves loads and arithmetic, without which three inputs would spill.
        UNROLL for (int i = 0; i < 8 * (SOURCE == SWIGLU_GRADIENT); ++i) apply_swiglu(gates[i], ups[i], gradients[i]);
    }
    UNROLL for (int i = 0; i < 8 * (SOURCE == SWIGLU); ++i) apply_swiglu(gates[i], ups[i], gradients[i]);
    cast_tile(cast, at, gates);
    if (SOURCE == SWIGLU_GRADIENT) cast_tile(cast, {at.down, at.across + width / 128}, ups);
}

extern "C" __global__ __launch_bounds__(256, INPUT == 2 || SOURCE ? 2 : 3) void quantise_tile(const __grid_constant__ Cast cast) {
    const u32 width = SOURCE == SWIGLU_GRADIENT ? cast.columns / 2 : cast.columns;
    const Place at{blockIdx.x / tiles_in(width), blockIdx.x % tiles_in(width)};
    wait_for_earlier_kernels();
    if (SOURCE != ITSELF) return cast_swiglu(cast, at, width);
    u32 held[8][WORDS] = {};
    load(cast, at, held);
    cast_tile(cast, at, held);
}

#if SCALING == 2 || SCALING == 3
// It goes backwards, so it starts on what x's producer left in L2, and leaves there what the cast starts on.
extern "C" __global__ __launch_bounds__(256, INPUT == 2 ? 2 : 4) void measure_tile(const __grid_constant__ Cast cast) {
    const u32 tile = gridDim.x - 1 - blockIdx.x;
    const Place at{tile / tiles_in(cast.columns), tile % tiles_in(cast.columns)};
    wait_for_earlier_kernels();
    u32 held[8][WORDS] = {};
    load(cast, at, held);
    const float amax = SCALING == LINES ? amax_of_line(held) : amax_of_tile(held);
    if (SCALING == LINES ? at.has_line(cast) : threadIdx.x == 0) record(SCALING == LINES ? at.line_amax(cast) : cast.amaxes, amax);
}
#endif
