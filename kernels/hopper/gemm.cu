// c = (a * a_descale) (b * b_descale)^T for FP8 a and b, summed in FP32 and rounded once to BF16.
//
// The tensor cores sum a 64 x 128 part over SPAN stages in their narrow accumulator. The warpgroup then scales that and
// adds it to FP32 totals ("promotes" it), while the other warpgroup keeps the tensor cores busy. Whatever lies between
// one warpgroup's wait and its next `wgmma` can idle them, so all but the promotion itself is kept out of that gap.

#include "ptx.cuh"
#include "layout.cuh"
#include "groups.cuh"
#include "walk.cuh"
#include "copies.cuh"
#include "output.cuh"

// Two parts in a row fall into step by themselves. Elsewhere strict turns are worth their barrier.
constexpr bool TAKE_TURNS = !PERSISTENT || SPAN > 1;

// With a descale for each column, two parts need every register that the other warps can spare.
constexpr bool SHORT_OF_REGISTERS = COLUMN_SCALES && PERSISTENT;
constexpr int MATH_REGISTERS = SHORT_OF_REGISTERS ? 240 : 232;
constexpr int COPY_REGISTERS = 504 - 2 * MATH_REGISTERS;

// One thread of a warpgroup that multiplies. Of each part it holds rows lane / 4 and 8 more in its warp's 16,
// and 2 neighbouring columns in every 8.
struct Multiplier {
    const Problem& p;
    const u32 base, warp, lane, group;
    u32 row_descales, column_descales, empties;  // addresses for stage 0; `empties` may be 0 in the lanes that never release
    float part[64], total[PARTS * 64];
    float row_descale[GROUP_ROWS / 32], column_descale[COLUMN_SCALES ? 32 : TILE_N / 128];

    DEVICE void await(Ring ring) const { wait(base + FULL + 8 * ring.stage, ring.parity); }

    DEVICE void release(u32 stage) const {
        if (SHORT_OF_REGISTERS ? empties : lane < CLUSTER) arrive_in_cluster(empties + 8 * stage);
    }

    DEVICE void await_turn() const {
        if (TAKE_TURNS) sync_threads(TURN + group, MATH_THREADS);
    }

    DEVICE void pass_turn() const {
        if (TAKE_TURNS) signal_threads(TURN + 1 - group, MATH_THREADS);
    }

    // All but those of single columns.
    DEVICE void read_descales(u32 stage) {
        const u32 rows = row_descales + stage * DESCALE_BYTES, columns = base + DESCALES + stage * DESCALE_BYTES + 4 * TILE_M;
        UNROLL for (int i = 0; i < GROUP_ROWS / 32; ++i) row_descale[i] = read1(rows + 4 * (i / 2 * 64 + i % 2 * 8));
        if (!COLUMN_SCALES && TILE_N == 256) read2(column_descale, columns);
        else if (!COLUMN_SCALES) column_descale[0] = read1(columns);
        __syncwarp();  // keeps the reads ahead of the products that hide them
    }

    // Those that sums FROM to TO of a part need.
    template <int FROM, int TO> DEVICE void read_column_descales(u32 stage) {
        UNROLL for (int i = FROM / 4; i < TO / 4 * COLUMN_SCALES; ++i)
            read2(column_descale + 2 * i, column_descales + stage * DESCALE_BYTES + 32 * i);
    }

