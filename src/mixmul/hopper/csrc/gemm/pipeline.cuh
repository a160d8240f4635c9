// The GEMM kernel's arguments, shared memory and barriers.
//
// A CTA computes tiles of TILE_M tokens by PANELS panels of 64 weight rows, a K block at a time.
//
//   weights warp ── announces tiles ──> TileInfo slots ──────> consumer warpgroups ──> epilogue
//        └── panels ───────────────┐                      ┌──> (main loop)
//     token warps ── rows, scales ─┴──> pipeline stages ──┘
constexpr bool WEIGHT_E8M0 = WEIGHT_SCALE == E8M0;
constexpr int CLUSTER = SPLIT_K * MULTICAST, CONSUMERS = 128 * WARPGROUPS,
              TOKEN_WARPS = 4 * PRODUCER_GROUPS - 1 - STORE_WARPS - FUSED_SUM;
constexpr int K_BLOCK_BYTES = K_BLOCK * bytes_of(INPUT), WEIGHT_BYTES = TILE_N * PANEL_BYTES / 64;
// Block scales: one set of TILE_M floats for each distinct weight scale in a tile.
constexpr int SCALE_SETS = !BLOCK_SCALES ? 0 : SQUARE_BLOCKS && SWAP_AB ? PANELS * (1 + STRADDLING) : 1;
constexpr int SCALE_SLOTS = SWAP_AB ? ceil_div(TILE_M, 16) * 16 : TILE_M + 4;
// Whether a tile's token scales may come in one copy. Those that are bytes are decoded by one warp, four to a lane.
constexpr bool BULK_SCALES = !SWAP_AB && !GROUPED && (!INPUT_E8M0 || TILE_M <= 128);
// The MMA's columns, and the tokens that a CTA finishes: with split K, only its share.
constexpr int MMA_N = SWAP_AB ? TILE_M : TILE_N / MMA_TILES, SHARE = ceil_div(TILE_M / 8, SPLIT_K) * 8;
constexpr int PIECE_TOKENS = least(ceil_div(SHARE, 16) * 16, 64);
// Sums that stay in the tensor core leave room for a large tile's result in 16 bits, so it can leave piece by piece.
constexpr bool DEFERS_STORE = STORE_WARPS && !PROMOTE && !DEQUANTIZES;
// Pieces of a dense result that leave together, and how many such parcels the staging buffers hold.
constexpr int PARCEL = DEFERS_STORE ? 1 : least(STORE_BUFFERS, SWAP_AB ? STORE_BUFFERS : PANELS / MMA_TILES),
              PARCELS = STORE_BUFFERS ? STORE_BUFFERS / PARCEL : 0;

static_assert((TILE_M == 8 || TILE_M % 16 == 0) && (SHARE == 8 || SHARE % 16 == 0) && TILE_M % SHARE == 0);
static_assert(SPLIT_K == 1 || (MULTICAST == 1 && !STORE_WARPS && (SWAP_AB || (SPLIT_K == 2 && WARPGROUPS == 2))));
static_assert(MULTICAST == 1 || TMA_TOKENS);
static_assert(SWAP_AB || (TILE_M == 64 * WARPGROUPS && SQUARE_BLOCKS && !STRADDLING && GATE_UP == REQUANTIZE));
static_assert(!SLIVER || (64 % SLIVER == 0 && PANELS <= 2 && MULTICAST == 1 && !SWAP_AB && !GROUPED && !PLAIN));

using Accumulator = Either<INPUT == INT8, int, float>::Type;  // what the tensor cores add in
using Total = Either<PROMOTE, float, Accumulator>::Type;
using Totals = Total[MMA_TILES][MMA_N / 2];  // a consumer thread's, for a tile

// A shared expert is a layer's last group, but lies elsewhere. These are where the first group would then be.
struct SharedExpert {
  const void *panels, *scales, *bias;
};

// See head_start.cuh.
struct HeadStart {
  int groups;        // 0 for none
  int* stored_ctas;  // starts at zero
  int ctas;          // of gate_up
};

// The tiles of a dense GEMM, or with MULTICAST their pairs.
struct TileGrid {
  u32 tiles, whole_bands;
  Divisor group_tiles, band_tiles, last_band;  // the last is that band's chunks
};

struct Args {
  TensorMap weight_map, token_map, tail_map, out_map;  // the tail is a dense GEMM's last tokens, short of a tile
  // All that a dense GEMM's first load needs lies in one line of the constant cache.
  const u8* panels;
  int m, n, k;  // n counts channels: a gate row and its up row are one
  TileGrid grid;
  Divisor columns;  // of tiles
  // Weights
  Scales<WEIGHT_E8M0> weight_scales;  // 128x128 blocks, or the groups of a plain weight that is dequantised,
  Scales<true> zeros;                 // with their zero points
  Scales<false> row_scales;
  Array bias;
  int groups;
  Pairing pairing;
  int block_rows;  // of such a weight
  SharedExpert shared_expert;
  // Tokens, with strides in bytes
  const u8* x;
  i64 x_group;
  u32 x_row;
  Scales<INPUT_E8M0> token_scales;
  int scales_in_fours;  // each K block's lie together, and start on a multiple of four
  // Groups: either `counts` rows each, or one group for each pair of the routing
  Array counts;
  Routing routing;
  const int* order;  // the pair in each sorted row
  int* next_tile;    // starts at zero; without it, tiles are dealt out in turn
  int settled;       // all but the tokens is older than the previous kernel, and so can be read without waiting for it
  HeadStart head_start;
  // The result, with strides in elements
  void* out;
  i64 out_group, out_row, out_column;
  Scales<INPUT_E8M0> out_scales;
  Activation activation;
  // With FUSED_SUM
  FinalSum sum;
  int* stored_tiles;  // of each column. They start at zero.
  int stage_tokens;   // whose rows fit in a stage
};

