// The amaxes of a 128 x 128 tile that 256 threads hold. Include tile.cuh first, and define TURNED as the quantisers do.

// The values of SCALING. A tile finds its own scales for STRIPS (1 x 128) and TILES (128 x 128). For TENSOR and LINES
// (whole rows and columns) an earlier launch has left the amaxes. GIVEN is delayed scaling, whose cast records the amax
// for later steps.
constexpr int STRIPS = 0, TILES = 1, TENSOR = 2, LINES = 3, GIVEN = 4;

// A thread's 8 x 8 values. A warp covers 32 rows and 64 columns, so that it writes whole sectors in both orientations.
DEVICE u32 held_row() { return threadIdx.x / 64 * 32 + threadIdx.x % 32 / 8 * 8; }
DEVICE u32 held_column() { return threadIdx.x / 32 % 2 * 64 + threadIdx.x % 8 * 8; }

// The first 128 threads each also look after a row's scale, and the rest after a column's.
DEVICE u32 own_side() { return threadIdx.x / 128; }
DEVICE u32 own_line() { return threadIdx.x % 128; }

// The bits of magnitudes are ordered as the magnitudes are, with NaN above all.
DEVICE void record(float* to, float amax) { atomicMax((u32*)to, __float_as_uint(amax)); }

// The amax of the thread's line within the tile.
DEVICE float amax_of_line(u32 (&held)[8][WORDS]) {
    // Index 0 is for rows and 1 for columns. The padding spreads a warp's writes over the banks.
    __shared__ __align__(16) float partial[2][16][132];
    float row_amax[8] = {}, column_amax[8] = {};
    UNROLL for (int i = 0; i < 64; ++i) {
        const float magnitude = fabsf(value_at(held[i / 8], i % 8));
        row_amax[i / 8] = larger(row_amax[i / 8], magnitude);
        if (TURNED) column_amax[i % 8] = larger(column_amax[i % 8], magnitude);
    }
    UNROLL for (int i = 0; i < 8; ++i) {
        partial[0][held_column() / 8][held_row() + i] = row_amax[i];
        if (TURNED) partial[1][held_row() / 8][held_column() + i] = column_amax[i];
    }
    __syncthreads();
    float amax = 0;
    if (own_side() == 0 || TURNED) {
        UNROLL for (int i = 0; i < 16; ++i) amax = larger(amax, partial[own_side()][i][own_line()]);
    }
    return amax;
}

DEVICE float amax_of_tile(u32 (&held)[8][WORDS]) {
    __shared__ float by_warp[8];
    float by_column[8] = {}, amax = 0;
    UNROLL for (int i = 0; i < 64; ++i) by_column[i % 8] = larger(by_column[i % 8], fabsf(value_at(held[i / 8], i % 8)));
    UNROLL for (int i = 0; i < 8; ++i) amax = larger(amax, by_column[i]);
    amax = largest_in_warp(amax);
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = amax;
    __syncthreads();
    UNROLL for (int i = 0; i < 8; ++i) amax = larger(amax, by_warp[i]);
    return amax;
}
