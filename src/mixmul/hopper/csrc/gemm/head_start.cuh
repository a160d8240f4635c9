// A layer's down need not wait for all of gate_up. Its first groups' rows were stored long before, so it starts on
// those as soon as an SM is free, and fills gate_up's last, ragged round.
//
// Each CTA of gate_up takes its tiles in the order of their groups, and counts itself once it has stored all that it
// will of the first ones. All those CTAs are running before down is launched, so this wait cannot keep one from an SM.

// ---- The weights warp of gate_up, after it has announced a later group's tile or the end. `slot` is the next one.
DEVICE void count_head_start(const Args& args, PipelineState<TILE_SLOTS> slot) {
  // The consumers retire a tile after their stores. Two back is nearly a lap on, in the other phase.
  slot.advance(TILE_SLOTS - 2);
  shared.retired[slot.index].wait(slot.phase ^ 1);
  if (lane() == 0) count_up(args.head_start.stored_ctas);
}

// ---- A token warp of down
DEVICE void await_head_start(const Args& args) {
  await_count(args.head_start.stored_ctas, args.head_start.ctas);
  fence_proxy_async_global();  // Ordinary stores wrote what TMA reads.
}
// Also before it ends, so that the launch after this one finds gate_up complete.
DEVICE void await_the_rest(const Args& args) {
  await_previous_kernel();
  await_head_start(args);  // It drops the lines of L1 that held later groups' scales beside the first ones'.
}
