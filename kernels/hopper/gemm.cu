// c = (a * a_descale) (b * b_descale)^T for FP8 a and b, summed in FP32 and rounded once to BF16.
//
// The tensor cores sum a 64 x 128 part over SPAN stages in their narrow accumulator. The warpgroup then scales that and
// adds it to FP32 totals ("promotes" it), while the other warpgroup keeps the tensor cores busy. Whatever lies between
// one warpgroup's wait and its next `wgmma` can idle them, so all but the promotion itself is kept out of that gap.

#include "ptx.cuh"
#include "layout.cuh"
#include "copies.cuh"

// Strict turns pay when promotion takes about as long as the other warpgroup's products.
constexpr bool TAKE_TURNS = COLUMN_SCALES || !PERSISTENT || SPAN > 1;

// With a descale for each column, two parts need every register that the other warps can spare.
constexpr int MATH_REGISTERS = COLUMN_SCALES && PERSISTENT ? 240 : 232;
constexpr int COPY_REGISTERS = 504 - 2 * MATH_REGISTERS;

// One thread of a warpgroup that multiplies. Of each part it holds rows lane / 4 and 8 more in its warp's 16,
// and 2 neighbouring columns in every 8.
struct Multiplier {
    const Problem& p;
    const u32 base, warp, lane, group;
    u32 row_descales, empties;  // addresses for stage 0
    float part[64], total[PARTS * 64];
    float row_descale[GROUP_ROWS / 32], column_descale[COLUMN_SCALES ? 32 : TILE_N / 128];

    DEVICE u32 first_row() const { return TEAMS == 2 ? 0 : group * GROUP_ROWS; }
    DEVICE void await(Ring ring) const { wait(base + FULL + 8 * ring.stage, ring.parity); }

    DEVICE void release(u32 stage) const {
        if (lane >= SHARERS) return;
        if (SHARERS == 1) arrive(base + EMPTY + 8 * stage);
        else arrive_in_cluster(empties + 8 * stage);
    }

    DEVICE void await_turn() const {
        if (TAKE_TURNS) sync_threads(TURN + group, MATH_THREADS);
    }

    DEVICE void pass_turn() const {
        if (TAKE_TURNS) signal_threads(TURN + 1 - group, MATH_THREADS);
    }

    DEVICE void read_descales(u32 stage) {
        const u32 rows = row_descales + stage * DESCALE_BYTES, columns = base + DESCALES + stage * DESCALE_BYTES + 4 * TILE_M;
        UNROLL for (int i = 0; i < GROUP_ROWS / 32; ++i) row_descale[i] = read1(rows + 4 * (i / 2 * 64 + i % 2 * 8));
        if (COLUMN_SCALES) {
            UNROLL for (int i = 0; i < 16; ++i) read2(column_descale + 2 * i, columns + 32 * i + lane % 4 * 8);
        } else if (TILE_N == 256) {
            read2(column_descale, columns);
        } else {
            column_descale[0] = read1(columns);
        }
        __syncwarp();  // keeps the reads ahead of the products that hide them
    }

    // Starts the products of one part. Its first stage has landed.
    DEVICE void start(int which, Ring ring) {
        const u32 origin = (base & 0x3FFFF) / 16;
        const u32 a = origin + (first_row() + (GROUP_ROWS == 128 ? 64 * which : 0)) * 8;
        const u32 b = origin + A_BYTES / 16 + (TILE_N == 256 ? 128 * which : 0) * 8;
        u32 previous;
        await_turn();
        UNROLL for (int step = 0; step < SPAN; ++step, ring.advance()) {
            if (which == 0 && step) await(ring);
            const u32 stage = ring.stage * (STAGE_BYTES / 16);
            mma_begin();
            UNROLL for (int k = 0; k < 4; ++k) {
                mma(part, operand_at(a + stage + 2 * k), operand_at(b + stage + 2 * k), step || k);
                if (which == 0 && step == 0 && k == 0) read_descales(ring.stage);
            }
            mma_commit();
            // Where both warpgroups read a long span, the second must start before the first runs out of stages.
            if (step == (PAIR_K == 2 ? 0 : SPAN - 1)) pass_turn();
            if (step && which == PARTS - 1) mma_wait<1>(), release(previous);
            previous = ring.stage;
        }
    }

