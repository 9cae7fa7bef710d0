// Rotary embedding of BF16 queries and keys, packed with the values. A thread takes eight neighbouring values.
//
// rotary.py defines what tile.cuh needs.

#include "ptx.cuh"
#include "tile.cuh"

struct Turn {
    const unsigned char* parts[3];  // queries, keys and values, each [tokens, width]
    const float* rotation;          // [length, head_width / 2, cosine and sine]
    unsigned char* output;          // [tokens, 3, width]
    u32 tokens, length, width, head_width;
    u32 pitch;                      // values from one token of a part to the next
    float direction;                // -1 turns back, which gives the gradient
};

extern "C" __global__ __launch_bounds__(256) void rotate(const __grid_constant__ Turn turn) {
    const u32 token = blockIdx.x, part = blockIdx.y;
    wait_for_earlier_kernels();
    const unsigned char* from = turn.parts[part] + 2ull * token * turn.pitch;
    unsigned char* to = turn.output + 2ull * (3ull * token + part) * turn.width;
    const float* angles = turn.rotation + (u64)(token % turn.length) * turn.head_width;
    for (u32 column = 8 * threadIdx.x; column < turn.width; column += 8 * blockDim.x) {
        u32 pairs[4];
        load_row(pairs, from + 2 * column);
        if (part < 2) {
            float by[8];
            load_floats(by, angles + column % turn.head_width);
            UNROLL for (int i = 0; i < 4; ++i) {
                const float real = value_at(pairs, 2 * i), imaginary = value_at(pairs, 2 * i + 1);
                const float cosine = by[2 * i], sine = turn.direction * by[2 * i + 1];
                pairs[i] = packed(real * cosine - imaginary * sine, real * sine + imaginary * cosine);
            }
        }
        *(uint4*)(to + 2 * column) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
}
