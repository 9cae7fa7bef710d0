// What the warps of a block agree on: the problem and the shared memory.
//
// plan.py defines these before this file:
//   TILE_M, TILE_N  a block's part of the output
//   STAGES          how many slices of 128 along K fit in shared memory at once
//   PAIR_M, PAIR_N  2 if a cluster's two blocks lie along that axis; they share the other operand's loads
//   HALVES          2 if two neighbouring clusters each sum half of K for the same tiles
//   SPARE_BOXES     boxes of 64 x 64 outputs that have shared memory of their own
//   SPAN            stages summed in the tensor cores' accumulator before each promotion to FP32
//   COLUMN_SCALES   whether each row of b has its own descale, or 128 share one
//   BULK_SCALES     whether the descales of neighbouring rows are aligned neighbours in memory
//   GROUPING        DENSE, or what `offsets` divides into groups: BY_ROWS of a and c, or BY_K
//   FORMATS         the operands' formats, as `wgmma` names them
//   SHARED_BYTES    what the launch provides

enum { DENSE, BY_ROWS, BY_K };

struct Grid {
    const float* data;
    u32 row_stride, k_stride, row_shift, k_shift;  // a block's sides are 2^row_shift rows and 2^k_shift stages
    u32 last_slice;                                // of 128 along K; later ones are read as zeros
};

struct Problem {
    TensorMap a, b, c;
    Grid a_descale, b_descale;
    const int* offsets;        // where each group ends
    unsigned char* output;     // c again, for boxes that cross a group's end
    unsigned char* mailboxes;  // where halves of K meet
    int groups, tokens;        // no group reaches past `tokens`
    int m, n;
    int steps;             // stages a block sums for each tile; those past the end of K are read as zeros
    u32 tiles_m, tiles_n;  // counted in clusters' tiles, as is `band`
    u32 band;              // tiles are visited in bands of this thickness, so that those in flight share operands in L2
};

constexpr int CLUSTER = PAIR_M * PAIR_N;

// Two warpgroups multiply. They halve the tile's rows, or, when it has only 64, take turns along K.
constexpr int TEAMS = TILE_M == 64 ? 2 : 1;
constexpr int GROUP_ROWS = TILE_M * TEAMS / 2;
constexpr int PARTS = GROUP_ROWS / 64 * (TILE_N / 128);  // of 64 x 128, for each warpgroup
constexpr int MATH_WARPS = 8, MATH_THREADS = 32 * MATH_WARPS, THREADS = MATH_THREADS + 128;

DEVICE u32 first_row(u32 group) { return TEAMS == 2 ? 0 : group * GROUP_ROWS; }

// A persistent block works through many tiles. The others make one, from two partial sums.
constexpr bool PERSISTENT = TEAMS * HALVES == 1;

// A barrier's parity tells only two rounds apart. So each warp must see every round of the stages that it uses.
constexpr int LOADERS = 2;
static_assert(CLUSTER == 2 && STAGES % LOADERS == 0 && (TEAMS == 1 || STAGES % (2 * SPAN) == 0));
static_assert(PARTS == (PERSISTENT ? 2 : 1) && (!PERSISTENT || 2 * SPAN <= STAGES) && (PERSISTENT || GROUPING == DENSE));
static_assert(!COLUMN_SCALES || TILE_N == 128);

constexpr u32 A_BYTES = TILE_M * 128, STAGE_BYTES = A_BYTES + TILE_N * 128, BOX_BYTES = 64 * 128;
constexpr u32 DESCALE_BYTES = 4 * TILE_M + (COLUMN_SCALES ? 4 * TILE_N : 16);

// Offsets in shared memory. The stages come first.
constexpr u32 SPARE = STAGES * STAGE_BYTES;
constexpr u32 DESCALES = SPARE + SPARE_BOXES * BOX_BYTES;
constexpr u32 FULL = DESCALES + STAGES * DESCALE_BYTES;  // a barrier a stage: its data has landed
constexpr u32 EMPTY = FULL + 8 * STAGES;                 // a barrier a stage: every block that shares it has read it
static_assert(EMPTY + 8 * STAGES == SHARED_BYTES);

// Named barriers. 1 and 2 are the warpgroups' turns at the tensor cores.
constexpr u32 TURN = 1, OUTPUT_FREE = 3, OUTPUT_READY = 4;

// A finished tile leaves through the spare boxes and its own last stage, which goes back to the loaders afterwards.
constexpr int BOXES = 4 * PARTS, BORROWED_BOXES = BOXES - SPARE_BOXES;
static_assert(!PERSISTENT || (BORROWED_BOXES * BOX_BYTES <= STAGE_BYTES && SPARE_BOXES % 2 == 0));

DEVICE u32 box_offset(u32 last_stage, int box) {
    return box < BORROWED_BOXES ? last_stage * STAGE_BYTES + box * BOX_BYTES : SPARE + (box - BORROWED_BOXES) * BOX_BYTES;
}

struct Ring {
    u32 stage, parity = 0;

    DEVICE void advance(u32 by = 1) {
        stage += by;
        if (stage >= STAGES) stage -= STAGES, parity ^= 1;
    }
};
