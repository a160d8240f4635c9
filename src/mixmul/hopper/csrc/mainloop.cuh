// Main loops. Each runs one tile's steps for one warpgroup, and leaves the sums in `totals`.
//
// The weights are the MMA's 64-row operand, BLOCKS panels a warpgroup, and W tokens are its columns. So a tile with few
// tokens runs a narrow instruction. Only many_rows.cuh has it the other way round.
//
// A load from shared memory queues behind the MMAs that were issued before it, the other warpgroup's too. So the loops
// load what they can before they start their own.
using Totals = Total[BLOCKS][COLUMNS / 2];

// Loops of several widths end in the same totals. The zero here is one that the compiler cannot see or move: it would
// otherwise fill the unused columns before or inside the loop, and could not place MMA registers that outlive it.
template <int W, class T> DEVICE void hand_over(Totals& totals, const T (&sums)[BLOCKS][W / 2]) {
  constexpr bool SEVERAL = GROUPED && TOKENS > 16;
  const T zero = SEVERAL ? fresh_thread() >> 30 : 0;
  UNROLL for (int b = 0; b < BLOCKS; ++b)
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) totals[b][i] = i >= W / 2 ? zero : SEVERAL && !PROMOTE ? sums[b][i] + zero : sums[b][i];
}

DEVICE void multiply_nothing(Consumer& c, Totals& totals) {
  c.skip_tile();
  UNROLL for (int b = 0; b < BLOCKS; ++b)
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) totals[b][i] = 0;
}

// The tensor core keeps only about 14 bits of an FP8 sum, so each step's part is added up in float32, with its scales.
// This holds where a thread's scales are, and those of them that `Spare` registers can hold before the MMAs start.
template <int W, int Spare> struct Promotion {
  static constexpr int GROUPS = ceil_div(W, 16), EARLY = STEP_SCALES && !STRADDLING && Spare > 0 ? least(GROUPS, Spare / 4) : 0;
  const float4 *upper, *lower;  // for the thread's two rows; entry 4 * g has the scales of tokens 16 * g onward
  float4 early[EARLY + 1];

  DEVICE void load(const Args& args, const Consumer& c, const Tile& tile, u32 slot, int block) {
#if STEP_SCALES
    const int p = c.group * BLOCKS + block, set = !SQUARES ? 0 : p << STRADDLING;
    const bool straddles = STRADDLING && block == 1 && args.pairing == HALVES;
    const int row = straddles ? ((tile.panel + p) / 2 * 64 + args.n) % 128 + upper_row() : 0;  // counted in its scale block
    upper = (const float4*)c.memory.scales[slot][set + (row >= 128)] + quad();
    lower = (const float4*)c.memory.scales[slot][set + (row + 8 >= 128)] + quad();
    UNROLL for (int g = 0; g < EARLY; ++g) early[g] = upper[4 * g];
#endif
  }
  template <class T> DEVICE void add(float (&total)[W / 2], T (&part)[W / 2]) const {
    pin(part);
    UNROLL for (int g = 0; g < GROUPS; ++g) {
      const float4 ones = {1, 1, 1, 1}, u = !STEP_SCALES ? ones : g < EARLY ? early[g] : upper[4 * g], l = STRADDLING ? lower[4 * g] : u;
      const float scales[8] = {u.x, u.y, l.x, l.y, u.z, u.w, l.z, l.w};
      UNROLL for (int i = 8 * g; i < least(8 * g + 8, W / 2); ++i) total[i] += part[i] * scales[i % 8];
    }
    pin(total);  // or the compiler delays the additions, and needs registers for two parts
  }
};
// The registers that a loop has for its sums and operands, when addresses and counters have theirs.
constexpr int ROOM = CONSUMER_REGISTERS - 24;

template <int N> DEVICE void start_panel(const Consumer& c, u32 slot, int block, Sum (&sums)[N], bool fresh) {
  mma_fence();
  UNROLL for (int j = 0; j < 4; ++j) mma(sums, c.weights(slot, c.group * BLOCKS + block, j), c.tokens(slot, j), !fresh || j > 0);
  mma_commit();
}

// Eight-bit weights, promoted. Where registers allow, both panels' MMAs are started before either is waited for.
template <int W> DEVICE void multiply_promoting(const Args& args, Consumer& c, const Tile& tile, Totals& totals) {
  constexpr int AT_ONCE = BLOCKS * (W + STEP_SCALES * W / 4) <= ROOM ? BLOCKS : 1;
  float sums[BLOCKS][W / 2] = {};
  NO_UNROLL for (int left = c.steps; left--;) {
    const u32 slot = c.ring.slot;
    c.await_stage();
    UNROLL for (int first = 0; first < BLOCKS; first += AT_ONCE) {
      Sum parts[AT_ONCE][W / 2];
      Promotion<W, (ROOM - (BLOCKS + AT_ONCE) * W / 2) / AT_ONCE> promotions[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) promotions[i].load(args, c, tile, slot, first + i);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) start_panel(c, slot, first + i, parts[i], true);
      if (first + AT_ONCE == BLOCKS) c.ring.advance();
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        if (i + 1 < AT_ONCE) mma_wait<1>();
        else mma_wait<0>();
        promotions[i].add(sums[first + i], parts[i]);
      }
    }
    c.release(slot);
  }
  hand_over<W>(totals, sums);
}

