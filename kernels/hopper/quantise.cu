// Casts a 128 x 128 tile of x to FP8 along its rows and, if TURNED, along its columns too, as kernels/scales.py and
// kernels/formats.py define it. A thread holds 8 x 8 values, so the transposition happens in its registers.
//
// fused_quantise.py defines:
//   INPUT    0 for BF16, 1 for FP16, 2 for FP32
//   FORMAT   "e4m3" or "e5m2"; KEEPS_INFINITY for the second
//   SQUARE   whether the tile has one scale, or one for each row
//   POW2     whether scales are rounded down to powers of two
//   TURNED   whether the transpose is written

#include "ptx.cuh"

struct Cast {
    const unsigned char* x;
    unsigned char *data, *turned_data;
    float *descale, *turned_descale;  // column-major
    u64 pitch;                        // of x, in bytes
    u32 rows, columns;                // multiples of 8
    float largest, amax_floor;
};

constexpr int INPUT_BYTES = INPUT == 2 ? 4 : 2, WORDS = 2 * INPUT_BYTES;
constexpr u32 EXPONENT_BITS = 0x7F800000, LARGEST_FLOAT_BITS = 0x7F7FFFFF;

// Unlike fmaxf, this keeps NaN.
DEVICE float larger(float x, float y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}

DEVICE float value_at(const u32* row, int column) {
    if (INPUT == 2) return __uint_as_float(row[column]);
    const u32 pair = row[column / 2];
    if (INPUT == 0) return __uint_as_float(column % 2 ? pair & 0xFFFF0000 : pair << 16);
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)(pair >> column % 2 * 16)));
    return x;
}

// Makes the compiler unpack the values again for each pass: kept as floats, they would halve the blocks in flight.
DEVICE void forget(u32 (&held)[8][WORDS]) {
    UNROLL for (int i = 0; i < 8 * WORDS; ++i) asm volatile("" : "+r"(held[i / WORDS][i % WORDS]));
}

DEVICE bool is_finite(float x) { return fabsf(x) < __uint_as_float(EXPONENT_BITS); }

DEVICE float scale_for(float amax, const Cast& cast) {
    amax = larger(amax, cast.amax_floor);
    const u32 bits = min(__float_as_uint(__fdiv_rn(cast.largest, amax)), LARGEST_FLOAT_BITS);
    return amax > 0 && is_finite(amax) ? __uint_as_float(POW2 ? bits & EXPONENT_BITS : bits) : 1.0f;
}

