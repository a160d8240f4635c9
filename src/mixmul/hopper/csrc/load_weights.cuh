// The weights warp: picks this block's tiles, announces them, and streams their panels into the ring.

// Weights that meet few tokens are soon done with, and should not push the tokens out of L2.
constexpr bool READ_ONCE = TOKENS <= 32 || (!GROUPED && TOKENS * PANELS < 512);
// Steps that are drawn into L2 before the previous kernel ends. Only a lean kernel starts early enough for many.
constexpr int PREFETCHED = LEAN ? 6 : 1, GUESSED = 4;

// A preshuffled panel's steps follow one another in memory, each as the main loop reads it.
DEVICE const u8* panel_at(const Args& args, const Tile& tile, int panel, int step) {
  return args.panels + ((i64(tile.group) * panels_of(args) + tile.panel + panel) * ceil_div(args.k, 128) + step) * PANEL_BYTES;
}
DEVICE int live_panels(const Args& args, const Tile& tile) { return min(panels_of(args) - tile.panel, PANELS); }

// `first` is the step of the tile's first panel, and the panels lie `apart` bytes from one another.
DEVICE void load_panels(const Args& args, Shared& memory, const Tile& tile, int live, const u8* first, u64 apart, int step, u32 slot) {
  Barrier& full = memory.full[slot];
  full.arrive_expecting(live * PANEL_BYTES);
  // The blocks of a cluster bring the panels in turn, or each its share of a lone one.
  if constexpr (PANELS < MULTICAST && !PLAIN) {
    const u32 bytes = PANEL_BYTES / MULTICAST, own = cluster_rank() * bytes;
    return copy_bytes<MULTICAST, READ_ONCE>(memory.weights[slot][0] + own, first + own, bytes, full);
  }
  UNROLL for (int i = 0; i < ceil_div(PANELS, MULTICAST); ++i) {
    const int p = i * MULTICAST + (MULTICAST > 1 ? cluster_rank() : 0);
    if (p > 0 && p >= live) break;
    if constexpr (PLAIN) copy_box<MULTICAST>(memory.weights[slot][p], args.weight_map, step * (PANEL_BYTES / 64), (tile.panel + p) * 64, tile.group, full);
    else copy_bytes<MULTICAST, READ_ONCE>(memory.weights[slot][p], first + p * apart, PANEL_BYTES, full);
  }
}

// Folded rows' factors lie in the panels' order.
DEVICE void load_factors(const Args& args, const Tile& tile, int live, Record& record, Barrier& full) {
#if !MANY_ROWS
  full.expect(live * 256);
  copy_bytes<1>(record.weight_scale, args.row_scales.at(tile.group, tile.panel * 64, 0), live * 256, full);
#endif
}

// The previous kernel may still be writing these weights, so they must not be read yet. Drawing them into L2 is safe:
// its writes go to the same lines there.
DEVICE void prefetch_panels(const Args& args, const Tile& tile, Steps steps) {
  const int live = live_panels(args, tile), ahead = min(steps.count, PREFETCHED);
  // A loop within one thread's branch would keep the loading loop out of the uniform registers.
  NO_UNROLL for (int p = 0; p < live; ++p) {
    const u8* from = panel_at(args, tile, p, steps.first);
    if (!PLAIN && elect()) prefetch_bytes<true>(from, ahead * PANEL_BYTES);
    NO_UNROLL for (int k = 0; PLAIN && k < ahead; ++k)
      if (elect()) prefetch_box(args.weight_map, (steps.first + k) * (PANEL_BYTES / 64), (tile.panel + p) * 64, tile.group);
  }
}
DEVICE void prefetch_scales(const Args& args, const Tile& tile, Steps steps) {
  const int live = live_panels(args, tile);
  if (SQUARES && lane() < live)
    NO_UNROLL for (int k = 0; k < steps.count + 7; k += 8)
      prefetch_line(args.weight_scales.at(tile.group, weight_row(args, tile.panel + lane(), 0) / 128, steps.first + min(k, steps.count - 1)));
  if (args.row_scales.data && lane() * 8 < min(args.n - tile.panel * 64, ROWS))
    prefetch_line(args.row_scales.at(tile.group, tile.panel * 64 + lane() * 8, 0));
}

