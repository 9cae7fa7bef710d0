// What the quantisers share: scales and casts as kernels/scales.py and kernels/formats.py define them, for a thread that
// holds 8 x 8 values, so that a transposition happens in its registers. Include ptx.cuh first, and define:
//   INPUT    0 for BF16, 1 for FP16, 2 for FP32
//   FORMAT   "e4m3" or "e5m2"; KEEPS_INFINITY for the second
//   POW2     whether scales are rounded down to powers of two

constexpr int INPUT_BYTES = INPUT == 2 ? 4 : 2, WORDS = 2 * INPUT_BYTES;
constexpr u32 EXPONENT_BITS = 0x7F800000, LARGEST_FLOAT_BITS = 0x7F7FFFFF;

// Unlike fmaxf, this keeps NaN.
DEVICE float larger(float x, float y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}

DEVICE float largest_in_warp(float x) {
    UNROLL for (int apart = 16; apart; apart /= 2) x = larger(x, __shfl_xor_sync(~0u, x, apart));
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

// A word of the input's type, rounded to nearest. In FP32 it holds the first value only.
DEVICE u32 packed(float first, float second) {
    u32 word = __float_as_uint(first);
    if (INPUT == 0) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    if (INPUT == 1) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
}

DEVICE void load_row(u32* to, const unsigned char* from) {
    UNROLL for (int j = 0; j < WORDS; j += 4) {
        const uint4 words = *(const uint4*)(from + 4 * j);
        to[j] = words.x, to[j + 1] = words.y, to[j + 2] = words.z, to[j + 3] = words.w;
    }
}

DEVICE void load_floats(float* to, const float* from) {
    UNROLL for (int j = 0; j < 8; j += 4) {
        const float4 values = *(const float4*)(from + j);
        to[j] = values.x, to[j + 1] = values.y, to[j + 2] = values.z, to[j + 3] = values.w;
    }
}

// Makes the compiler unpack the values again for each pass: kept as floats, they would halve the blocks in flight.
DEVICE void forget(u32 (&held)[8][WORDS]) {
    UNROLL for (int i = 0; i < 8 * WORDS; ++i) asm volatile("" : "+r"(held[i / WORDS][i % WORDS]));
}

DEVICE bool is_finite(float x) { return fabsf(x) < __uint_as_float(EXPONENT_BITS); }

DEVICE float scale_for(float amax, float largest, float amax_floor) {
    amax = larger(amax, amax_floor);
    const u32 bits = min(__float_as_uint(__fdiv_rn(largest, amax)), LARGEST_FLOAT_BITS);
    return amax > 0 && is_finite(amax) ? __uint_as_float(POW2 ? bits & EXPONENT_BITS : bits) : 1.0f;
}

// Eight codes. The hardware saturates infinity, which is right only for a product that overflowed. One more than the
// largest code is NaN in E4M3 and infinity in E5M2.
template <bool MAY_BE_INFINITE> DEVICE void store_codes(unsigned char* to, const float* values, float scale) {
    u32 codes[2];
    UNROLL for (int i = 0; i < 2; ++i) {
        const float* x = values + 4 * i;
        asm("{.reg .b16 low, high; cvt.rn.satfinite." FORMAT "x2.f32 low, %2, %1;"
            "cvt.rn.satfinite." FORMAT "x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
            : "=r"(codes[i])
            : "f"(__fmul_rn(x[0], scale)), "f"(__fmul_rn(x[1], scale)), "f"(__fmul_rn(x[2], scale)), "f"(__fmul_rn(x[3], scale)));
        UNROLL for (int j = 0; j < 4 * MAY_BE_INFINITE; ++j) {
            if (fabsf(x[j]) != __uint_as_float(EXPONENT_BITS)) continue;
            codes[i] += 1u << 8 * j;
            if (!KEEPS_INFINITY) codes[i] &= ~(0x80u << 8 * j);
        }
    }
    *(uint2*)to = make_uint2(codes[0], codes[1]);
}

// The held values' eight rows, or with TURN their eight columns, each at its own scale and `pitch` bytes apart.
template <bool MAY_BE_INFINITE, bool TURN>
DEVICE void store_lines(unsigned char* to, u64 pitch, u32 (&held)[8][WORDS], const float* scales) {
    float values[8];
    forget(held);
    UNROLL for (int i = 0; i < 8; ++i) {
        UNROLL for (int j = 0; j < 8; ++j) values[j] = TURN ? value_at(held[j], i) : value_at(held[i], j);
        store_codes<MAY_BE_INFINITE>(to + i * pitch, values, scales[i]);
    }
}
