// The main loop without SWAP_AB, for block-scaled FP8 with many tokens. A warpgroup's 64 tokens are the MMA's rows, and
// MMA_N weight rows its columns. So a thread needs two token scales for each K block, where the other loops need one
// for every two sums.
using Sums = Values;
constexpr int MMA_PANELS = MMA_N / 64;

struct KBlock {
  u32 stage;
  float rows[2];  // the scales of the thread's two tokens,
  float4 panels;  // and of the weights

  KBlock() = default;
  DEVICE KBlock(const Consumer& c) : stage(c.pipe.index) {
    c.await_stage();
    const float* scales = c.memory.scales[stage][0];
    UNROLL_FOR (int i = 0; i < 2; ++i) rows[i] = scales[c.warpgroup * 64 + upper_row() + 8 * i];
    panels = *(const float4*)(scales + TILE_M);
  }
  DEVICE void start(const Consumer& c, int mma_tile, Sums& part) const {
    mma_fence();
    UNROLL_FOR (int j = 0; j < 4; ++j)
      mma(part, c.tokens(stage, j) + c.warpgroup * 512, c.weights(stage, MMA_PANELS * mma_tile, j), j > 0);
    mma_commit();
  }
  // Waits for a tile's MMAs, behind which `Later` more have been started, and adds their part to the sums.
  template <bool First, int Later> DEVICE void add(const Consumer& c, int mma_tile, Sums& part, Sums& sums) const {
    // Two panels lie in one scale block, unless they are a gate's and an up's, or a tile has an odd number.
    float factors[ceil_div(MMA_N, 64)][2];
    UNROLL_FOR (int i = 0; i < 2 * ceil_div(MMA_N, 64); ++i) {
      const int panel = GATED || PANELS % 2 || i / 2 == PANELS ? i / 2 : 0;
      factors[i / 2][i % 2] = rows[i % 2] * ((const float*)&panels)[MMA_PANELS * mma_tile + panel];
    }
    mma_wait<Later>();
    pin(part);
    if (mma_tile == MMA_TILES - 1) c.release(stage, BULK_SCALES && !INPUT_E8M0 ? bits_of(factors[0]) : 0);
    UNROLL_FOR (int i = 0; i < MMA_N / 2; ++i) sums[i] = fmaf(part[i], factors[i / 32][i / 2 % 2], First ? 0 : sums[i]);
    pin(sums);
  }
};

// `meanwhile(mma_tile)` runs beside that tile's MMAs, and in a `First` K block can still read its old sums. The next K
// block's wait and scales go beside the last one's, but the widest leaves no registers for them.
template <int Run, bool First = false> DEVICE void multiply_run(Consumer& c, Sums (&sums)[MMA_TILES], auto meanwhile) {
  constexpr bool EARLY = MMA_N <= 160;
  KBlock next;
  UNROLL_FOR (int i = 0; i < Run; ++i) {
    const KBlock k_block = i > 0 && EARLY ? next : KBlock(c);
    UNROLL_FOR (int b = 0; b < MMA_TILES; ++b) {
      Sums part;
      k_block.start(c, b, part);
      meanwhile(b);
      if (b == MMA_TILES - 1) c.pipe.advance();
      if (EARLY && b == MMA_TILES - 1 && i + 1 < Run) next = KBlock(c);
      k_block.add<First, 0>(c, b, part, sums[b]);
    }
  }
}

// A small tile has registers for two parts, so a K block's MMAs start before those of the K block before are added up.
template <int Run> DEVICE void multiply_ahead(Consumer& c, Sums& sums) {
  KBlock k_blocks[2];
  Sums parts[2];
  UNROLL_FOR (int i = 0; i < Run; ++i) {
    k_blocks[i % 2] = KBlock(c);
    k_blocks[i % 2].start(c, 0, parts[i % 2]);
    c.pipe.advance();
    if (i > 0) k_blocks[1 - i % 2].add<false, 1>(c, 0, parts[1 - i % 2], sums);
  }
  k_blocks[1 - Run % 2].add<false, 0>(c, 0, parts[1 - Run % 2], sums);
}

