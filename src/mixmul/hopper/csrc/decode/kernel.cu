// The MoE layer for a few tokens, in two launches: gate_up with the activation, and down with the weighted sum.
//
// A CTA takes one token and a few *strips* of 8 weight rows over all of K. For down, K runs through all the token's
// experts, one after another. So the work spreads evenly, and no sum crosses CTAs.
//
// A *piece* is one K block of a strip, and an *item* is a strip's pieces in a *window* of eight K blocks. A warpgroup's
// MMA takes an item as its 64 rows, and the window's K blocks of the token as its columns. Only the diagonal is wanted.
#include "common.cuh"
#include <mma>
#include "decode/share.cuh"
#include "decode/slots.cuh"
#include "decode/weights.cuh"
#include "decode/token.cuh"
#include "decode/mainloop.cuh"
#include "decode/sums.cuh"

template <bool Wide> DEVICE void finish(const Args& args, u32 first);

// Ends the prologue, and does the rest.
DEVICE void multiply(const Args& args, bool has_wide_piece, const Stream& stream) {
  const bool wide = uniform(__syncthreads_or(has_wide_piece));
  // Down fills its ring as soon as it starts, so gate_up's loads go first. But if it started near gate_up's end, two of
  // its CTAs would land on each SM that is done, and none on the others.
  if constexpr (GATE_UP) let_next_kernel_start();
  if (WIDE_ROWS && wide) finish<WIDE_ROWS>(args, multiply_rounds<WIDE_ROWS>(args, stream));
  else finish<false>(args, multiply_rounds<false>(args, stream));
}

#if GATE_UP
// The `own`-th of the `shares` CTAs of a pair of gate_up.
struct Job {
  u32 token, slot, own, shares;
};

DEVICE Job job_of(u32 pair, u32 top_k, u32 own, u32 shares) { return {pair / top_k, pair % top_k, own, shares}; }
DEVICE Job shared_job(const Args& args) {
  const u32 cta = blockIdx.x - args.routed_ctas;
  return {cta / args.shared_shares, u32(args.routing.top_k), cta % args.shared_shares, args.shared_shares};
}

constexpr bool READS_ID = !ROUTES && !SPREADS;  // A CTA needs only its own pair's.
DEVICE u32 pair_of(const Args& args, const Job& job) { return job.token * args.routing.top_k + job.slot; }

// Returns -1 for a pair that is skipped. With ROUTES, this is where the logits are waited for.
DEVICE int find_expert(const Args& args, const Job& job, i64 id) {
  if (ROUTES && job.slot == args.routing.top_k) {
    await_previous_kernel();
    return job.token < args.routing.live_tokens() ? args.shared_index : -1;
  }
  if constexpr (READS_ID) return live_expert(args, job.token, id);
  if constexpr (!SPREADS) choose_experts(args, job.token, job.slot + 1);
  return shared.experts[ROUTES ? job.slot : pair_of(args, job)];
}

template <bool Wide> DEVICE void finish(const Args& args, u32 first) {
  const Share me = shared.share;
  const u32 thread = own_thread(), strip = thread / 8, channel = me.channel_of(strip) + thread % 8;
  const i64 at = (me.token * args.slots + shared.slot) * args.out_row + channel;
  const float value = finish_own_cell<Wide>(args, me, thread, first);
  const float result = ACTIVATION(value, GATED ? __shfl_down_sync(WARP, value, 8) : value, args.activation);
  store1<OUT>(thread < me.cells() && !(strip & GATED), args.out, at, channel < args.n ? result : 0);
}

DEVICE void gate_up(const Args& args, const Job& job) {
  const Share me(args, job.token, 1, job.own, job.shares);
  Pieces pieces(args, me);
  Token token(args, me);
  constexpr bool EARLY_STREAM = !(ROUTES && ZEROS);  // That would spill.
  const Stream early(args);
  if (threadIdx.x == 0) {
    shared.share = me;
    shared.slot = job.slot;
  }
  const Array& ids = args.routing.ids;
  const int* const own_id = READS_ID ? (const int*)ids.data + (pair_of(args, job) << (ids.type == I64)) : nullptr;
  const u32 addresses = token.digest() + digest_of(own_id) + (EARLY_STREAM ? early.digest() : 0);
  sync_after(addresses + pieces.scales[0] + pieces.scales[1] + job.slot);

  // With ROUTES the previous kernel makes only the logits. A float32 token has no registers to wait in.
  constexpr bool EARLY_TOKEN = SOURCE == F32;
  if constexpr (!ROUTES) await_previous_kernel_only();
  const i64 id = READS_ID ? Array{own_id, ids.type}.integer(0) : 0;  // first, since the weights wait for it
  token.load(args, me);
  if constexpr (EARLY_TOKEN) token.stage(args, me);
  const int expert = uniform(find_expert(args, job, id));
  if (expert < 0) return;

  const Weights weights = weights_of(args, expert);
  pieces.load_scales(args, weights);
  Stream stream = EARLY_STREAM ? early : Stream(args);
  stream.start(weights.panels);
  Scaling::fetch(args, shared.share, expert);
  if constexpr (!EARLY_TOKEN) token.stage(args, me);
  multiply(args, pieces.store_scales(args, shared.share), stream);
}

