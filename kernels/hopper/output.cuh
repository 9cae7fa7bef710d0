// How FP32 totals become rows of c.

// 32 sums a thread as the warp's 16 swizzled rows of 64 BF16 values.
DEVICE void write_rows(u32 to, const float* sums, u32 lane) {
    UNROLL for (int i = 0; i < 4; ++i) write_fragment(to + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16, sums + 8 * i);
}

// ---- Persistent blocks: the warps that multiply hand each tile to one that stores ----

DEVICE void hand_over_tile(const float* total, u32 base, u32 last_stage, u32 warp, u32 lane) {
    sync_threads(OUTPUT_FREE, MATH_THREADS + 32);
    UNROLL for (int i = 0; i < BOXES / 2; ++i)
        write_rows(base + box_offset(last_stage, 2 * i) + warp / 4 * BOX_BYTES + warp % 4 * 2048, total + 32 * i, lane);
    publish_to_copy_engine();
    signal_threads(OUTPUT_READY, MATH_THREADS + 32);
}

// All blocks finish their tiles together. Stored at once, the burst starves the next tiles' loads.
constexpr u32 CYCLES_BETWEEN_SPARE_BOXES = 800;

// The warpgroups' boxes alternate.
DEVICE int box_row(int box) { return box % 2 * GROUP_ROWS + box / 2 / (TILE_N / 64) * 64; }
DEVICE int box_column(int box) { return box / 2 % (TILE_N / 64) * 64; }

// The copy engine stops at the matrix's edge but not at a group's, so a warp copies the boxes that cross one.
DEVICE void store_cut_boxes(const Problem& p, const Work& work, u32 base, u32 last_stage, u32 lane) {
    NO_UNROLL for (int box = 0; box < BOXES; ++box) {
        const int rows = work.output_rows - box_row(box), column = work.column + box_column(box) + lane % 8 * 8;
        if (rows >= 64 || column >= p.n) continue;
        NO_UNROLL for (int row = lane / 8; row < rows; row += 4) {
            float words[4];
            read4(words, base + box_offset(last_stage, box) + row * 128 + (lane % 8 ^ row % 8) * 16);
            const u64 at = (u64)(work.output_row + box_row(box) + row) * p.n + column;
            *(float4*)(p.output + 2 * at) = make_float4(words[0], words[1], words[2], words[3]);
        }
    }
    __syncwarp();
}

// Sends a persistent block's finished tiles to memory while its warpgroups go on with the next.
DEVICE void store_tiles(const Problem& p, u32 base, u32 lane) {
    u32 last_stage = STAGES - 1;
    Walk walk;
    Work work;
    for (int left = own_tiles(p, lane); left > 0; --left) {
        walk.next(p, work);
        last_stage = (last_stage + work.steps) % STAGES;
        signal_threads(OUTPUT_FREE, MATH_THREADS + 32);
        sync_threads(OUTPUT_READY, MATH_THREADS + 32);
        if (GROUPING != DENSE && work.output_rows < TILE_M) store_cut_boxes(p, work, base, last_stage, lane);
        if (elect_one()) {
            UNROLL for (int box = 0; box < BOXES; ++box) {
                if (left > 1 && box >= BORROWED_BOXES) {
                    const u32 start = cycles();
                    wait_for_stores();
                    if (box == BORROWED_BOXES) {
                        UNROLL for (int sharer = 0; sharer < CLUSTER; ++sharer)
                            arrive_in_cluster<MATH_WARPS>(in_block(base + EMPTY + 8 * last_stage, sharer));
                    }
                    const u32 since = box == BORROWED_BOXES ? cycles() : start;
                    while (cycles() - since < CYCLES_BETWEEN_SPARE_BOXES) __nanosleep(100);
                }
                if (GROUPING == DENSE || box_row(box) + 64 <= work.output_rows)
                    store_box(p.c, work.column + box_column(box), work.output_row + box_row(box), base + box_offset(last_stage, box));
            }
            wait_for_stores();
        }
        __syncwarp();
    }
}

// ---- The other blocks: two warps hold partial sums of the same 16 rows ----

// Each warp has two mailboxes of 4096 bytes of sums, and a flag after the last of all. The memory is never cleared
// beforehand, which would take a launch. Instead a flag is a value that nothing else writes, and its reader erases it.
constexpr u64 STARTED = 0x9E6C63D0676A9A99, DELIVERED = 0xD1B54A32D192ED03, DEPARTED = 0x8CB92BA72F3D8DD7;

