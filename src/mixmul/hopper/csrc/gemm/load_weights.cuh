// The weights warp: picks this CTA's tiles, announces them, and streams their panels into the pipeline.

// Weights that meet few tokens are soon done with, and should not push the tokens, or rows yet to be summed, out of L2.
constexpr bool READ_ONCE = TILE_M <= 32 || FUSED_SUM || (!GROUPED && TILE_M * PANELS < 512);
// K blocks that are drawn into L2 before the previous kernel ends. Only a HALF_SM kernel starts early enough for many:
// beside the quantiser, a large tile's would only delay that.
constexpr int PREFETCHED = HALF_SM ? 6 : 1, GUESSED = 4;

// A preshuffled panel's K blocks follow one another in memory, each as the main loop reads it.
DEVICE const u8* panel_at(const Args& args, const Tile& tile, int panel, int k_block) {
  return array_of(args, tile.group, args.panels, args.shared_expert.panels) +
         ((i64(tile.group) * panels_of(args) + tile.panel + panel) * ceil_div(args.k, K_BLOCK) + k_block) * PANEL_BYTES;
}
DEVICE int live_panels(const Args& args, const Tile& tile) { return min(panels_of(args) - tile.panel, PANELS); }
// One that lies past the end loads the last rows, and stores nothing.
constexpr int SLIVER_BYTES = WEIGHT_BYTES % PANEL_BYTES;
DEVICE const u8* sliver_at(const Args& args, const Tile& tile, int k_block) {
  const u32 row = min(sliver_row(args, tile), 64 * panels_of(args) - SLIVER);
  return panel_at(args, tile, row / 64 - tile.panel, k_block) + row % 64 * (PANEL_BYTES / 64);
}

// `first` is the K block of the tile's first panel, and the panels lie `apart` bytes from one another.
DEVICE void load_panels(const Args& args, Shared& memory, const Tile& tile, int live, const u8* first, u64 apart,
                        const u8* sliver, int k_block, u32 stage) {
  Barrier& full = memory.full[stage];
  u8* to = memory.weights[stage];
  full.arrive_expecting(live * PANEL_BYTES + SLIVER_BYTES);
  if constexpr (SLIVER) bulk_load<1, READ_ONCE>(to + PANELS * PANEL_BYTES, sliver, SLIVER_BYTES, full);
  // The CTAs of a cluster bring the panels in turn, or each its share of a lone one.
  if constexpr (PANELS < MULTICAST && !PLAIN) {
    const u32 bytes = PANEL_BYTES / MULTICAST, own = cluster_rank() * bytes;
    return bulk_load<MULTICAST, READ_ONCE>(to + own, first + own, bytes, full);
  }
  UNROLL_FOR (int i = 0; i < ceil_div(PANELS, MULTICAST); ++i) {
    const int p = i * MULTICAST + (MULTICAST > 1 ? cluster_rank() : 0);
    if (p > 0 && p >= live) break;
    if constexpr (PLAIN)
      tma_load<MULTICAST>(to + p * PANEL_BYTES, args.weight_map, k_block * (PANEL_BYTES / 64), (tile.panel + p) * 64,
                          tile.group, full);
    else bulk_load<MULTICAST, READ_ONCE>(to + p * PANEL_BYTES, first + p * apart, PANEL_BYTES, full);
  }
}

// The rows' factors lie in the panels' order.
DEVICE void load_factors(const Args& args, const Tile& tile, int live, TileInfo& info, Barrier& full) {
#if SWAP_AB
  full.expect(live * 256);
  bulk_load<1>(info.weight_scale, scale_of(args, args.row_scales, tile.group, tile.panel * 64, 0), live * 256, full);
#endif
}

// The previous kernel may still be writing these weights, so they must not be read yet. Drawing them into L2 is safe:
// its writes go to the same lines there.
DEVICE void prefetch_panels(const Args& args, const Tile& tile, KRange k_blocks) {
  const int live = live_panels(args, tile), ahead = min(k_blocks.count, PREFETCHED);
  // A loop within one thread's branch would keep the loading loop out of the uniform registers.
  ROLLED_FOR (int p = 0; p < live; ++p) {
    const u8* from = panel_at(args, tile, p, k_blocks.first);
    if (!PLAIN && elect()) prefetch_bytes<true>(from, ahead * PANEL_BYTES);
    ROLLED_FOR (int k = 0; PLAIN && k < ahead; ++k)
      if (elect())
        tma_prefetch(args.weight_map, (k_blocks.first + k) * (PANEL_BYTES / 64), (tile.panel + p) * 64, tile.group);
  }
  if (SLIVER && elect()) prefetch_bytes<true>(sliver_at(args, tile, k_blocks.first), SLIVER_BYTES);
}
DEVICE void prefetch_scales(const Args& args, const Tile& tile, KRange k_blocks) {
  const int live = live_panels(args, tile);
  if (SQUARE_BLOCKS && lane() < live)
    ROLLED_FOR (int k = 0; k < k_blocks.count + 7; k += 8)
      prefetch_line(scale_of(args, args.weight_scales, tile.group, weight_row(args, tile.panel + lane(), 0) / 128,
                             k_blocks.first + min(k, k_blocks.count - 1)));
  if (args.row_scales.data && lane() * 8 < min(args.n - tile.panel * 64, TILE_N))
    prefetch_line(scale_of(args, args.row_scales, tile.group, tile.panel * 64 + lane() * 8, 0));
}

