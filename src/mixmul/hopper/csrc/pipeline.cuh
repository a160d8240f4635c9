// The product kernel's arguments, shared memory and barriers. Names in capitals that are not defined here come from
// the config (variant.py).
//
// A block computes tiles of TOKENS tokens by PANELS panels of 64 weight rows, in steps of 128 along K.
//
//   weights warp ── announces tiles ──> records ──────────────> consumer warpgroups ──> epilogue
//        └── panels ───────────────┐                         ┌──> (main loop)
//     token warps ── rows, scales ─┴──> ring of STAGES stages ┘
constexpr bool FOUR_BITS = WEIGHT == E2M1 || WEIGHT == INT4;
constexpr bool FOLDED = WEIGHT == E2M1 && !PLAIN;  // Scales relative to a row's factor go into the widened values.
constexpr int CLUSTER = SPLIT * MULTICAST, CONSUMERS = 128 * WARPGROUPS, TOKEN_WARPS = 4 * LOADERS - 1 - SENDERS;
constexpr int ROWS = 64 * PANELS, STEP_BYTES = 128 * bytes_of(INPUT);
// Step scales: one set of TOKENS floats for each distinct weight scale in a tile.
constexpr int SCALE_SETS = !STEP_SCALES ? 0 : !SQUARES || MANY_ROWS ? 1 : PANELS * (1 + STRADDLING);
constexpr int SCALE_SLOTS = MANY_ROWS ? TOKENS + 4 : ceil_div(TOKENS, 16) * 16;
// The MMA's columns, and those that a block finishes: with split K, only its share of the tokens.
constexpr int COLUMNS = MANY_ROWS ? ROWS / BLOCKS : TOKENS, SHARE = ceil_div(COLUMNS / 8, SPLIT) * 8;
constexpr int PIECE_TOKENS = least(ceil_div(SHARE, 16) * 16, 64);
// Sums that stay in the tensor core leave room for a large tile's result in 16 bits, so it can leave piece by piece.
constexpr bool TRICKLES = SENDERS && !PROMOTE && PANEL_BYTES == 8192;
// Pieces of a dense result that leave together, and how many such parcels the staging buffers hold.
constexpr int PARCEL = TRICKLES ? 1 : least(BUFFERS, MANY_ROWS ? PANELS / BLOCKS : BUFFERS), PARCELS = BUFFERS ? BUFFERS / PARCEL : 0;

static_assert((TOKENS == 8 || TOKENS % 16 == 0) && (SHARE == 8 || SHARE % 16 == 0) && COLUMNS % SHARE == 0);
static_assert(SPLIT == 1 || (MULTICAST == 1 && !MANY_ROWS));
static_assert(MULTICAST == 1 || TOKEN_BOXES);
static_assert(!MANY_ROWS || (TOKENS == 64 * WARPGROUPS && SQUARES && !STRADDLING && GATED == REQUANTIZE));

using Sum = Either<INPUT == INT8, int, float>::Type;    // what the tensor cores add in
using Total = Either<PROMOTE, float, Sum>::Type;

struct Args {
  TensorMap weight_map, token_map, out_map;
  // Weights
  const u8* panels;
  Scales<WEIGHT_E8M0> weight_scales;  // 128x128 blocks, or a plain four-bit weight's blocks of 32
  Scales<false> row_scales;
  Array bias;
  int groups, n, k, pairing;  // n counts channels: a gate row and its up row are one
  // Tokens, with strides in bytes
  const u8* x;
  i64 x_group;
  u32 x_row;
  Scales<INPUT_E8M0> token_scales;
  // Groups: either `counts` rows each, or one group for each pair of the routing
  Array counts;
  Routing routing;
  const int* order;  // the pair in each sorted row
  int* next_tile;    // starts at zero; without it, tiles are dealt out in turn
  int m, settled;    // settled: only the tokens come from the previous kernel
  // The result, with strides in elements
  void* out;
  i64 out_group, out_row, out_column;
  Scales<INPUT_E8M0> out_scales;
  SwiGLU activation;
};

struct __align__(16) Tile { int group, panel, first_row, rows; };
constexpr int NO_MORE = -1;  // in `rows`

// What the epilogue needs of a tile. The arrays are filled along with one of its steps.
struct Record {
  Tile tile;
#if !MANY_ROWS
  float weight_scale[ROWS], bias[ROWS], token_scale[TOKENS];
#endif
#if GROUPED
  int rows[TOKENS];  // of x, for gate_up; else of the result
#endif
};

struct Shared {
  // Swizzled tiles come first: they must start on 1024 bytes.
  u8 tokens[STAGES][TOKENS * STEP_BYTES];
#if BUFFERS
  u8 staging[WARPGROUPS][BUFFERS][PIECE_TOKENS * 128];
#endif
  u8 weights[STAGES][PANELS][PANEL_BYTES];
#if SPLIT > 1
  uint4 partials[SPLIT - 1][SHARE / 8][BLOCKS][CONSUMERS];
#endif
#if STEP_SCALES
  float scales[STAGES][SCALE_SETS][SCALE_SLOTS];
#endif
  Record records[RECORDS];
  float fused_scales[8];
  Barrier full[STAGES], empty[STAGES], announced[RECORDS], retired[RECORDS], partials_full, partials_empty;
#if SENDERS
  Barrier staged[WARPGROUPS][PARCELS], drained[WARPGROUPS][PARCELS];
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) u8 shared_bytes[];
#define shared (*(Shared*)shared_bytes)
// The same, at an address that stays in a register. The compiler would find it anew in every step of a loop, slowly.
DEVICE Shared& held_shared() { return *(Shared*)__builtin_assume_aligned(__cvta_shared_to_generic(uniform(address(shared_bytes))), 1024); }

