// A consumer warpgroup with SWAP_AB: for each tile that is announced, a main loop and then the epilogue.

// The main loop for W tokens. It depends on what happens to the weights before the MMAs, and to the sums after them.
template <int W>
DEVICE void multiply_width(const Args& args, Consumer& c, const Tile& tile, Totals& totals, auto meanwhile) {
  if constexpr (SCALES_SUMS && (PLAIN || GROUP_K < 128 || free_when_promoting(W) < 0))
    multiply_by_group<W>(args, c, tile, totals);
  else if constexpr (SCALES_SUMS || (DEQUANTIZES && PROMOTE)) multiply_dequantizing_promoting<W>(args, c, tile, totals);
  else if constexpr (DEQUANTIZES && MMAS_PER_SPAN == 2 && W <= 16) multiply_dequantizing_by_warp<W>(c, totals);
  else if constexpr (DEQUANTIZES) multiply_dequantizing<W>(c, totals);
  else if constexpr (PROMOTE) multiply_promoting<W>(args, c, tile, totals);
  else multiply_through<W>(c, totals, meanwhile);
}

// Runs the narrowest loop that holds the tile's rows, found by halving the widths from First to Last.
template <int First, int Last> DEVICE void multiply_narrowest(const Args& args, Consumer& c, const Tile& tile, int rows,
                                                              Totals& totals, auto meanwhile) {
  constexpr int MIDDLE = (First + Last) / 32 * 16;
  // Each loop takes a third of a second to compile, so the widest tiles have only every other narrow one.
  constexpr bool SKIPS = TILE_M > 128 && Last <= 96 && Last - First == 16;
  if constexpr (First == Last || SKIPS) multiply_width<Last>(args, c, tile, totals, meanwhile);
  else if (rows > MIDDLE) multiply_narrowest<MIDDLE + 16, Last>(args, c, tile, rows, totals, meanwhile);
  else multiply_narrowest<First, MIDDLE>(args, c, tile, rows, totals, meanwhile);
}

DEVICE void multiply(const Args& args, Consumer& c, const TileInfo& info, int rows, Totals& totals, auto meanwhile) {
  const Tile& tile = info.tile;
  const bool idle = WARPGROUPS > 1 && uniform(tile.panel) + c.warpgroup * MMA_TILES >= panels_of(args);
  c.await_stage();
  if (idle) return multiply_nothing(c, totals);
  // The rows' factors come with the first K block.
  if constexpr (WIDE_ROWS)
    if (uniform(__float_as_int(info.weight_scale[c.warpgroup * MMA_TILES * 64])) < 0)
      return multiply_by_group<TILE_M>(args, c, tile, totals);
  constexpr int NARROWEST = GROUPED && !(PLAIN && DEQUANTIZES) ? least(16, TILE_M) : TILE_M;
  multiply_narrowest<NARROWEST, TILE_M>(args, c, tile, rows, totals, meanwhile);
}

DEVICE void consume(const Args& args, int warpgroup) {
  if constexpr (FUSION == QUANTIZE_ROWS) find_row_scales(args);
  Consumer consumer = {held_shared(), {}, warpgroup, k_range(args).count};
  __builtin_assume(consumer.k_blocks > 0);
  u32 tiles = 0;
  Epilogue epilogue = {{consumer.memory, warpgroup}};
  for (PipelineState<TILE_SLOTS> slot;; slot.advance()) {
    shared.announced[slot.index].wait(slot.phase);
    const TileInfo& info = shared.infos[slot.index];
    const int rows = uniform(info.tile.rows);
    if (rows == NO_MORE) break;
#if FUSED_SUM
    if (uniform(info.tile.group) == SUM_TILE) {
      sum_tile(args, consumer, info.tile);
      arrive_as_warp(shared.retired[slot.index]);
      continue;
    }
#endif
#if SPLIT_K > 1
    offer_partials();
#endif
    Totals totals;
    multiply(args, consumer, info, rows, totals, [&] { epilogue.store_next_piece(args); });
#if SPLIT_K > 1
    Shares shares;
    reduce_partials(totals, shares, info.tile.rows, tiles % 2);
    ++tiles;
    epilogue.finish(args, info, shares[0]);
#else
    epilogue.finish(args, info, totals[0]);
#endif
    arrive_as_warp(shared.retired[slot.index]);
  }
  epilogue.store_rest(args);
  epilogue.staged.close();
}
