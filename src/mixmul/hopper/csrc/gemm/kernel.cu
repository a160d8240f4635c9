// Every GEMM: one persistent CTA of WARPGROUPS consumer warpgroups, and PRODUCER_GROUPS that load.
#include "common.cuh"
#include <mma>
#include "gemm/parameters.cuh"
#include "dequant/fragments.cuh"
#include "moe/final_sum.cuh"
#include "gemm/divisor.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/fused_sum.cuh"
#include "gemm/head_start.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/load_tokens.cuh"
#include "gemm/load_weights.cuh"
#include "gemm/tma_store.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/split_k.cuh"
#if SWAP_AB
#include "gemm/mainloop.cuh"
#include "gemm/mainloop_by_group.cuh"
#include "gemm/consumer.cuh"
#else
#include "gemm/mainloop_unswapped.cuh"
#endif

// A HALF_SM kernel uses half of the registers, so that a CTA of the next kernel can start beside it.
extern "C" __global__ void __launch_bounds__(CONSUMERS + 128 * PRODUCER_GROUPS, 1 + HALF_SM)
#if SPLIT_K * MULTICAST > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        KERNEL(const __grid_constant__ Args args) {
  init_barriers();
  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup >= WARPGROUPS) {
    if constexpr (PRODUCER_REGISTERS) registers_down<PRODUCER_REGISTERS>();
    const int warp = uniform((threadIdx.x - CONSUMERS) / 32);
    if (warp != TOKEN_WARPS) await_barriers();
    if (warp == TOKEN_WARPS) load_weights(args);
    else if (!(STORE_WARPS + FUSED_SUM) || warp < TOKEN_WARPS) load_tokens(args, warp);
#if FUSED_SUM
    else count_stored_tiles(args);
#else
    else store_warp(args, warp - TOKEN_WARPS - 1);
#endif
    if constexpr (MULTICAST > 1) cluster_sync();
  } else {
    await_barriers();
    if constexpr (PRODUCER_REGISTERS) registers_up<CONSUMER_REGISTERS>();
    consume(args, warpgroup);
    // A peer may still be releasing this CTA's stages. With split K, all that is sent here has been waited for.
    if constexpr (MULTICAST > 1) cluster_sync();
  }
}
