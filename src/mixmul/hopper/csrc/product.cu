// Every matrix product: one persistent block of WARPGROUPS consumer warpgroups, and LOADERS that load.
#include "routing.cuh"
#include "pipeline.cuh"
#include "tiles.cuh"
#include "load_tokens.cuh"
#include "load_weights.cuh"
#include "result.cuh"
#include "boxes.cuh"
#if MANY_ROWS
#include "many_rows.cuh"
#else
#include "widen.cuh"
#include "mainloop.cuh"
#include "epilogue.cuh"

DEVICE void consume(const Args& args, int group) {
  if constexpr (FUSION == QUANTIZE_ROWS) find_row_scales(args);
  Consumer consumer = {held_shared(), {}, group, steps_of(args).count};
  __builtin_assume(consumer.steps > 0);
  u32 tiles = 0;
  Outbox outbox = {{consumer.memory, group}};
  for (Ring<RECORDS> place;; place.advance(), ++tiles) {
    shared.announced[place.slot].wait(place.parity);
    const Record& record = shared.records[place.slot];
    const int rows = uniform(record.tile.rows);
    if (rows == NO_MORE) break;
#if SPLIT > 1
    offer_partials();
#endif
    Totals totals;
    multiply(args, consumer, record, rows, totals, [&] { outbox.send_piece(args); });
#if SPLIT > 1
    Shares shares;
    reduce_partials(totals, shares, record.tile.rows, tiles & 1);
    finish(args, record, group, shares, outbox);
#else
    finish(args, record, group, totals, outbox);
#endif
    arrive_as_warp(shared.retired[place.slot]);
  }
  outbox.send_rest(args);
  outbox.outlet.close();
}
#endif

// A lean kernel uses half of the registers, so that a block of the next kernel can start beside it.
extern "C" __global__ void __launch_bounds__(CONSUMERS + 128 * LOADERS, 1 + LEAN)
#if SPLIT * MULTICAST > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
KERNEL(const __grid_constant__ Args args) {
  init_barriers();
  const int group = uniform(threadIdx.x / 128);
  if (group >= WARPGROUPS) {
    if constexpr (LOADER_REGISTERS) registers_down<LOADER_REGISTERS>();
    const int warp = uniform((threadIdx.x - CONSUMERS) / 32);
    if (warp == TOKEN_WARPS) load_weights(args);
    else if (!SENDERS || warp < TOKEN_WARPS) load_tokens(args, warp);
    else send_results(args, warp - TOKEN_WARPS - 1);
    if constexpr (MULTICAST > 1) cluster_sync();
  } else {
    if constexpr (LOADER_REGISTERS) registers_up<CONSUMER_REGISTERS>();
    consume(args, group);
    // A peer may still be releasing this block's stages. With split K, all that is sent here has been waited for.
    if constexpr (MULTICAST > 1) cluster_sync();
  }
}
