// The decode kernel's parameters, arguments and shared memory, and what each CTA computes.
PARAMETER(int, K_BLOCK);
PARAMETER(int, PANEL_BYTES);
PARAMETER(bool, SQUARE_BLOCKS);  // the weights have a scale for each 128x128
PARAMETER(bool, ROW_SCALES);     // or a float32 for each row, in the plain order
PARAMETER(bool, BLOCK_SCALES);   // each K block's part is multiplied by its token's scale
PARAMETER(Type, SOURCE);         // of x
PARAMETER(Type, INPUT);          // of the token, as the MMA reads it
PARAMETER(int, INPUT_BLOCK);     // elements of the token that share a scale; 0 for a row, or if there is none
PARAMETER(bool, INPUT_E8M0);
PARAMETER(Type, OUT);
PARAMETER(bool, GATE_UP);  // else it is down
PARAMETER(bool, GATED);    // each strip of gate rows is followed by the strip of their up rows
PARAMETER(ActivationFunction, ACTIVATION);
PARAMETER(bool, SPREADS);  // gate_up deals out its CTAs only once it knows which pairs are live
PARAMETER(int, WARPGROUPS);
PARAMETER(int, DEPTH);        // of each warp's ring
PARAMETER(int, PASSES);       // in each of which a thread stages 16 elements of the token
PARAMETER(int, FIXED_BYTES);  // room for `Shared`,
PARAMETER(int, ITEM_BYTES);   // and the size of an `Item`

#include "dequant/fragments.cuh"
#include "router/top_k.cuh"

constexpr bool ROUTES = PARTIALS;  // It finds the top k itself.
constexpr int WARPS = 4 * WARPGROUPS, THREADS = 32 * WARPS, LISTED_PAIRS = 128;
constexpr int WINDOW_BYTES = 8 * K_BLOCK * bytes_of(INPUT);

// A warp's slot in the ring has its two pieces, and then the *extras* of each: the scales and zero points of the 16
// rows that it is one half of.
constexpr int PIECE_BYTES = WEIGHT_BITS == 4 ? 512 : 1024;
constexpr int ROW_SCALE_BYTES = DEQUANTIZES * GROUPS * SCALE_BYTES, ROW_EXTRA_BYTES = ROW_SCALE_BYTES + ZEROS * GROUPS;
constexpr int SLOT_BYTES = 2 * (PIECE_BYTES + 16 * ROW_EXTRA_BYTES);

// threadIdx.x. In a loop over jobs, all that follows from the real one would be worked out first, and spilled.
DEVICE u32 own_thread() { return SPREADS ? fresh_thread() : threadIdx.x; }

// A barrier, before which `digest` is worked out. The assembler would put that off until after a wait, where time
// counts.
DEVICE void sync_after(u32 digest) { __syncthreads_or(digest); }
DEVICE u32 digest_of(const void* global) { return u32(u64(global)) + u32(u64(global) >> 32); }

// Division by multiplying. It is exact for dividends below 2^12 whose product with the divisor is below 2^20.
struct Divisor {
  u32 value, inverse;
  DEVICE Divisor(u32 value, u32 inverse) : value(value), inverse(inverse) {}
  DEVICE Divisor(u32 value) : Divisor(value, ceil_div(1 << 20, value)) {}
  DEVICE u32 quotient(u32 x) const { return x * inverse >> 20; }
  DEVICE u32 remainder(u32 x) const { return x - quotient(x) * value; }
};

struct Weights {
  const u32* panels;
  Scales<SQUARE_BLOCKS && WEIGHT_SCALE == E8M0> scales;  // of square blocks, or of rows
  const float* bias;
};

