// `DelayedScales.push` of kernels/delayed.py as one launch, with a block for each role of each layer.

#include "ptx.cuh"
#include "tile.cuh"

struct Push {
    const float* amaxes;  // three a layer
    u32 length;
    float amax_floor, largest[2];  // of the forward format and of the gradient's, less the margin
    struct {
        float *history, *scale;
    } layers[64];
};

extern "C" __global__ __launch_bounds__(256) void push_amaxes(const __grid_constant__ Push push) {
    __shared__ float by_warp[8];
    const u32 role = blockIdx.x, layer = blockIdx.y;
    float *history = push.layers[layer].history + role * push.length, *scale = push.layers[layer].scale + role;
    wait_for_earlier_kernels();
    float amax = 0;
    for (u32 start = 0; start < push.length; start += 256) {
        const u32 at = start + threadIdx.x;
        const float next = at + 1 < push.length ? history[at + 1] : push.amaxes[3 * layer + role];
        __syncthreads();
        if (at < push.length) history[at] = next;
        amax = larger(amax, next);
    }
    amax = largest_in_warp(amax);
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = amax;
    __syncthreads();
    UNROLL for (int i = 0; i < 8; ++i) amax = larger(amax, by_warp[i]);
    if (threadIdx.x == 0 && amax > 0 && is_finite(amax)) *scale = scale_for(amax, push.largest[role / 2], push.amax_floor);
}