// In runs of straight code: the assembler keeps no MMA in flight from one turn of a loop to the next.
constexpr int LONGEST_RUN = GROUPED ? 2 : 8;
template <int Run = LONGEST_RUN> DEVICE void multiply_k_blocks(Consumer& c, Sums (&sums)[MMA_TILES], int left) {
  const auto run = [&] {
    if constexpr (MMA_TILES == 1 && 3 * MMA_N / 2 + 24 <= CONSUMER_REGISTERS) multiply_ahead<Run>(c, sums[0]);
    else multiply_run<Run>(c, sums, [](int) {});
  };
  if constexpr (Run == LONGEST_RUN)
    ROLLED_FOR (; left >= Run; left -= Run) run();
  else if (left & Run) run();
  if constexpr (Run > 1) multiply_k_blocks<Run / 2>(c, sums, left);
}

// A large tile's sums are stored while the next tile's first MMAs run. The other epilogues need too many registers.
constexpr bool OVERLAPS = (STORE_BUFFERS || FRAGMENT_ORDER) && !GATE_UP && TILE_N > 128 && SPLIT_K == 1;
// An SM stores only 32 bytes a cycle. So where that costs the consumers little, the first of two MMA tiles leaves
// sooner still, beside its own tile's last MMAs. A tile of one K block has no time for either.
constexpr bool SPREADS = (STORE_WARPS || FRAGMENT_ORDER) && MMA_TILES == 2;

DEVICE void consume(const Args& args, int warpgroup) {
  Consumer c = {held_shared(), {}, warpgroup, k_range(args).count};
  Epilogue epilogue = {{c.memory, warpgroup}};
  Sums sums[MMA_TILES];
  int unfinished = -1;  // the slot of the tile that `sums` holds
  const bool spreads = SPREADS && c.k_blocks > 1;
  const auto finish_earlier = [&](int mma_tile, bool stored) {
    if (unfinished >= 0 && (mma_tile > 0 || !stored)) epilogue.finish(args, unfinished, mma_tile, sums);
    if (mma_tile == MMA_TILES - 1) unfinished = -1;
  };
  u32 reduced = 0;
  for (PipelineState<TILE_SLOTS> slot;; slot.advance()) {
    c.memory.announced[slot.index].wait(slot.phase);
    const Tile& tile = c.memory.infos[slot.index].tile;
    const bool summing = FUSED_SUM && uniform(tile.group) == SUM_TILE;
    const int rows = summing ? 0 : uniform(tile.rows);
    if (64 * warpgroup < rows) {
#if SPLIT_K > 1
      offer_partials(warpgroup);
#endif
      if constexpr (OVERLAPS) multiply_run<1, true>(c, sums, [&](int mma_tile) { finish_earlier(mma_tile, SPREADS); });
      else
        UNROLL_FOR (int i = 0; i < MMA_TILES * MMA_N / 2; ++i) sums[i % MMA_TILES][i / MMA_TILES] = 0;
      multiply_k_blocks(c, sums, c.k_blocks - OVERLAPS - spreads);
      if (spreads)
        multiply_run<1>(c, sums, [&](int mma_tile) {
          if (mma_tile > 0) epilogue.finish(args, slot.index, 0, sums);
        });
#if SPLIT_K > 1
      reduce_partials(sums[0], warpgroup, reduced % 2);
      ++reduced;
      // A `continue` here would push the main loop out of the uniform registers.
      if (!finishes(warpgroup)) arrive_as_warp(c.memory.retired[slot.index]);
      else
#endif
        unfinished = slot.index;
      if (OVERLAPS && spreads == SPREADS) continue;
    }
    UNROLL_FOR (int b = 0; b < MMA_TILES; ++b) finish_earlier(b, spreads);
    if (rows == NO_MORE) break;
    if (64 * warpgroup < rows) continue;
#if FUSED_SUM
    if (summing) sum_tile(args, c, tile);
#endif
    if (!summing) c.await_stage(), c.skip_tile();
    arrive_as_warp(c.memory.retired[slot.index]);
  }
  epilogue.staged.close();
}