    // The descales are multiplied first, so a huge one and a tiny one cannot overflow on the way.
    DEVICE void promote(int which) {
        float* sums = total + 64 * which;
        pin<64>(part);
        UNROLL for (int i = 0; i < 64; ++i) {
            const float row = row_descale[(GROUP_ROWS == 128 ? 2 * which : 0) + i / 2 % 2];
            const float column = column_descale[COLUMN_SCALES ? i / 4 * 2 + i % 2 : TILE_N == 256 ? which : 0];
            sums[i] = fmaf(row * column, part[i], sums[i]);
        }
        pin<64>(sums);
        keep_instruction_order();
    }

    // Finishes a span whose first part has been started, starts the next if there is `more`, and returns its last stage.
    DEVICE u32 finish(Ring& ring, bool keep_last_stage, bool more) {
        Ring next = ring;
        UNROLL for (int step = 1; step < SPAN; ++step) next.advance();
        const u32 last_stage = next.stage;
        next.advance(TEAMS == 2 ? SPAN + 1 : 1);
        UNROLL for (int which = 0; which < PARTS; ++which) {
            const bool last = which == PARTS - 1;
            if (which) start(which, ring);
            if (last && more) await(next);
            mma_wait<0>();
            if (last && !keep_last_stage) release(last_stage);
            promote(which);
        }
        if (more) start(0, next);
        ring = next;
        return last_stage;
    }

    // 32 sums a thread as the warp's 16 swizzled rows of 64 BF16 values.
    DEVICE void write_rows(u32 to, const float* sums) const {
        UNROLL for (int i = 0; i < 4; ++i)
            write_fragment(to + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16, sums + 8 * i);
    }

    DEVICE void hand_over_tile(u32 last_stage) {
        sync_threads(OUTPUT_FREE, MATH_THREADS + 32);
        UNROLL for (int i = 0; i < BOXES / 2; ++i)
            write_rows(base + box_offset(last_stage, 2 * i) + group * BOX_BYTES + warp % 4 * 2048, total + 32 * i);
        publish_to_copy_engine();
        signal_threads(OUTPUT_READY, MATH_THREADS + 32);
    }

    // Two warps hold partial sums of the same 16 rows. Each gives the other 64 columns, and adds up and stores the rest.
    DEVICE void join_and_store(Corner at) {
        const u32 side = TEAMS == 2 ? group : rank();
        const u32 inbox = base + (TEAMS == 2 ? 0 : p.steps % STAGES * STAGE_BYTES) + warp * 4096;
        float kept[32], traded[32];
        UNROLL for (int i = 0; i < 32; ++i) {
            kept[i] = side ? total[32 + i] : total[i];
            traded[i] = side ? total[i] : total[32 + i];
        }
        if (TEAMS == 2) {
            sync_threads(OUTPUT_FREE, MATH_THREADS);
            UNROLL for (int i = 0; i < 8; ++i) write4(base + (warp ^ 4) * 4096 + 512 * i + 16 * lane, traded + 4 * i);
            sync_threads(OUTPUT_READY, MATH_THREADS);
        } else {
            const u32 to = in_block(inbox + 16 * lane, 1 - side), received = base + RECEIVED + 8 * group;
            cluster_wait();
            UNROLL for (int i = 0; i < 8; ++i) send4(to + 512 * i, traded + 4 * i, in_block(received, 1 - side));
            wait(received, 0);
            cluster_arrive();
        }
        UNROLL for (int i = 0; i < 8; ++i) read4(traded + 4 * i, inbox + 512 * i + 16 * lane);
        UNROLL for (int i = 0; i < 32; ++i) kept[i] += traded[i];
        __syncwarp();
        write_rows(inbox, kept);
        publish_to_copy_engine();
        __syncwarp();
        if (elect_one()) {
            store_box(p.c, at.column + 64 * side, at.row + first_row() + warp % 4 * 16, inbox);
            wait_for_stores();
        }
        __syncwarp();
    }

