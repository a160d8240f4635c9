// Dense results leave by TMA, which clips ragged edges. A warpgroup stages its PIECES, of up to 64 tokens by 64
// channels, a parcel at a time.
//
// A fence and a store would each hold up the warpgroup's next MMAs. So with large tiles each warpgroup has a
// sender: a loading warp that does both.
constexpr int TOKEN_PIECES = MANY_ROWS ? 1 : ceil_div(SHARE, 64), PIECES = MANY_ROWS ? PANELS : BLOCKS * TOKEN_PIECES;
static_assert(!OUT_BOXES || (PIECES % PARCEL == 0 && BUFFERS % PARCEL == 0));

DEVICE void store_parcel(const Args& args, const Tile& tile, int group, int first, const u8* from) {
  UNROLL for (int i = 0; i < PARCEL; ++i, from += PIECE_TOKENS * 128) {
    const int panel = (MANY_ROWS ? 0 : group * BLOCKS) + (first + i) / TOKEN_PIECES, token = 64 * (MANY_ROWS ? group : (first + i) % TOKEN_PIECES);
    UNROLL for (int row = 0; row < PIECE_TOKENS && row < SHARE; row += OUT_BOX_ROWS)
      store_box(args.out_map, (tile.panel + panel) * 64, tile.first_row + token + row, tile.group, from + row * 128);
  }
  commit_stores();
}

// A multiplying warpgroup's view of its staging buffers. `stage(i, piece)` writes a parcel's i-th piece.
struct Outlet {
  Shared& memory;
  int group;
#if SENDERS
  Ring<PARCELS> ring;

  DEVICE void send(const Args&, const Tile&, int, auto stage) {
    memory.drained[group][ring.slot].wait(ring.parity ^ 1);
    UNROLL for (int i = 0; i < PARCEL; ++i) stage(i, memory.staging[group][ring.slot * PARCEL + i]);
    arrive_as_warp(memory.staged[group][ring.slot]);
    ring.advance();
  }
#elif OUT_BOXES
  DEVICE void send(const Args& args, const Tile& tile, int first, auto stage) {
    close();
    sync_staging(group);
    UNROLL for (int i = 0; i < PARCEL; ++i) stage(i, memory.staging[group][i]);
    fence_async_reads();
    sync_staging(group);
    if (threadIdx.x % 128 == 0) store_parcel(args, tile, group, first, memory.staging[group][0]);
  }
#endif
  // Waits until the buffers have been read. Senders do that for themselves.
  DEVICE void close() { if constexpr (OUT_BOXES && !SENDERS) await_stores_read(); }
};

DEVICE void send_results(const Args& args, int group) {
#if SENDERS
  Shared& memory = held_shared();
  Ring<PARCELS> ring;
  for (Ring<RECORDS> place;; place.advance()) {
    memory.announced[place.slot].wait(place.parity);
    const Tile& announced = memory.records[place.slot].tile;
    const Tile tile = {uniform(announced.group), uniform(announced.panel), uniform(announced.first_row), uniform(announced.rows)};
    if (tile.rows == NO_MORE) return;
    arrive_as_warp(memory.retired[place.slot]);
    if (MANY_ROWS && 64 * group >= tile.rows) continue;  // The warpgroup skips this tile.
    NO_UNROLL for (int first = 0; first < PIECES; first += PARCEL, ring.advance()) {
      memory.staged[group][ring.slot].wait(ring.parity);
      fence_async_reads();  // The barrier has put the warpgroup's writes before it.
      if (elect()) store_parcel(args, tile, group, first, memory.staging[group][ring.slot * PARCEL]);
      await_stores_read();
      arrive_as_warp(memory.drained[group][ring.slot]);
    }
  }
#endif
}
