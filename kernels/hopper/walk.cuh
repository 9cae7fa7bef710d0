// The order of tiles. Every warp works it out for itself, from the problem and the groups' offsets.

constexpr int CLUSTER_ROWS = TILE_M * PAIR_M, CLUSTER_COLUMNS = TILE_N * PAIR_N;

DEVICE u32 rank_m() { return blockIdx.x % PAIR_M; }
DEVICE u32 rank_n() { return blockIdx.x % PAIR_N; }
DEVICE u32 half_of_k() { return blockIdx.x / CLUSTER % HALVES; }
DEVICE u32 first_tile() { return blockIdx.x / (CLUSTER * HALVES); }
DEVICE u32 clusters() { return gridDim.x / CLUSTER; }

DEVICE Span span_of(const Problem& p, int group) { return span_of(p.offsets, p.groups, p.tokens, group); }
DEVICE u32 tiles_down(Span rows) { return (u32)(rows.end - rows.start + CLUSTER_ROWS - 1) / CLUSTER_ROWS; }

DEVICE u32 own_among(u32 tiles) { return (tiles + clusters() - 1 - first_tile()) / clusters(); }

// How many tiles this block makes. A whole warp calls it.
DEVICE int own_tiles(const Problem& p, u32 lane) {
    if (!PERSISTENT) return 1;
    if (GROUPING != DENSE) wait_for_earlier_kernels();
    u32 down = GROUPING == BY_ROWS ? 0 : GROUPING == BY_K ? p.groups * p.tiles_m : p.tiles_m;
    if (GROUPING == BY_ROWS) {
        NO_UNROLL for (int group = lane; group <= p.groups; group += 32) down += tiles_down(span_of(p, group));
        down = __reduce_add_sync(~0u, down);
    }
    return own_among(down * p.tiles_n);
}

// The stages that all those sum. A whole warp calls it.
DEVICE int own_steps(const Problem& p, u32 lane) {
    if (GROUPING != BY_K) return own_tiles(p, lane) * p.steps;
    wait_for_earlier_kernels();
    const u32 each = p.tiles_m * p.tiles_n;
    u32 steps = 0;
    NO_UNROLL for (int group = lane; group < p.groups; group += 32)
        steps += (own_among(each * (group + 1)) - own_among(each * group)) * slices_in(span_of(p, group));
    return __reduce_add_sync(~0u, steps);
}

// A whole warp calls it. The reduction changes nothing, but lets the assembler keep the main loop in uniform registers.
DEVICE int steps_of(const Problem& p, u32 tile) {
    return GROUPING == BY_K ? __reduce_max_sync(~0u, slices_in(span_of(p, tile / (p.tiles_m * p.tiles_n)))) : p.steps;
}

// One block's tile.
struct Work {
    int row, column;              // the first of a's and of b's rows
    int descale_row;              // where `row` stands among a's descales, when they come in bulk
    int a_slice, b_slice, steps;  // the first slices of 128 along K, and how many
    int output_row, output_rows;  // the first of c's rows, and how many from there belong to the group
};

struct Walk {
    u32 tile = first_tile();  // counted from the start of `group`
    int group = 0;

    // False after the last tile.
    DEVICE bool next(const Problem& p, Work& work) {
        if (GROUPING != DENSE) wait_for_earlier_kernels();
        u32 down = p.tiles_m;
        Span span{};
        if (GROUPING == BY_ROWS) {
            for (;; tile -= down * p.tiles_n, ++group) {
                if (group > p.groups) return false;
                span = span_of(p, group), down = tiles_down(span);
                if (tile < down * p.tiles_n) break;
            }
        } else if (GROUPING == BY_K) {
            for (; tile >= down * p.tiles_n; ++group) tile -= down * p.tiles_n;
            if (group >= p.groups) return false;
            span = span_of(p, group);
        } else if (PERSISTENT && tile >= down * p.tiles_n) {
            return false;
        }
        // The bands lie across the output, or for the smallest tile down it.
        const u32 length = TEAMS == 2 ? down : p.tiles_n, bands_span = TEAMS == 2 ? p.tiles_n : down;
        const u32 per_band = p.band * length, edge = tile / per_band * p.band, within = tile % per_band;
        const u32 thickness = min(p.band, bands_span - edge), through = edge + within % thickness, along = within / thickness;
        const int row = (TEAMS == 2 ? along : through) * CLUSTER_ROWS + rank_m() * TILE_M;
        const int column = (TEAMS == 2 ? through : along) * CLUSTER_COLUMNS + rank_n() * TILE_N;
        if (GROUPING == BY_ROWS) {
            const int token = span.start + row;
            work = {token, column, 128 * first_slice(span, group) + row, 0, group * p.steps, p.steps, token, span.end - token};
        } else {
            const int slice = GROUPING == BY_K ? first_slice(span, group) : half_of_k() * p.steps;
            const int steps = GROUPING == BY_K ? slices_in(span) : p.steps;
            work = {row, column, row, slice, slice, steps, group * p.m + row, p.m - row};
        }
        tile += clusters();
        // The divisions belong here, where the warp would otherwise only wait, and not at the first use.
        asm volatile("" : "+r"(work.row), "+r"(work.column));
        keep_instruction_order();
        return true;
    }
};
