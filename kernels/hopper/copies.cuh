// The warps that fill the stages. They share schedulers with the warps that multiply, so each instruction here counts.

constexpr int SHARED_DESCALES = COLUMN_SCALES ? 0 : TILE_N / 128;
constexpr int FULL_ARRIVALS = 1 + (BULK_SCALES ? SHARED_DESCALES : 32);

// Of the operand that a cluster's blocks share, each fetches half for both.
DEVICE void load_operands(const Problem& p, const Work& work, int step, u32 to, u32 full) {
    constexpr u32 BOTH_BLOCKS = 3;
    const int a_from = rank_n() * (TILE_M / 2), b_from = rank_m() * (TILE_N / 2);
    const int a_slice = work.a_slice + step, b_slice = work.b_slice + step;
    // A grouped operand's slices lie one below the other.
    const int k = GROUPING == DENSE ? a_slice * 128 : 0;
    const int a_row = work.row + a_from + (GROUPING == DENSE ? 0 : a_slice * p.m);
    const int b_row = work.column + b_from + (GROUPING == DENSE ? 0 : b_slice * p.n);
    load_box<PAIR_N>(to + a_from * 128, p.a, k, a_row, full, BOTH_BLOCKS);
    load_box<PAIR_M>(to + A_BYTES + b_from * 128, p.b, k, b_row, full, BOTH_BLOCKS);
}

DEVICE u32 row_part(const Grid& grid, int row, int rows) { return (min(row, rows - 1) >> grid.row_shift) * grid.row_stride; }
DEVICE u32 k_part(const Grid& grid, u32 slice) { return (min(slice, grid.last_slice) >> grid.k_shift) * grid.k_stride; }

// The smallest tile is bound by L2, which is fastest when the blocks that read the same rows of b do so together, and
// those that read the same rows of a do not. So neighbouring columns of clusters start a quarter of K apart.
DEVICE int step_at(const Work& work, int turn) {
    if (TEAMS == 1) return turn;
    const int step = turn + (u32)work.column / CLUSTER_COLUMNS % 4 * ((u32)work.steps / (4 * SPAN) * SPAN);
    return step < work.steps ? step : step - work.steps;
}

// Every LOADERS-th stage, from `first` on. Descales come in bulk if their layout allows, else word by word with any
// strides. Rows past the edge get some other descale or none; their outputs are never stored.
DEVICE void load_stages(const Problem& p, u32 base, u32 first, int lane) {
    constexpr int A_WORDS = TILE_M / 32, B_WORDS = COLUMN_SCALES ? TILE_N / 32 : 1;
    const Grid &a = p.a_descale, &b = p.b_descale;
    Ring ring{first};
    int turn = first;
    Walk walk;
    for (Work work; walk.next(p, work); turn -= work.steps) {
        u32 a_word[A_WORDS], b_word[B_WORDS];
        UNROLL for (int i = 0; i < A_WORDS; ++i) a_word[i] = row_part(a, work.row + 32 * i + lane, p.m);
        UNROLL for (int i = 0; i < B_WORDS; ++i)
            b_word[i] = row_part(b, work.column + (COLUMN_SCALES ? 32 * i + lane : 128 * lane), p.n);
        const int rows = GROUPING == BY_ROWS ? work.output_rows + 3 & ~3 : work.output_rows;
        const u32 a_bytes = BULK_SCALES ? 4 * max(0, min(TILE_M, rows)) : 0;
        const u32 b_bytes = BULK_SCALES && COLUMN_SCALES ? 4 * max(0, min(TILE_N, p.n - work.column)) : 0;
        wait_for_earlier_kernels();
        NO_UNROLL for (; turn < work.steps; turn += LOADERS, ring.advance(LOADERS)) {
            const int step = step_at(work, turn);
            const u32 full = base + FULL + 8 * ring.stage;
            const u32 a_to = base + DESCALES + ring.stage * DESCALE_BYTES, b_to = a_to + 4 * TILE_M;
            const u32 a_at = k_part(a, work.a_slice + step), b_at = k_part(b, work.b_slice + step);
            wait(base + EMPTY + 8 * ring.stage, ring.parity ^ 1);
            if (elect_one()) {
                load_operands(p, work, step, base + ring.stage * STAGE_BYTES, full);
                if (a_bytes) load_bytes(a_to, a.data + (a_at + work.descale_row), a_bytes, full);
                if (b_bytes) load_bytes(b_to, b.data + (b_at + work.column), b_bytes, full);
                arrive_expecting(full, STAGE_BYTES + a_bytes + b_bytes);
            }
            if (lane < SHARED_DESCALES) load_word(b_to + 4 * lane, b.data + (b_at + b_word[0]));
            if (!BULK_SCALES) {
                UNROLL for (int i = 0; i < A_WORDS; ++i) load_word(a_to + 128 * i + 4 * lane, a.data + (a_at + a_word[i]));
                UNROLL for (int i = 0; i < B_WORDS * COLUMN_SCALES; ++i)
                    load_word(b_to + 128 * i + 4 * lane, b.data + (b_at + b_word[i]));
            }
            if (!BULK_SCALES || lane < SHARED_DESCALES) arrive_after_words(full);
            __syncwarp();
        }
        if (!PERSISTENT) break;
    }
    wait_for_words();
}