// The start of the array that holds a group's part.
template <class T> DEVICE T* array_of(const Args& args, int group, T* routed, const void* shared_expert) {
  return GROUPED && shared_expert && group == args.groups - 1 ? (T*)shared_expert : routed;
}
template <bool E8m0> DEVICE auto scale_of(const Args& args, const Scales<E8m0>& all, int group, u32 row, u32 k_block) {
  return array_of(args, group, all.data, args.shared_expert.scales) + all.offset(group, row, k_block);
}
DEVICE Array bias_of(const Args& args, int group) {
  return {array_of(args, group, args.bias.data, args.shared_expert.bias), args.bias.type};
}

struct __align__(16) Tile {
  int group, panel, first_row, rows;
};
constexpr int NO_MORE = -1;   // in `rows`
constexpr int SUM_TILE = -2;  // in `group`. Its rows are tokens.

// What the epilogue needs of a tile. The arrays are filled along with one of its K blocks.
struct TileInfo {
  Tile tile;
#if SWAP_AB
  float weight_scale[TILE_N], bias[TILE_N], token_scale[TILE_M];
#endif
#if GROUPED
  int rows[TILE_M];  // of x, for gate_up; else of the result
#endif
};

struct Shared {
  // Swizzled tiles come first: they must start on 1024 bytes.
  u8 tokens[STAGES][TILE_M * K_BLOCK_BYTES];
#if STORE_BUFFERS
  u8 staging[WARPGROUPS][STORE_BUFFERS][PIECE_TOKENS * 128];
#endif
  u8 weights[STAGES][WEIGHT_BYTES];
#if SPLIT_K > 1
  uint4 partials[SPLIT_K - 1][SHARE / 8][2 * TILE_N];
#endif
#if BLOCK_SCALES
  float scales[STAGES][SCALE_SETS][SCALE_SLOTS];
#endif
  TileInfo infos[TILE_SLOTS];
  float fused_scales[8];
  Barrier full[STAGES], empty[STAGES], announced[TILE_SLOTS], retired[TILE_SLOTS], partials_full, partials_empty;
#if STORE_WARPS
  Barrier staged[WARPGROUPS][PARCELS], drained[WARPGROUPS][PARCELS];
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) u8 shared_bytes[];
#define shared (*(Shared*)shared_bytes)
// The same, at an address that stays in a register. The compiler would find it anew in every K block of a loop, slowly.
DEVICE Shared& held_shared() {
  return *(Shared*)__builtin_assume_aligned(__cvta_shared_to_generic(uniform(address(shared_bytes))), 1024);
}

// A place in a circular buffer. A reader waits with `phase`; a writer with the other, so that its first lap does not
// wait.
template <int Size> struct PipelineState {
  u32 index = 0, phase = 0;
  DEVICE void advance(int by = 1) {
    index += by;
    if (index >= Size) index -= Size, phase ^= 1;
  }
};
// A token warp skips the others' K blocks. It could mistake an older phase for its own if that were more than a lap.
static_assert(STAGES >= TOKEN_WARPS);

// Barriers are set up one at a time, even by the lanes of a warp, and then with a fence for each. So warps share them
// out.
template <int N> DEVICE void init_all(Barrier (&barriers)[N], u32 arrivals) {
  if (elect())
    UNROLL_FOR (int i = 0; i < N; ++i) barriers[i].init(arrivals);
}
DEVICE void init_barriers() {
  const int warp = uniform(threadIdx.x / 32), warps = CONSUMERS / 32;
  if (warp == 0) init_all(shared.full, 2);  // the weights warp, and the token warp whose turn it is
  if (warp == 1) init_all(shared.empty, warps * MULTICAST);
  if (warp == 2) init_all(shared.announced, 1), init_all(shared.retired, warps + 4 * PRODUCER_GROUPS - 1);
  if (SPLIT_K > 1 && warp == 3 && elect())
    shared.partials_full.init(1), shared.partials_empty.init(SWAP_AB ? warps * SPLIT_K : 4);
#if STORE_WARPS
  if (warp / WARPGROUPS == 2)
    init_all(shared.staged[warp % WARPGROUPS], 4), init_all(shared.drained[warp % WARPGROUPS], 1);
#endif
  if constexpr (CLUSTER > 1) publish_barriers();
}
// Every warp calls this once, before it uses any of them.
DEVICE void await_barriers() {
  asm volatile("barrier.sync 0;" ::: "memory");
  if constexpr (CLUSTER > 1) cluster_sync();
}