// The live pairs get the same number of jobs each, which together fill the grid a whole number of times.
DEVICE void spread_over_live_pairs(const Args& args, bool is_shared) {
  if (!is_shared) list_all_experts(args);
  for (u32 index = blockIdx.x;; index += args.routed_ctas) {
    Job job;
    if (is_shared) job = shared_job(args);
    else {
      const LivePairs live(args);
      const u32 jobs = ceil_div(live.count * args.shares, args.routed_ctas) * args.routed_ctas;
      const u32 shares = min(jobs / max(live.count, 1), args.units);
      if (index >= live.count * shares) return;
      job = job_of(live[index / shares], args.routing.top_k, index % shares, shares);
    }
    gate_up(args, job);
    if (is_shared) return;
    __syncthreads();
  }
}

DEVICE void run(const Args& args) {
  const bool is_shared = ROUTES && blockIdx.x >= args.routed_ctas;
  if constexpr (ROUTES) prefetch(args.router.bias, args.router.experts);
  if (ROUTES && !is_shared) args.shared_panels.prefetch(blockIdx.x, args.routed_ctas);
  if constexpr (SPREADS) return spread_over_live_pairs(args, is_shared);
  const Job routed = job_of(blockIdx.x / args.shares, args.routing.top_k, blockIdx.x % args.shares, args.shares);
  gate_up(args, is_shared ? shared_job(args) : routed);
}
#else
// As in the tiled layer, each expert's row is rounded if the result is bfloat16, and the sum goes in slot order.
template <bool Wide> DEVICE void finish(const Args& args, u32 first) {
  constexpr Type ROW = OUT == BF16 ? BF16 : F32;
  const Share me = shared.share;
  // The first threads finish the cells, while the last get ready to sum a row each.
  const u32 thread = fresh_thread(), rows = 8 * me.strips.value, row = THREADS - 1 - thread;
  const u32 channel = me.channel_of(0) + row;
  const bool has_row = row < rows && channel < args.n;
  const float add = has_row && args.add.data ? args.add.real(me.token * args.add_row + channel) : -0.f;
  float* values = (float*)shared.ring;  // It is free after the next barrier.
  const float own = finish_own_cell<Wide>(args, me, thread, first);
  if (thread < me.cells()) values[thread] = rounded_to(ROW, own);
  ROLLED_FOR (u32 cell = thread + THREADS; cell < me.cells(); cell += THREADS) {
    const Accumulator total = Chain<Wide>(args, me, cell, first, me.items()).template sum<true>(args);
    values[cell] = rounded_to(ROW, Scaling(args, me, cell)(total));
  }
  const i64 at = has_row ? me.token * args.out_row + channel * args.out_column : 0;
  sync_after(u32(at) + u32(at >> 32));
  if (!has_row) return;
  float sum = 0;
  ROLLED_FOR (int batch = 0; batch < int(me.slots); batch += SLOT_BATCH)
    UNROLL_FOR (int i = 0; i < SLOT_BATCH; ++i) {
      float weight = (shared.slots + batch)[i].weight, value = (values + batch * rows + row)[i * rows];
      pin(weight);  // All are loaded together, wanted or not.
      pin(value);
      if (i < int(me.slots) - batch) sum = fmaf(weight, value, sum);
    }
  store1<OUT>(true, args.out, at, sum + add);
}

// The kernel before is gate_up, so all but the token is settled, and is read before the wait.
DEVICE void run(const Args& args) {
  const u32 own_token = blockIdx.x / args.shares;
  list_slots(args, own_token);
  __syncthreads();
  const Share me(args, own_token, shared.live_slots, blockIdx.x % args.shares, args.shares);
  Pieces pieces(args, me);
  pieces.load_scales(args, args.routed);
  Stream stream(args);
  if (threadIdx.x == 0) shared.share = me;
  __syncthreads();
  stream.start(args.routed.panels);

  Scaling::fetch(args, me);
  Token token(args, me);
  sync_after(token.digest());
  await_previous_kernel();
  token.load(args, me);
  stream.prefetch(args);  // The memory would be idle until the token is staged.
  const bool has_wide_piece = pieces.store_scales(args, shared.share);  // while the token is on its way
  token.stage(args, me);
  multiply(args, has_wide_piece, stream);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 2) KERNEL(const __grid_constant__ Args args) { run(args); }