struct Args {
  Weights routed, shared_expert;
  SharedPanels shared_panels;
  int shared_index;  // the expert that stands for the shared one, or -1
  u32 expert_words;  // of one expert's panels
  const u8* x;       // a row for each token, or for down each pair
  i64 x_row;
  Scales<INPUT_E8M0> x_scales;
  Routing routing;
  Router router;  // with ROUTES, in place of the ids and the weights
  Array weights, add;
  void* out;  // a row for each pair, or for down each token
  i64 add_row, out_row, out_column;
  Pairing pairing;
  int n, k;  // n counts channels
  Divisor k_blocks;
  u32 units;  // that the CTAs share out: strips, each with that of its up rows
  int slots;  // of a token: top_k, and one more for a shared expert
  Activation activation;
  // The CTAs of one pair, or for down of one token; with SPREADS, the fewest. With ROUTES, the shared expert's follow
  // all others.
  u32 shares, routed_ctas, shared_shares;
  u32 items_at, totals_at, factors_at, biases_at, parts_at;  // in shared memory
  u32 planes;                                                // of 64 parts, that there is room for
};

DEVICE Weights weights_of(const Args& args, u32 expert) {
  if (expert == args.shared_index) return args.shared_expert;
  Weights own = args.routed;
  own.panels += u64(expert) * args.expert_words;
  own.scales.data += expert * own.scales.group_stride;
  own.bias += own.bias ? i64(expert) * args.n << GATED : 0;
  return own;
}

// In words: for gate_up within its one expert, and for down from the first routed expert's panels.
using Offset = Either<GATE_UP, u32, i64>::Type;
constexpr int OFFSET_LISTS = 1 + (ROW_SCALE_BYTES > 0) + ZEROS;
constexpr bool PIECE_SCALES = SQUARE_BLOCKS || WIDE_ROWS;

// Where an item's pieces lie.
struct Item {
  Offset offsets[OFFSET_LISTS][8];  // of the codes, the scales and the zero points
#if SQUARE_BLOCKS
  float scales[8];
#elif WIDE_ROWS
  alignas(16) bool wide[8];
#endif
};
static_assert(sizeof(Item) == ITEM_BYTES);

// The `own`-th of `shares` CTAs takes some units, over the K blocks of `slots` experts. Its items go window by window,
// so that a panel's K block is read at about one time. A *cell* is a row of one slot.
struct Share {
  u32 token, slots, first_unit;
  Divisor strips, k_blocks;
  u32 windows;

  DEVICE Share(const Args& args, u32 token, u32 slots, u32 own, u32 shares)
      : token(token),
        slots(slots),
        first_unit(own * (args.units / shares) + min(own, args.units % shares)),
        strips((args.units / shares + (own < args.units % shares)) << GATED),
        k_blocks(args.k_blocks),
        windows(ceil_div(slots * k_blocks.value, 8)) {}
  DEVICE u32 items() const { return windows * strips.value; }
  DEVICE u32 cells() const { return slots * strips.value * 8; }
  DEVICE u32 channel_of(u32 strip) const { return 8 * (first_unit + (strip >> GATED)); }
  DEVICE u32 panel_of(u32 strip) const { return (channel_of(strip) / 64 << GATED) + (strip & GATED); }
  DEVICE int plain_row(const Args& args, u32 strip, int channel) const {
    return GATED ? paired_row(args.pairing, args.n, channel, strip & 1) : channel;
  }
};

// A live slot of down's token.
struct Slot {
  int index, expert;
  float weight;
};

constexpr int SLOT_BATCH = 9;  // that the weighted sum loads at a time

struct Shared {
  u8 ring[DEPTH][WARPS][SLOT_BYTES];
  float token_scales[PASSES * THREADS / 8];  // for each K block
  u32 amaxes[32];                            // of each row of the token
  int experts[LISTED_PAIRS];                 // of gate_up's pairs
  Slot slots[ceil_div(32, SLOT_BATCH) * SLOT_BATCH];
  u32 live_slots;
  // What is needed after the main loop, which has no registers to spare for it.
  Share share;
  u32 slot;
};
static_assert(sizeof(Shared) <= FIXED_BYTES && FIXED_BYTES % 1024 == 0);

extern __shared__ __align__(1024) u8 shared_bytes[];
#define shared (*(Shared*)shared_bytes)
// What follows it is as large as the layer needs. The token has a swizzled tile for each window, a K block in each row.
DEVICE u8* shared_token() { return shared_bytes + FIXED_BYTES; }
DEVICE Item* shared_items(const Args& args) { return (Item*)(shared_bytes + args.items_at); }
DEVICE float* shared_floats(u32 at) { return (float*)(shared_bytes + at); }
