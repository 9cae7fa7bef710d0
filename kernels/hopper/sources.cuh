// What a quantiser casts: its input itself, or values that it makes on the way, which then never reach memory in BF16.
// Include tile.cuh first, and define SOURCE as one of these. kernels/sliced.py defines them in torch.
constexpr int ITSELF = 0, SWIGLU = 1, SWIGLU_GRADIENT = 2, GATHERED = 3, WEIGHTED = 4;

DEVICE float sigmoid(float x) { return __fdividef(1, __fadd_rn(1, __expf(-x))); }

// Eight gates become SwiGLU's results, or they and the up projections become their gradients. Values are computed in
// FP32 and rounded once. Every rounding is spelled out, so that each kernel that includes this gives the same bits.
DEVICE void apply_swiglu(u32* gates, u32* ups, const u32* gradients) {
    UNROLL for (int word = 0; word < 4; ++word) {
        float first[2], second[2];
        UNROLL for (int j = 0; j < 2; ++j) {
            const float gate = value_at(gates, 2 * word + j), up = value_at(ups, 2 * word + j);
            const float gradient = value_at(gradients, 2 * word + j), s = sigmoid(gate), silu = __fmul_rn(gate, s);
            const float slope = fmaf(silu, __fsub_rn(1, s), s);
            first[j] = SOURCE == SWIGLU ? __fmul_rn(silu, up) : __fmul_rn(__fmul_rn(gradient, up), slope);
            second[j] = __fmul_rn(gradient, silu);
        }
        gates[word] = packed(first[0], first[1]), ups[word] = packed(second[0], second[1]);
    }
}
