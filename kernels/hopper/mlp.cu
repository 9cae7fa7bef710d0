// The steps of an MLP or a mixture of experts that are neither casts nor products, over contiguous BF16 rows.
// A thread takes eight neighbouring values. No sum is atomic, so results repeat bit for bit.
//
// mlp.py defines what tile.cuh and sources.cuh need. SOURCE picks SwiGLU or its gradient, and WEIGHTED or GATHERED sums.

#include "ptx.cuh"
#include "tile.cuh"
#include "sources.cuh"

struct Step {
    const unsigned char* x;
    const void* extra;           // the gradient of the result, or the routes' weights
    const long long* positions;  // of each route, its row of x
    unsigned char* output;
    u32 count, width, top_k;     // `count` is of SwiGLU's rows, or of tokens
};

DEVICE u64 thread_in_grid() { return blockIdx.x * 256ull + threadIdx.x; }
DEVICE void store_words(unsigned char* to, const u32* words) { *(uint4*)to = make_uint4(words[0], words[1], words[2], words[3]); }

// x is the gate and then the up projection, each `width` wide.
extern "C" __global__ __launch_bounds__(256) void swiglu(const __grid_constant__ Step step) {
    const u64 at = 8 * thread_in_grid(), row = at / step.width, gate = 2 * (at + row * step.width), up = gate + 2 * step.width;
    wait_for_earlier_kernels();
    if (row >= step.count) return;
    u32 gates[4], ups[4], gradients[4] = {};
    load_row(gates, step.x + gate), load_row(ups, step.x + up);
    if (SOURCE == SWIGLU_GRADIENT) load_row(gradients, (const unsigned char*)step.extra + 2 * at);
    apply_swiglu(gates, ups, gradients);
    store_words(step.output + (SOURCE == SWIGLU_GRADIENT ? gate : 2 * at), gates);
    if (SOURCE == SWIGLU_GRADIENT) store_words(step.output + up, ups);
}

// Each token's rows, added in FP32 in the order of its choices. WEIGHTED sums stay FP32, and plain ones become BF16.
extern "C" __global__ __launch_bounds__(256) void sum_routes(const __grid_constant__ Step step) {
    const u64 at = 8 * thread_in_grid(), token = at / step.width, column = at % step.width;
    wait_for_earlier_kernels();
    if (token >= step.count) return;
    float sums[8] = {};
    _Pragma("unroll 4") for (u32 choice = 0; choice < step.top_k; ++choice) {
        const u64 route = token * step.top_k + choice;
        const float weight = SOURCE == WEIGHTED ? ((const float*)step.extra)[route] : 1;
        u32 row[4];
        load_row(row, step.x + 2 * (step.positions[route] * step.width + column));
        UNROLL for (int i = 0; i < 8; ++i) sums[i] = fmaf(weight, value_at(row, i), sums[i]);
    }
    u32 words[8];
    UNROLL for (int i = 0; i < 8; ++i) words[i] = SOURCE == WEIGHTED ? __float_as_uint(sums[i]) : packed(sums[i % 4 * 2], sums[i % 4 * 2 + 1]);
    store_words(step.output + (SOURCE == WEIGHTED ? 4 : 2) * at, words);
    if (SOURCE == WEIGHTED) store_words(step.output + 4 * at + 16, words + 4);
}

// The gradient of each route's weight: its row times its token's FP32 gradient. A warp takes one route.
extern "C" __global__ __launch_bounds__(256) void dot_routes(const __grid_constant__ Step step) {
    const u64 route = thread_in_grid() / 32, token = route / step.top_k;
    wait_for_earlier_kernels();
    if (token >= step.count) return;
    const unsigned char* from = step.x + 2 * step.positions[route] * step.width;
    const float* gradients = (const float*)step.extra + token * step.width;
    float sum = 0;
    _Pragma("unroll 4") for (u32 column = threadIdx.x % 32 * 8; column < step.width; column += 256) {
        u32 row[4];
        float gradient[8];
        load_row(row, from + 2 * column), load_floats(gradient, gradients + column);
        UNROLL for (int i = 0; i < 8; ++i) sum = fmaf(gradient[i], value_at(row, i), sum);
    }
    UNROLL for (int apart = 16; apart; apart /= 2) sum += __shfl_xor_sync(~0u, sum, apart);
    if (threadIdx.x % 32 == 0) ((float*)step.output)[route] = sum;
}