// While the pairs are being sorted the memory is idle. So draw into L2 the start of a tile that some CTA will need.
// The routing is older than the sort, which is the previous kernel.
DEVICE void prefetch_unsorted(const Args& args) {
  const auto [pair, column] = args.columns.divide(blockIdx.x);
  if (pair >= args.m) return;
  const Tile tile = {args.routing.expert(pair), int(column * PANELS)};
  if (tile.group >= 0 && elect())
    ROLLED_FOR (int p = 0; p < live_panels(args, tile); ++p)
      prefetch_bytes<false>(panel_at(args, tile, p, 0), min(ceil_div(args.k, K_BLOCK), GUESSED) * PANEL_BYTES);
}

DEVICE void announce(PipelineState<TILE_SLOTS>& slot, const Tile& tile) {
  shared.retired[slot.index].wait(slot.phase ^ 1);
  if (lane() == 0) shared.infos[slot.index].tile = tile, shared.announced[slot.index].arrive();
  slot.advance();
}

// The next tile, in lane 0. The assembler would share a plain addition among the lanes, and wait for it on the spot.
DEVICE u32 claim(const Args& args) { return lane() == 0 ? atomicInc((u32*)args.next_tile, 0x7FFFFFFF) : 0; }

DEVICE void load_weights(const Args& args) {
  if (PLAIN && lane() == 0) prefetch_map(args.weight_map);
  if constexpr (GROUPED) await_barriers();
  if (GATE_UP && READ_ONCE && args.counts.data) prefetch_unsorted(args);
  if (GROUPED && !args.settled) await_previous_kernel();
  const TileScheduler tiles(args);
  const KRange k_blocks = k_range(args);
  const bool claims = GROUPED && CLUSTER == 1 && args.next_tile;
  // Tiles that are dealt out go to as few CTAs as finish in the same number of rounds: a last, nearly empty round
  // could not keep the memory busy. A dense GEMM is launched so.
  u32 takers = gridDim.x / CLUSTER, index = blockIdx.x / CLUSTER;
  if (GROUPED && !claims && tiles.count > takers) takers = ceil_div(tiles.count, ceil_div(tiles.count, takers));
  if (GROUPED && index >= takers) index = tiles.count;
  // Other CTAs will wait for this one's tiles, so none may be its own before it runs.
  if constexpr (FUSED_SUM) takers = 0, index = uniform(claim(args));

  // A short GEMM's time is mostly the way to its first bytes, so those are asked for while the barriers are set up.
  if constexpr (!GROUPED) {
    const Tile first = tiles.at(args, index);
    prefetch_panels(args, first, k_blocks);
    if constexpr (HALF_SM) prefetch_scales(args, first, k_blocks);
    await_barriers();
  }

  // Not in one thread's branch, for the same reason as in `prefetch_panels`.
  const u64 apart = u64(ceil_div(args.k, K_BLOCK)) * PANEL_BYTES;
  Shared& memory = held_shared();
  PipelineState<STAGES> pipe;
  PipelineState<TILE_SLOTS> slot;
  bool uncounted = GATE_UP && args.head_start.groups;
  while (index < tiles.count) {
    const Tile tile = tiles.at(args, index);
    u32 next = index;
    if (FUSED_SUM && tile.group == SUM_TILE) {
#if FUSED_SUM
      announce(slot, tile);
      next = claim(args);
      load_rows(args, memory, tile, tiles.column.count, pipe);
#endif
    } else if (!GROUPED || tile.rows > 0) {
      TileInfo& filling = memory.infos[slot.index];
      announce(slot, tile);
      if (index < takers && GROUPED && args.settled) prefetch_scales(args, tile, k_blocks);
      if (index < takers && !GROUPED) await_inputs();
      const int live = live_panels(args, tile);
      const u8 *panels = panel_at(args, tile, 0, k_blocks.first), *sliver = sliver_at(args, tile, k_blocks.first);
      const auto load = [&](int from, int to) {
        ROLLED_FOR (int k = from; k < to; ++k) {
          memory.empty[pipe.index].wait(pipe.phase ^ 1);
          if (LATE_START && k + LEAD + 1 >= k_blocks.count && index + takers >= tiles.count) let_next_kernel_start();
          if (elect()) {
            if (ROW_FACTORS && k == 0) load_factors(args, tile, live, filling, memory.full[pipe.index]);
            if constexpr (TOKENS_WITH_WEIGHTS) copy_tokens(args, memory, tile, k_blocks.first + k, pipe.index);
            load_panels(args, memory, tile, live, panels, apart, sliver, k_blocks.first + k, pipe.index);
          }
          panels += PANEL_BYTES;
          sliver += PANEL_BYTES;
          pipe.advance();
        }
      };
      // Claimed late, so that tiles with the same weights start together and meet in L2. Within a loop, the next turn
      // would wait for the answer.
      const int early = claims ? max(k_blocks.count - 3, 0) : 0;
      load(0, early);
      if (claims) next = claim(args);
      load(early, k_blocks.count);
      // After the loads, so that the tile before is long finished.
      if (uncounted && tile.group >= args.head_start.groups) {
        count_head_start(args, slot);
        uncounted = false;
      }
    } else if (claims) next = claim(args);
    index = takers + __shfl_sync(WARP, next, 0);
  }
  announce(slot, {0, 0, 0, NO_MORE});
  if (uncounted) count_head_start(args, slot);
}