    DEVICE void clear() {
        UNROLL for (int i = 0; i < PARTS * 64; ++i) total[i] = 0;
    }

    DEVICE void run() {
        row_descales = settled(base + DESCALES + 4 * (first_row() + warp % 4 * 16 + lane / 4));
        empties = settled(in_block(base + EMPTY, lane % CLUSTER));
        const Corner only = PERSISTENT ? Corner{} : corner_of(p, first_tile());
        const u32 clusters = gridDim.x / CLUSTER;
        const int tiles = PERSISTENT ? (p.tiles_m * p.tiles_n - first_tile() + clusters - 1) / clusters : 1;
        const int spans = p.steps / (SPAN * TEAMS);
        if (PAIR_K == 2) cluster_arrive();
        if (group == 1) pass_turn();
        clear();

        // One loop over all tiles' spans: a tile is handed over while the next one's first products run.
        Ring ring{TEAMS == 2 ? group * SPAN : 0};
        await(ring);
        start(0, ring);
        NO_UNROLL for (int count = tiles * spans - 1, left = spans; count > 0; --count) {
            const bool tile_ends = PERSISTENT && --left == 0;
            const u32 last_stage = finish(ring, tile_ends, true);
            if (__builtin_expect(tile_ends, 0)) hand_over_tile(last_stage), clear(), left = spans;
        }
        const u32 last_stage = finish(ring, true, false);

        if (group == 0) await_turn();
        if (PAIR_K == 1) cluster_arrive();
        if constexpr (PERSISTENT) hand_over_tile(last_stage);
        else join_and_store(only);
    }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
void block_scaled_gemm(const __grid_constant__ Problem p) {
    extern __shared__ __align__(1024) unsigned char shared[];
    const u32 base = (u32)__cvta_generic_to_shared(shared);
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

    if (warp == MATH_WARPS && elect_one()) prefetch_map(p.a), prefetch_map(p.b), prefetch_map(p.c);
    if (warp == 0 && elect_one()) {
        UNROLL for (int stage = 0; stage < STAGES; ++stage) {
            barrier_init(base + FULL + 8 * stage, FULL_ARRIVALS);
            barrier_init(base + EMPTY + 8 * stage, MATH_WARPS / TEAMS * SHARERS);
        }
        UNROLL for (int group = 0; group < 2 * (PAIR_K - 1); ++group) {
            barrier_init(base + RECEIVED + 8 * group, 1);
            arrive_expecting(base + RECEIVED + 8 * group, 4 * 4096);
        }
        publish_barriers();
    }
    __syncwarp();
    cluster_arrive();
    __syncthreads();
    cluster_wait();
    let_later_kernels_start();

    if (warp < MATH_WARPS) {
        grow_registers<MATH_REGISTERS>();
        Multiplier{p, base, warp, lane, warp / 4}.run();
    } else {
        shrink_registers<COPY_REGISTERS>();
        const u32 role = warp - MATH_WARPS;
        if (role < OPERAND_WARPS) load_operands(p, base, OPERAND_WARPS == 1 ? 0 : role);
        else if (role < OPERAND_WARPS + DESCALE_WARPS) load_descales(p, base, role - OPERAND_WARPS, lane);
        else if constexpr (PERSISTENT) store_tiles(p, base);
        __syncwarp();
        // With K split, this round of the cluster's barrier says that both inboxes are free.
        if (PAIR_K == 2) cluster_arrive(), cluster_wait();
        cluster_arrive();
    }
    // No block may leave while the other can still reach into its shared memory.
    cluster_wait();
}