// The same warp of two neighbouring clusters. Each sends the other the sums of 64 columns, and finishes the other 64.
// CUDA promises to finish a block that has started, but not to start one while another waits. So a warp waits only for
// a partner that has announced itself. Otherwise it sends all its sums and departs, and the partner finishes all 128
// columns. Either way the same two numbers are added.
struct Trade {
    const Problem& p;
    const u32 own, lane;

    DEVICE u32 other() const { return own ^ CLUSTER * MATH_WARPS; }
    DEVICE float4* mailbox(u32 warp, u32 which) const { return (float4*)p.mailboxes + (which * gridDim.x * MATH_WARPS + warp) * 256ull + lane; }
    DEVICE u64* flag(u32 warp) const { return (u64*)(p.mailboxes + gridDim.x * MATH_WARPS * 8192ull) + 4 * warp; }

    DEVICE void send(u32 which, const float* sums) const {
        UNROLL for (int i = 0; i < 8; ++i)
            __stcg(mailbox(other(), which) + 32 * i, make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]));
        __syncwarp();
    }

    DEVICE void add_received(u32 which, float* sums) const {
        UNROLL for (int i = 0; i < 8; ++i) {
            const float4 got = __ldcg(mailbox(own, which) + 32 * i);
            sums[4 * i] += got.x, sums[4 * i + 1] += got.y, sums[4 * i + 2] += got.z, sums[4 * i + 3] += got.w;
        }
    }

    // Tells lane 0 whether the partner has departed. The answer comes while the first stage is still on its way.
    DEVICE bool announce() const {
        wait_for_earlier_kernels();
        const bool alone = lane == 0 && atomicExch(flag(other()), STARTED) == DEPARTED;
        if (alone) __threadfence();
        return alone;
    }

    // How many times 64 columns this warp is to finish: 0, 1 or 2. That many mailboxes are then full.
    DEVICE int meet(const float* kept, const float* traded, bool alone) const {
        send(0, traded);
        u64 seen = DELIVERED;
        if (lane == 0) {
            post(flag(other()), alone ? 0 : DELIVERED);
            do seen = peek(flag(own));
            while (seen == STARTED);
        }
        if (__builtin_expect(__any_sync(~0u, seen != DELIVERED), 0)) {
            send(1, kept);
            if (lane == 0) __threadfence(), seen = atomicExch(flag(own), DEPARTED);
            if (__any_sync(~0u, seen != STARTED && seen != DELIVERED)) return 0;
            // The partner has started after all, and has not seen DEPARTED.
            while (seen != DELIVERED) seen = peek(flag(own));
            __threadfence();
        }
        if (lane == 0) *flag(own) = 0;
        __syncwarp();
        return 1 + __any_sync(~0u, alone);
    }
};

// A warp's 16 rows of 64 columns, by way of shared memory.
DEVICE void store_rows(const Problem& p, const Work& work, const float* sums, u32 side, u32 through, u32 warp, u32 lane) {
    write_rows(through, sums, lane);
    publish_to_copy_engine();
    __syncwarp();
    if (elect_one()) {
        store_box(p.c, work.column + 64 * side, work.row + first_row(warp / 4) + warp % 4 * 16, through);
        wait_for_stores();
    }
    __syncwarp();
}

// Each gives the other 64 columns, and adds up and stores the rest. The stages, all read by now, serve as inboxes.
DEVICE void join_and_store(const Problem& p, const Work& work, const Trade& trade, bool alone, const float* total, u32 base,
                           u32 warp, u32 lane) {
    const u32 side = TEAMS == 2 ? warp / 4 : half_of_k(), inbox = base + warp * 4096;
    float kept[32], traded[32];
    UNROLL for (int i = 0; i < 32; ++i) {
        kept[i] = side ? total[32 + i] : total[i];
        traded[i] = side ? total[i] : total[32 + i];
    }
    const int shares = HALVES == 2 ? trade.meet(kept, traded, alone) : 1;
    if (HALVES == 2 && shares) trade.add_received(0, kept);
    sync_threads(OUTPUT_FREE, MATH_THREADS);
    if (TEAMS == 2) {
        UNROLL for (int i = 0; i < 8; ++i) write4(base + (warp ^ 4) * 4096 + 512 * i + 16 * lane, traded + 4 * i);
        sync_threads(OUTPUT_READY, MATH_THREADS);
        UNROLL for (int i = 0; i < 8; ++i) read4(traded + 4 * i, inbox + 512 * i + 16 * lane);
        UNROLL for (int i = 0; i < 32; ++i) kept[i] += traded[i];
        __syncwarp();
    }
    if (shares) store_rows(p, work, kept, side, inbox, warp, lane);
    if (__builtin_expect(shares == 2, 0)) trade.add_received(1, traded), store_rows(p, work, traded, 1 - side, inbox, warp, lane);
}
