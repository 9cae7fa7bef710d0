// The warps that move data, so that those which multiply never have to.

// Every OPERAND_WARPS-th stage of a and b, from `first` on. Blocks that share an operand each fetch half for both.
DEVICE void load_operands(const Problem& p, u32 base, u32 first) {
    constexpr int A_ROWS = TILE_M / PAIR_N, B_ROWS = TILE_N / PAIR_M;
    constexpr u32 BOTH_BLOCKS = 3;
    const int a_from = rank() % PAIR_N * A_ROWS, b_from = rank() % PAIR_M * B_ROWS;
    Ring ring{first};
    int step = first;
    for (u32 tile = first_tile();; tile = next_tile(tile), step -= p.steps) {
        const Corner at = corner_of(p, tile);
        wait_for_earlier_kernels();
        NO_UNROLL for (; step < p.steps; step += OPERAND_WARPS, ring.advance(OPERAND_WARPS)) {
            const u32 full = base + FULL + 8 * ring.stage, to = base + ring.stage * STAGE_BYTES;
            const int k = (first_step(p) + step) * 128;
            wait(base + EMPTY + 8 * ring.stage, ring.parity ^ 1);
            if (elect_one()) {
                load_box<PAIR_N>(to + a_from * 128, p.a, k, at.row + a_from, full, BOTH_BLOCKS);
                load_box<PAIR_M>(to + A_BYTES + b_from * 128, p.b, k, at.column + b_from, full, BOTH_BLOCKS);
                arrive_expecting(full, STAGE_BYTES);
            }
        }
        if (is_last(p, tile)) break;
    }
    // The stage that would be filled next receives the other block's sums.
    if (PAIR_K == 2) wait(base + EMPTY + 8 * ring.stage, ring.parity ^ 1);
}

constexpr int SHARED_DESCALES = COLUMN_SCALES ? 0 : TILE_N / 128;
constexpr int FULL_ARRIVALS = 1 + (BULK_SCALES ? 1 + SHARED_DESCALES : 32);

// The descales of every DESCALE_WARPS-th stage: in bulk if their layout allows, else word by word with any strides.
// Rows past the edge get some other descale or none; their outputs are never stored.
DEVICE void load_descales(const Problem& p, u32 base, u32 first, int lane) {
    constexpr int A_WORDS = TILE_M / 32, B_WORDS = COLUMN_SCALES ? TILE_N / 32 : 1;
    const Grid &a = p.a_descale, &b = p.b_descale;
    Ring ring{first};
    int step = first;
    for (u32 tile = first_tile();; tile = next_tile(tile), step -= p.steps) {
        const Corner at = corner_of(p, tile);
        u32 a_word[A_WORDS], b_word[B_WORDS];
        UNROLL for (int i = 0; i < A_WORDS; ++i)
            a_word[i] = (min(at.row + 32 * i + lane, p.m - 1) >> a.row_shift) * a.row_stride;
        UNROLL for (int i = 0; i < B_WORDS; ++i)
            b_word[i] = (min(at.column + (COLUMN_SCALES ? 32 * i + lane : 128 * lane), p.n - 1) >> b.row_shift) * b.row_stride;
        const u32 a_bytes = 4 * max(0, min(TILE_M, p.m - at.row));
        const u32 b_bytes = COLUMN_SCALES ? 4 * max(0, min(TILE_N, p.n - at.column)) : 0;
        wait_for_earlier_kernels();
        NO_UNROLL for (; step < p.steps; step += DESCALE_WARPS, ring.advance(DESCALE_WARPS)) {
            const u32 full = base + FULL + 8 * ring.stage;
            const u32 a_to = base + DESCALES + ring.stage * DESCALE_BYTES, b_to = a_to + 4 * TILE_M;
            const u32 k = min(first_step(p) + step, p.k_stages - 1);
            const u32 a_at = (k >> a.k_shift) * a.k_stride, b_at = (k >> b.k_shift) * b.k_stride;
            wait(base + EMPTY + 8 * ring.stage, ring.parity ^ 1);
            if (lane < SHARED_DESCALES) load_word(b_to + 4 * lane, b.data + (b_at + b_word[0]));
            if (BULK_SCALES) {
                if (lane < SHARED_DESCALES) arrive_after_words(full);
                __syncwarp();
                if (elect_one()) {
                    if (a_bytes) load_bytes(a_to, a.data + (a_at + at.row), a_bytes, full);
                    if (b_bytes) load_bytes(b_to, b.data + (b_at + at.column), b_bytes, full);
                    arrive_expecting(full, a_bytes + b_bytes);
                }
            } else {
                UNROLL for (int i = 0; i < A_WORDS; ++i) load_word(a_to + 128 * i + 4 * lane, a.data + (a_at + a_word[i]));
                UNROLL for (int i = 0; i < B_WORDS * COLUMN_SCALES; ++i)
                    load_word(b_to + 128 * i + 4 * lane, b.data + (b_at + b_word[i]));
                arrive_after_words(full);
            }
        }
        if (is_last(p, tile)) break;
    }
    wait_for_words();
}

// All blocks finish their tiles together. Stored at once, the burst starves the next tiles' loads.
constexpr u32 CYCLES_BETWEEN_SPARE_BOXES = 800;

// Sends a persistent block's finished tiles to memory while its warpgroups go on with the next.
DEVICE void store_tiles(const Problem& p, u32 base) {
    u32 last_stage = STAGES - 1;
    for (u32 tile = first_tile();; tile = next_tile(tile)) {
        const Corner at = corner_of(p, tile);
        const bool more = !is_last(p, tile);
        last_stage = (last_stage + p.steps) % STAGES;
        signal_threads(OUTPUT_FREE, MATH_THREADS + 32);
        sync_threads(OUTPUT_READY, MATH_THREADS + 32);
        if (elect_one()) {
            UNROLL for (int box = 0; box < BOXES; ++box) {
                if (more && box >= BORROWED_BOXES) {
                    const u32 start = cycles();
                    wait_for_stores();
                    if (box == BORROWED_BOXES) {
                        UNROLL for (int sharer = 0; sharer < SHARERS; ++sharer)
                            arrive_in_cluster<MATH_WARPS>(in_block(base + EMPTY + 8 * last_stage, sharer));
                    }
                    const u32 since = box == BORROWED_BOXES ? cycles() : start;
                    while (cycles() - since < CYCLES_BETWEEN_SPARE_BOXES) __nanosleep(100);
                }
                // The warpgroups' boxes alternate.
                const int row = box % 2 * GROUP_ROWS + box / 2 / (TILE_N / 64) * 64, column = box / 2 % (TILE_N / 64) * 64;
                store_box(p.c, at.column + column, at.row + row, base + box_offset(last_stage, box));
            }
            wait_for_stores();
        }
        __syncwarp();
        if (!more) break;
    }
}