// The hardware saturates infinity. One more than the largest code is NaN in E4M3 and infinity in E5M2.
template <bool MAY_BE_INFINITE> DEVICE void store_codes(unsigned char* to, const float* scaled) {
    u32 codes[2];
    UNROLL for (int i = 0; i < 2; ++i) {
        const float* x = scaled + 4 * i;
        asm("{.reg .b16 low, high; cvt.rn.satfinite." FORMAT "x2.f32 low, %2, %1;"
            "cvt.rn.satfinite." FORMAT "x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
            : "=r"(codes[i]) : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
        UNROLL for (int j = 0; j < 4 * MAY_BE_INFINITE; ++j) {
            if (fabsf(x[j]) != __uint_as_float(EXPONENT_BITS)) continue;
            codes[i] += 1u << 8 * j;
            if (!KEEPS_INFINITY) codes[i] &= ~(0x80u << 8 * j);
        }
    }
    *(uint2*)to = make_uint2(codes[0], codes[1]);
}

template <bool MAY_BE_INFINITE>
DEVICE void store_all(const Cast& cast, u32 (&held)[8][WORDS], u64 row, u64 column, const float* by_row, const float* by_column) {
    float scaled[8];
    forget(held);
    UNROLL for (int i = 0; i < 8; ++i) {
        UNROLL for (int j = 0; j < 8; ++j) scaled[j] = __fmul_rn(value_at(held[i], j), by_row[i]);
        store_codes<MAY_BE_INFINITE>(cast.data + (row + i) * cast.columns + column, scaled);
    }
    forget(held);
    UNROLL for (int j = 0; j < 8 * TURNED; ++j) {
        UNROLL for (int i = 0; i < 8; ++i) scaled[i] = __fmul_rn(value_at(held[i], j), by_column[j]);
        store_codes<MAY_BE_INFINITE>(cast.turned_data + (column + j) * cast.rows + row, scaled);
    }
}

extern "C" __global__ __launch_bounds__(256, INPUT == 2 ? 2 : 3) void quantise_tile(const __grid_constant__ Cast cast) {
    // Index 0 is for rows and 1 for columns. The padding spreads a warp's writes over the banks.
    __shared__ __align__(16) float partial[2][16][132], scales[2][128];
    __shared__ float warp_amax[4];
    const u32 tiles_down = (cast.rows + 127) / 128, tiles_across = (cast.columns + 127) / 128;
    const u32 down = blockIdx.x / tiles_across, across = blockIdx.x % tiles_across;
    // A warp covers 32 rows and 64 columns, so that it writes whole sectors in both orientations.
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, y = warp / 2 * 4 + lane / 8, x = warp % 2 * 8 + lane % 8;
    const u64 row = down * 128 + 8 * y, column = across * 128 + 8 * x;
    const bool inside = row < cast.rows && column < cast.columns;
    wait_for_earlier_kernels();

    u32 held[8][WORDS] = {};
    if (inside) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const uint4* from = (const uint4*)(cast.x + (row + i) * cast.pitch + column * INPUT_BYTES);
            UNROLL for (int j = 0; j < WORDS / 4; ++j) {
                const uint4 words = from[j];
                u32* to = held[i] + 4 * j;
                to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
            }
        }
    }
    constexpr bool BY_COLUMN = TURNED && !SQUARE;
    float row_amax[8] = {}, column_amax[8] = {};
    UNROLL for (int i = 0; i < 64; ++i) {
        const float magnitude = fabsf(value_at(held[i / 8], i % 8));
        row_amax[i / 8] = larger(row_amax[i / 8], magnitude);
        if (BY_COLUMN) column_amax[i % 8] = larger(column_amax[i % 8], magnitude);
    }
    UNROLL for (int i = 0; i < 8; ++i) {
        partial[0][x][8 * y + i] = row_amax[i];
        if (BY_COLUMN) partial[1][y][8 * x + i] = column_amax[i];
    }
    __syncthreads();

    // The first 128 threads each finish a row's scale, and the rest a column's.
    const u32 side = threadIdx.x / 128, line = threadIdx.x % 128;
    float amax = 0;
    if (side == 0 || BY_COLUMN) {
        UNROLL for (int i = 0; i < 16; ++i) amax = larger(amax, partial[side][i][line]);
    }
    if (SQUARE) {
        UNROLL for (int apart = 16; apart; apart /= 2) amax = larger(amax, __shfl_xor_sync(~0u, amax, apart));
        if (side == 0 && lane == 0) warp_amax[warp] = amax;
        __syncthreads();
        amax = larger(larger(warp_amax[0], warp_amax[1]), larger(warp_amax[2], warp_amax[3]));
    }
    if (side == 0 || TURNED) {
        const float scale = scales[side][line] = scale_for(amax, cast);
        const u32 block = side ? across : down, k_block = side ? down : across;
        const u32 lines = side ? cast.columns : cast.rows, blocks = side ? tiles_across : tiles_down;
        const u64 at = SQUARE ? (u64)k_block * blocks + block : (u64)k_block * lines + block * 128 + line;
        if (SQUARE ? line == 0 : block * 128 + line < lines) (side ? cast.turned_descale : cast.descale)[at] = __frcp_rn(scale);
    }
    const bool may_be_infinite = __syncthreads_or(!is_finite(amax));
    if (!inside) return;
    if (may_be_infinite) store_all<true>(cast, held, row, column, scales[0] + 8 * y, scales[1] + 8 * x);
    else store_all<false>(cast, held, row, column, scales[0] + 8 * y, scales[1] + 8 * x);
}