// A HALF_SM dense kernel lets the next one start only LEAD K blocks before its last load. That one draws its first K
// blocks into L2, which keeps the memory busy while this one ends. Any sooner, it would only take the memory from this
// one; any later, two of its CTAs would land on each SM that is done.
constexpr bool LATE_START = HALF_SM && !GROUPED;
constexpr int LEAD = 4;
DEVICE void await_inputs() {
  if constexpr (LATE_START) await_previous_kernel_only();
  else await_previous_kernel();
}

DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (elect()) barrier.arrive();
}

// The named barriers, each with an id of its own. `await_barriers` has 0.
DEVICE void sync_consumers() { sync_threads(1, CONSUMERS); }
DEVICE void sync_staging(int warpgroup) { sync_threads(2 + warpgroup, 128); }
DEVICE void sync_row_scales() { sync_threads(15, CONSUMERS + 32 * TOKEN_WARPS); }

// This CTA's share of K: whole K blocks, so never part of a scale block.
struct KRange {
  int first, count;
};
DEVICE KRange k_range(const Args& args) {
  const u32 all = ceil_div(args.k, K_BLOCK), rank = SPLIT_K > 1 ? cluster_rank() : 0;
  return {int(all * rank / SPLIT_K), int(all * (rank + 1) / SPLIT_K - all * rank / SPLIT_K)};
}

// A gated weight alternates a panel of gate rows with the panel of their up rows.
DEVICE int panels_of(const Args& args) { return ceil_div(args.n, 64) << GATED; }
// The row of the plain weight that a panel's row holds, or -1 for padding.
DEVICE int weight_row(const Args& args, int panel, int row) {
  const int channel = (panel >> GATED) * 64 + row, up = panel & 1;
  if (channel >= args.n) return -1;
  return GATED ? paired_row(args.pairing, args.n, channel, up) : channel;
}
// Slivers lie past every tile's whole panels.
DEVICE int sliver_row(const Args& args, const Tile& tile) {
  return args.columns.value * PANELS * 64 + u32(tile.panel) / PANELS * SLIVER;
}

// A consumer thread holds rows `upper_row()` and 8 more of each 64, and columns 2 * quad() and 1 more of each 8.
DEVICE int upper_row(u32 thread = threadIdx.x) { return thread % 128 / 32 * 16 + lane(thread) / 4; }
DEVICE int quad(u32 thread = threadIdx.x) { return thread % 4; }

DEVICE u32 bits_of(const float (&two)[2]) { return __float_as_uint(two[0]) | __float_as_uint(two[1]); }

// A consumer warpgroup's view of the pipeline.
struct Consumer {
  Shared& memory;
  PipelineState<STAGES> pipe;
  int warpgroup, k_blocks;
  // Descriptors, kept in registers: working one out again would delay each K block's first MMA.
  u32 first_tokens = uniform(operand(memory.tokens)), first_weights = uniform(operand(memory.weights));

  DEVICE void await_stage() const { memory.full[pipe.index].wait(pipe.phase); }
  // After the tile's last K block there is nothing to wait for, and what is loaded ahead from there is not used.
  DEVICE void next_stage(bool more) {
    pipe.advance();
    if (more) await_stage();
  }
  // Tells every CTA that writes into a stage that this warp has done with it.
  //
  // An arrival can overtake the warp's loads from shared memory, and so can the TMA copy that it lets in. So `loaded`
  // must hold bits of each load of bytes that TMA wrote, unless finished MMAs have used it. The address waits for them.
  DEVICE void release(u32 stage, u32 loaded = 0) const {
    stage += loaded * (gridDim.y - 1);  // a zero that the compiler cannot see
    if constexpr (MULTICAST == 1) return arrive_as_warp(memory.empty[stage]);
    __syncwarp();
    if (lane() < MULTICAST) memory.empty[stage].arrive_in(lane());
  }
  // A warpgroup that lies past the tile's end only keeps the pipeline turning.
  DEVICE void skip_tile() {
    ROLLED_FOR (int left = k_blocks - 1; left >= 0; --left) {
      release(pipe.index);
      next_stage(left > 0);
    }
  }
  DEVICE const u8* panel(int mma_tile) const {
    return memory.weights[pipe.index] + (warpgroup * MMA_TILES + mma_tile) * PANEL_BYTES;
  }
  // The operands of a K block's i-th instruction. A descriptor counts in 16 bytes: an instruction takes 32 of a row,
  // four of them use up a swizzled row of 128, and a panel has 8192.
  DEVICE u32 tokens(u32 stage, int i) const {
    return first_tokens + stage * (TILE_M * K_BLOCK_BYTES / 16) + i / 4 * TILE_M * 8 + i % 4 * 2;
  }
  DEVICE u32 weights(u32 stage, int panel, int i) const {
    return first_weights + stage * (WEIGHT_BYTES / 16) + panel * 512 + 2 * i;
  }
};