// INT8 sums, and FP8 sums with fast_accumulate, stay in the tensor core. A step's MMAs are still in flight during the
// next, so its stage is released then. That leaves the threads free for `meanwhile`.
template <int W> DEVICE void multiply_through(Consumer& c, Totals& totals, auto meanwhile) {
  Sum sums[BLOCKS][W / 2] = {};
  u32 previous = 0;
  pin(sums);
  NO_UNROLL for (int k = 0; k < c.steps; previous = c.ring.slot, c.next_stage(++k < c.steps))
    UNROLL for (int b = 0; b < BLOCKS; ++b) {
      start_panel(c, c.ring.slot, b, sums[b], false);
      if (b == 0 && (mma_wait<1>(), k > 0)) c.release(previous);
      if (b == BLOCKS - 1) meanwhile();
    }
  mma_wait<0>();
  pin(sums);
  c.release(previous);
  hand_over<W>(totals, sums);
}

// MXFP4 weights, widened in registers. Where registers allow, two panels take turns: one is widened while the other's
// MMAs run.
template <int W> DEVICE void multiply_widening(const Args& args, Consumer& c, const Tile& tile, Totals& totals) {
  constexpr int OPERANDS = 16 * BLOCK_MMAS, FREE = ROOM - (BLOCKS + PROMOTE) * W / 2 - OPERANDS, FOR_NEXT = OPERANDS + 10;
  constexpr bool AHEAD = BLOCKS == 2 && FREE >= FOR_NEXT;
  float sums[BLOCKS][W / 2] = {};
  Fragment next[4];
  if constexpr (AHEAD) Codes(c.panel(0)).widen_into(next);
  pin(sums);
  NO_UNROLL for (int left = c.steps; left--;) {
    const u32 slot = c.ring.slot;
    if constexpr (!AHEAD) c.await_stage();
    Promotion<W, FREE - AHEAD * FOR_NEXT> promotion;
    promotion.load(args, c, tile, slot, 0);
    UNROLL for (int b = 0; b < BLOCKS; ++b) {
      if (AHEAD && b == BLOCKS - 1) c.next_stage(left);
      const Codes codes(c.panel((b + AHEAD) % BLOCKS));
      Fragment a[4];
      float part[W / 2];
      if constexpr (!AHEAD) codes.widen_into(a);
      else UNROLL for (int i = 0; i < OPERANDS; ++i) a[i % 4][i / 4] = next[i % 4][i / 4];
      mma_fence();
      UNROLL for (int i = 0; i < 4 * BLOCK_MMAS; ++i) mma(PROMOTE ? part : sums[b], a[i / BLOCK_MMAS] + i % BLOCK_MMAS * 4, c.tokens(slot, i), !PROMOTE || i > 0);
      mma_commit();
      if constexpr (AHEAD) codes.widen_into(next);
      else if (b == BLOCKS - 1) c.ring.advance();
      mma_wait<0>();
      pin(a);  // The MMAs read these until now.
      if constexpr (PROMOTE) promotion.add(sums[b], part);
      else pin(sums[b]);
    }
    c.release(slot);
  }
  hand_over<W>(totals, sums);
}

#include "by_block.cuh"

// Runs the narrowest loop that holds the tile's rows, found by halving the widths from First to Last.
template <int First, int Last> DEVICE void multiply_narrowest(const Args& args, Consumer& c, const Tile& tile, int rows, Totals& totals, auto meanwhile) {
  constexpr int MIDDLE = (First + Last) / 32 * 16;
  if constexpr (First < Last) {
    if (rows > MIDDLE) multiply_narrowest<MIDDLE + 16, Last>(args, c, tile, rows, totals, meanwhile);
    else multiply_narrowest<First, MIDDLE>(args, c, tile, rows, totals, meanwhile);
  } else if constexpr (FOUR_BITS) multiply_widening<Last>(args, c, tile, totals);
  else if constexpr (PROMOTE) multiply_promoting<Last>(args, c, tile, totals);
  else multiply_through<Last>(c, totals, meanwhile);
}

DEVICE void multiply(const Args& args, Consumer& c, const Record& record, int rows, Totals& totals, auto meanwhile) {
  const Tile& tile = record.tile;
  const bool idle = WARPGROUPS > 1 && uniform(tile.panel) + c.group * BLOCKS >= panels_of(args);
  c.await_stage();
  if (idle) multiply_nothing(c, totals);
  else if constexpr (FOUR_BITS && !FOLDED) multiply_by_block<TOKENS>(args, c, tile, totals);
  // Folded rows' factors come with the first step. A negative one marks a wide range.
  else if (FOLDED && uniform(__float_as_int(record.weight_scale[c.group * BLOCKS * 64])) < 0) {
    if constexpr (FOLDED) multiply_by_block<TOKENS>(args, c, tile, totals);
  } else multiply_narrowest<GROUPED ? least(16, TOKENS) : TOKENS, TOKENS>(args, c, tile, rows, totals, meanwhile);
}