    // Starts the products of one part. Its first stage has landed.
    DEVICE void start(int which, Ring ring) {
        const u32 origin = (base & 0x3FFFF) / 16;
        const u32 a = origin + (first_row(group) + (GROUP_ROWS == 128 ? 64 * which : 0)) * 8;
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
            if (step == (HALVES == 2 ? 0 : SPAN - 1)) pass_turn();
            if (step && which == PARTS - 1) mma_wait<1>(), release(previous);
            previous = ring.stage;
        }
    }

    // The descales are multiplied first, so a huge one and a tiny one cannot overflow on the way.
    template <int FROM, int TO> DEVICE void promote_some(int which, bool reload, u32 next_stage) {
        float descale[TO], *sums = total + 64 * which;
        UNROLL for (int i = FROM; i < TO; ++i) {
            const float row = row_descale[(GROUP_ROWS == 128 ? 2 * which : 0) + i / 2 % 2];
            descale[i] = row * column_descale[COLUMN_SCALES ? i / 4 * 2 + i % 2 : TILE_N == 256 ? which : 0];
        }
        if (FROM) keep_instruction_order();
        UNROLL for (int i = FROM; i < TO; ++i) sums[i] = fmaf(descale[i], part[i], sums[i]);
        if (reload) read_column_descales<FROM, TO>(next_stage);
        if constexpr (TO < 64) promote_some<TO, 2 * TO>(which, reload, next_stage);
    }

    // With a descale for each column no register is free, and one at a time each sum would wait for its descale. So they
    // go in batches that double, each in the registers of the part that the ones before have freed.
    DEVICE void promote(int which, bool reload, u32 next_stage) {
        pin<64>(part);
        promote_some<0, COLUMN_SCALES ? 8 : 64>(which, reload, next_stage);
        pin<64>(total + 64 * which);
        if (!COLUMN_SCALES) keep_instruction_order();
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
            promote(which, last && more, next.stage);
        }
        if (more) start(0, next);
        ring = next;
        return last_stage;
    }

    DEVICE void clear() {
        UNROLL for (int i = 0; i < PARTS * 64; ++i) total[i] = 0;
    }

    DEVICE void run() {
        row_descales = settled(base + DESCALES + 4 * (first_row(group) + warp % 4 * 16 + lane / 4));
        if (COLUMN_SCALES) column_descales = settled(base + DESCALES + 4 * TILE_M + lane % 4 * 8);
        empties = settled(SHORT_OF_REGISTERS && lane >= CLUSTER ? 0 : in_block(base + EMPTY, lane % CLUSTER));
        Work only;
        if (!PERSISTENT) Walk{}.next(p, only);
        const int spans = own_steps(p, lane) / (SPAN * TEAMS);
        if (GROUPING == BY_ROWS && spans == 0) return;
        const Trade trade{p, blockIdx.x * MATH_WARPS + warp, lane};
        const bool alone = HALVES == 2 && trade.announce();
        if (group == 1) pass_turn();
        clear();

        // One loop over all tiles' spans: a tile is handed over while the next one's first products run.
        Ring ring{TEAMS == 2 ? group * SPAN : 0};
        u32 tile = first_tile();
        await(ring);
        read_column_descales<0, 64>(ring.stage);
        start(0, ring);
        NO_UNROLL for (int count = spans - 1, left = steps_of(p, tile) / SPAN; count > 0; --count) {
            const bool tile_ends = PERSISTENT && --left == 0;
            const u32 last_stage = finish(ring, tile_ends, true);
            if (__builtin_expect(tile_ends, 0)) {
                hand_over_tile(total, base, last_stage, warp, lane);
                clear();
                left = steps_of(p, tile += clusters()) / SPAN;
            }
        }
        const u32 last_stage = finish(ring, true, false);

        if (group == 0) await_turn();
        if constexpr (PERSISTENT) hand_over_tile(total, base, last_stage, warp, lane);
        else join_and_store(p, only, trade, alone, total, base, warp, lane);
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
            barrier_init(base + EMPTY + 8 * stage, MATH_WARPS / TEAMS * CLUSTER);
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
        if (warp < MATH_WARPS + LOADERS) load_stages(p, base, warp - MATH_WARPS, lane);
        else if (PERSISTENT && warp == MATH_WARPS + 3) store_tiles(p, base, lane);
        __syncwarp();
    }
    // No block may leave while the other can still reach into its shared memory.
    cluster_arrive();
    cluster_wait();
}