// A place in a ring. A reader waits with `parity`; a writer with the other, so that its first lap does not wait.
template <int Size> struct Ring {
  u32 slot = 0, parity = 0;
  DEVICE void advance(int by = 1) {
    slot += by;
    if (slot >= Size) slot -= Size, parity ^= 1;
  }
};
// A token warp skips the others' steps. It could mistake an older phase for its own if that were more than a lap.
static_assert(STAGES >= TOKEN_WARPS);

// Barriers are set up one at a time, even by the lanes of a warp, and then with a fence for each. So warps share them out.
template <int N> DEVICE void init_all(Barrier (&barriers)[N], u32 arrivals) {
  if (elect()) UNROLL for (int i = 0; i < N; ++i) barriers[i].init(arrivals);
}
DEVICE void init_barriers() {
  const int warp = uniform(threadIdx.x / 32), warps = CONSUMERS / 32;
  if (warp == 0) init_all(shared.full, 2);
  if (warp == 1) init_all(shared.empty, warps * MULTICAST);
  if (warp == 2) init_all(shared.announced, 1), init_all(shared.retired, warps + TOKEN_WARPS + SENDERS);
  if (SPLIT > 1 && warp == 3 && elect()) shared.partials_full.init(1), shared.partials_empty.init(warps * SPLIT);
#if SENDERS
  if (warp / WARPGROUPS == 2) init_all(shared.staged[warp % WARPGROUPS], 4), init_all(shared.drained[warp % WARPGROUPS], 1);
#endif
  if constexpr (CLUSTER > 1) publish_barriers();
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_sync();
}

// A lean dense kernel lets the next one start only LEAD steps before its last load. That one draws its first steps
// into L2, which keeps the memory busy while this one ends. Any sooner, it would only take the memory from this one;
// any later, two of its blocks would land on each processor that is done.
constexpr bool LATE_START = LEAN && !GROUPED;
constexpr int LEAD = 4;
DEVICE void await_inputs() {
  if constexpr (LATE_START) await_previous_kernel_only();
  else await_previous_kernel();
}

DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (elect()) barrier.arrive();
}

DEVICE void sync_staging(int group) { sync_threads(2 + group, 128); }

// This block's share of K: whole steps, so never part of a scale block.
struct Steps { int first, count; };
DEVICE Steps steps_of(const Args& args) {
  const u32 all = ceil_div(args.k, 128), rank = SPLIT > 1 ? cluster_rank() : 0;
  return {int(all * rank / SPLIT), int(all * (rank + 1) / SPLIT - all * rank / SPLIT)};
}

// A gated weight alternates a panel of gate rows with the panel of their up rows.
DEVICE int panels_of(const Args& args) { return ceil_div(args.n, 64) << GATED; }
// The row of the plain weight that a panel's row holds, or -1 for padding.
DEVICE int weight_row(const Args& args, int panel, int row) {
  const int channel = (panel >> GATED) * 64 + row, up = panel & 1;
  if (channel >= args.n) return -1;
  return GATED ? paired_row(args.pairing, args.n, channel, up) : channel;
}

// A consumer thread holds rows `upper_row()` and 8 more of each 64, and columns 2 * quad() and 1 more of each 8.
DEVICE int upper_row(u32 thread = threadIdx.x) { return thread % 128 / 32 * 16 + lane(thread) / 4; }
DEVICE int quad(u32 thread = threadIdx.x) { return thread % 4; }

// A multiplying warpgroup's view of the ring.
struct Consumer {
  Shared& memory;
  Ring<STAGES> ring;
  int group, steps;
  // Descriptors, kept in registers: working one out again would delay each step's first MMA.
  u32 first_tokens = uniform(operand(memory.tokens)), first_weights = uniform(operand(memory.weights));

  DEVICE void await_stage() const { memory.full[ring.slot].wait(ring.parity); }
  // After the tile's last step there is nothing to wait for, and what is loaded ahead from there is not used.
  DEVICE void next_stage(bool more) {
    ring.advance();
    if (more) await_stage();
  }
  // Tells every block that writes into a stage that this warp has done with it.
  DEVICE void release(u32 slot) const {
    if constexpr (MULTICAST == 1) return arrive_as_warp(memory.empty[slot]);
    __syncwarp();
    if (lane() < MULTICAST) memory.empty[slot].arrive_in(lane());
  }
  // A warpgroup that lies past the tile's end only keeps the ring turning.
  DEVICE void skip_tile() {
    NO_UNROLL for (int left = steps; left--; next_stage(left)) release(ring.slot);
  }
  DEVICE const u8* panel(int block) const { return memory.weights[ring.slot][group * BLOCKS + block]; }
  // The operands of a step's i-th instruction.
  DEVICE u32 tokens(u32 slot, int i) const { return first_tokens + slot * (TOKENS * STEP_BYTES / 16) + i / 4 * TOKENS * 8 + i % 4 * 2; }
  DEVICE u32 weights(u32 slot, int panel, int i) const { return first_weights + (slot * PANELS + panel) * 512 + 2 * i; }
};