// While the pairs are being sorted the memory is idle. So draw into L2 the start of a tile that some block will need.
// The routing is older than the sort, which is the previous kernel.
DEVICE void prefetch_unsorted(const Args& args) {
  const u32 columns = ceil_div(panels_of(args), PANELS), pair = blockIdx.x / columns;
  if (pair >= args.m) return;
  const Tile tile = {args.routing.expert(pair), int(blockIdx.x % columns * PANELS)};
  if (tile.group >= 0 && elect())
    NO_UNROLL for (int p = 0; p < live_panels(args, tile); ++p) prefetch_bytes<false>(panel_at(args, tile, p, 0), min(ceil_div(args.k, 128), GUESSED) * PANEL_BYTES);
}

DEVICE void announce(Ring<RECORDS>& record, const Tile& tile) {
  shared.retired[record.slot].wait(record.parity ^ 1);
  if (lane() == 0) shared.records[record.slot].tile = tile, shared.announced[record.slot].arrive();
  record.advance();
}

DEVICE void load_weights(const Args& args) {
  if (PLAIN && lane() == 0) prefetch_map(args.weight_map);
  if (GATED && READ_ONCE && args.counts.data) prefetch_unsorted(args);
  if (GROUPED && !args.settled) await_previous_kernel();
  const Tiles tiles(args);
  const Steps steps = steps_of(args);
  const bool claims = GROUPED && CLUSTER == 1 && args.next_tile;
  // Tiles that are dealt out go to as few blocks as finish in the same number of rounds: a last, nearly empty round
  // could not keep the memory busy.
  u32 takers = gridDim.x / CLUSTER, index = blockIdx.x / CLUSTER;
  if (!claims && tiles.count > takers) takers = ceil_div(tiles.count, ceil_div(tiles.count, takers));
  if (index >= takers) index = tiles.count;

  // Not in one thread's branch, for the same reason as in `prefetch_panels`.
  const u64 apart = u64(ceil_div(args.k, 128)) * PANEL_BYTES;
  Shared& memory = held_shared();
  Ring<STAGES> ring;
  Ring<RECORDS> record;
  while (index < tiles.count) {
    const Tile tile = tiles.at(args, index);
    u32 next = index;
    if (!GROUPED || tile.rows > 0) {
      Record& filling = memory.records[record.slot];
      announce(record, tile);
      if (index < takers && (GROUPED ? args.settled : LEAN)) prefetch_scales(args, tile, steps);
      if (index < takers && !GROUPED) {
        prefetch_panels(args, tile, steps);
        await_inputs();
      }
      const int live = live_panels(args, tile);
      const u8* panels = panel_at(args, tile, 0, steps.first);
      NO_UNROLL for (int k = 0; k < steps.count; ++k, panels += PANEL_BYTES, ring.advance()) {
        // Claimed late, so that tiles with the same weights start together and meet in L2.
        if (claims && k == max(steps.count - 3, 0) && lane() == 0) next = atomicAdd(args.next_tile, 1);
        memory.empty[ring.slot].wait(ring.parity ^ 1);
        if (LATE_START && k + LEAD + 1 >= steps.count && index + takers >= tiles.count) let_next_kernel_start();
        if (!elect()) continue;
        if (FOLDED && k == 0) load_factors(args, tile, live, filling, memory.full[ring.slot]);
        if constexpr (TOKENS_WITH_WEIGHTS) copy_tokens(args, memory, tile, steps.first + k, ring.slot);
        load_panels(args, memory, tile, live, panels, apart, steps.first + k, ring.slot);
      }
    }
    index = takers + __shfl_sync(WARP, next, 0);
  }
  announce(record, {0, 0, 0, NO_MORE});
}
