// The token warps take turns to bring a K block's token rows and scales, so that their loads' latencies overlap.
//
// While MMAs run, the registers have room for only about one other instruction in three cycles, and the consumers need
// those. So whatever can be worked out once for a tile is, and a K block costs as few instructions as it can.
constexpr int PER_LANE = ceil_div(TILE_M, 32);
constexpr bool GATHERS = FUSION == READY && !TMA_TOKENS;
static_assert(GROUPED || !GATHERS);

DEVICE int x_group(const Tile& tile) { return GROUPED ? 0 : tile.group; }

// One warp's view of one tile.
struct TokenRows {
  Tile tile;
  TileInfo& info;
  int lane_id;

  // The row of x that a token comes from. Tokens past the tile's end repeat its last, so every load is in bounds.
  DEVICE u32 row(int token) const {
#if GATE_UP
    return info.rows[token];
#else
    return min(tile.first_row + token, tile.first_row + tile.rows - 1);
#endif
  }
  template <int N> DEVICE void rows_from(int token, u32 (&rows)[N]) const {
#if GATE_UP
    if constexpr (N == 4) return void(*(uint4*)rows = *(const uint4*)(info.rows + token));
#endif
    UNROLL_FOR (int i = 0; i < N; ++i) rows[i] = row(token + i);
  }
  // Every token warp writes the same numbers, so none waits for another.
  DEVICE void find_rows(const Args& args) {
    if constexpr (MULTICAST > 1) tile.rows = min(tile.rows, args.m - tile.first_row);  // so also for a tile of no rows
#if GATE_UP
    u32 pairs[PER_LANE];
    UNROLL_FOR (int i = 0; i < PER_LANE; ++i) pairs[i] = tile.first_row + min(32 * i + lane_id, tile.rows - 1);
    if (args.order)
      UNROLL_FOR (int i = 0; i < PER_LANE; ++i) pairs[i] = args.order[pairs[i]];
    UNROLL_FOR (int i = 0; i < PER_LANE; ++i)
      if (32 * i + lane_id < TILE_M) info.rows[32 * i + lane_id] = pairs[i] / args.routing.top_k;
    __syncwarp();
#endif
  }
};

// ---- Three ways to bring a K block's tokens
// By one thread. For a dense GEMM that is the weights warp's, so that the first K block does not queue behind later
// panels.
constexpr bool TOKENS_WITH_WEIGHTS = TMA_TOKENS && !GROUPED;
DEVICE void copy_tokens(const Args& args, Shared& memory, const Tile& tile, int k_block, u32 stage) {
  // TMA takes longer to fill rows past the end with zeros than to load them. So a short tile has a box of its own.
  // One of no rows loads the first, unused: a branch would slow the weights warp, which sets a small tile's pace.
  const bool empty = MULTICAST > 1 && tile.rows == 0;
  const int rows = GROUPED || empty ? TILE_M : tile.rows, first_row = empty ? 0 : tile.first_row;
  const TensorMap& map = rows < TILE_M ? args.tail_map : args.token_map;
  memory.full[stage].expect(rows * K_BLOCK_BYTES);
  UNROLL_FOR (int half = 0; half < K_BLOCK_BYTES / 128; ++half)
    tma_load<1>(memory.tokens[stage] + half * TILE_M * 128, map, k_block * K_BLOCK_BYTES + half * 128, first_row,
                x_group(tile), memory.full[stage]);
}

// Eight lanes copy each row. Rows past the tile's end may keep old bytes, which reach no stored column.
DEVICE void gather_tokens(const Args& args, Shared& memory, const TokenRows& s, int k_block, u32 stage) {
  constexpr int RUN = least(4, TILE_M / 4);  // neighbouring tokens for each eight lanes
  const int first = s.lane_id / 8 * RUN, chunk = s.lane_id % 8;
  UNROLL_FOR (int half = 0; half < K_BLOCK_BYTES / 128; ++half) {
    const u32 column = k_block * K_BLOCK_BYTES + half * 128 + chunk * 16;
    const bool past_k = column >= args.k * bytes_of(INPUT);
    const u8* from = args.x + (past_k ? 0 : column);
    asm("" : "+l"(from));  // Kept whole, each row's address is one instruction.
    const u32 to = address(memory.tokens[stage]) + half * TILE_M * 128 + swizzled(first, chunk);
    u32 rows[RUN];
    s.rows_from(first, rows);
    UNROLL_FOR (int t = 0; t < TILE_M; t += 16) {
      if (t > 0 && t >= s.tile.rows) break;
      const u8* at[RUN];
      UNROLL_FOR (int i = 0; i < RUN; ++i) at[i] = from + u64(rows[i]) * args.x_row;
      if (t + 16 < TILE_M) s.rows_from(t + 16 + first, rows);
      UNROLL_FOR (int i = 0; i < RUN; ++i) {
        // A narrow tile does not read its last row again. Every SM's repeats would queue at one line of L2.
        const bool repeats = TILE_M <= 16 && first + i >= s.tile.rows;
        // The swizzle XORs a row's low bits into its chunk, and `first` is a multiple of RUN.
        cp_async<16>((to ^ 16 * i) + (t + i) * 128, at[i], past_k || repeats);
      }
    }
  }
}

// Quantises a few float tokens on their way, which saves a launch. Returns the scale of token `lane_id`.
DEVICE float quantize_tokens(const Args& args, Shared& memory, const TokenRows& s, int k_block,
                             const PipelineState<STAGES>& pipe) {
  const int column = k_block * 128 + s.lane_id % 8 * 16;
  const u8* from = args.x + x_group(s.tile) * args.x_group + column * bytes_of(SOURCE);
  Packed<SOURCE> parts[2];
  UNROLL_FOR (int i = 0; i < 2; ++i)
    if (column < args.k && (i == 0 || s.tile.rows > 4))
      parts[i].load(from + u64(s.row(4 * i + s.lane_id / 8)) * args.x_row);
  memory.empty[pipe.index].wait(pipe.phase ^ 1);
  float result = 0;
  UNROLL_FOR (int i = 0; i < 2; ++i) {
    if (i == 1 && s.tile.rows <= 4) break;
    const int token = 4 * i + s.lane_id / 8;
    const float scale = FUSION == QUANTIZE_ROWS ? memory.fused_scales[token]
                                                : scale_for<INPUT>(amax_over<8>(parts[i].amax()), INPUT_E8M0);
    *(uint4*)(memory.tokens[pipe.index] + swizzled(token, s.lane_id % 8)) = Sixteen(parts[i]).encode<INPUT>(scale);
    const float mine = __shfl_sync(WARP, scale, s.lane_id % 4 * 8);
    if (s.lane_id / 4 == i) result = mine;
  }
  fence_proxy_async();
  return result;
}
static_assert(FUSION == READY || TILE_M == 8);

// With one scale a row, the idle consumers find the scales first. Such a launch has one group and one token chunk.
DEVICE void find_row_scales(const Args& args) {
  await_inputs();
  u32* amax = (u32*)shared.fused_scales;  // As integers, magnitudes keep their order, and NaN is the largest.
  if (threadIdx.x < 8) amax[threadIdx.x] = 0;
  sync_consumers();
  for (int row = 0; row < args.m; ++row) {
    float most = 0;
    UNROLL_BY(4)
    for (int column = threadIdx.x * 16; column < args.k; column += CONSUMERS * 16) {
      Packed<SOURCE> part;
      part.load(args.x + u64(row) * args.x_row + column * bytes_of(SOURCE));
      most = max_nan(most, part.amax());
    }
    const u32 bits = __reduce_max_sync(WARP, __float_as_uint(most));
    if (lane() == 0) atomicMax(amax + row, bits);
  }
  sync_consumers();
  if (threadIdx.x < 8) shared.fused_scales[threadIdx.x] = scale_for<INPUT>(__uint_as_float(amax[threadIdx.x]), false);
  sync_row_scales();
}

// ---- A K block's scales. Lane l loads those of tokens l, l + 32 and so on, and one of the weights'.
//
// Each load slows the MMAs beside it. So without SWAP_AB the weights' scales come for TURNS of a warp's K blocks at
// once, each K block's in four lanes.
constexpr int WEIGHT_LANES = SWAP_AB ? SCALE_SETS : 4, TURNS = SWAP_AB ? 1 : 8;
template <bool Bulk> struct BlockScales {
#if BLOCK_SCALES
  // With `Bulk` only rows[0] and token_bits[0] are used, for four neighbouring tokens or for the whole tile.
  u32 rows[PER_LANE], token_bits[PER_LANE], weight_bits = __float_as_uint(1), bytes, turn = 0;
  const Scales<INPUT_E8M0>::Bits* tokens;
  const Scales<WEIGHT_E8M0>::Bits* weights;
  float values[PER_LANE];

  DEVICE BlockScales(const Args& args, const TokenRows& s, int k_block)
      : tokens(args.token_scales.at(x_group(s.tile), 0, k_block)) {
    UNROLL_FOR (int i = 0; i < PER_LANE; ++i) rows[i] = s.row(min(32 * i + s.lane_id, TILE_M - 1));
    if constexpr (Bulk)
      rows[0] = INPUT_E8M0 ? s.row(4 * s.lane_id) & ~3 : uniform(s.row(0)),
      bytes = uniform(16 * ceil_div(s.tile.rows, 4));
    // A straddling panel has one set of scales for its first row and one for its last.
    const int set = s.lane_id % WEIGHT_LANES, panel = s.tile.panel + (set >> STRADDLING);
    const int row = STRADDLING && set & 1 ? max(min(63, args.n - 1 - panel / 2 * 64), 0) : 0;
    const int channel =
        SLIVER && set == PANELS ? min(sliver_row(args, s.tile), args.n - 1) : max(weight_row(args, panel, row), 0);
    weights =
        scale_of(args, args.weight_scales, s.tile.group, channel / 128, k_block + s.lane_id / 4 % TURNS * TOKEN_WARPS);
  }
  // `left` counts this K block and the tile's later ones.
  DEVICE void load(const Args& args, int lane_id, int left) {
    asm("" : "+l"(tokens));  // Kept whole, each address is one instruction.
    __builtin_assume(__isGlobal(tokens));
    if (SQUARE_BLOCKS && turn == 0) {
      if (TURNS == 1 || lane_id / 4 * TOKEN_WARPS < left) weight_bits = *weights;
      weights += u64(TURNS * TOKEN_WARPS) * args.weight_scales.k_stride;
    }
    if (Bulk && INPUT_E8M0) token_bits[0] = *(const u32*)(tokens + rows[0]);
    if constexpr (Bulk) return;
    if constexpr (FUSION == READY)
      UNROLL_FOR (int i = 0; i < PER_LANE; ++i)
        token_bits[i] =
            *decltype(tokens)((const u8*)tokens + u64(rows[i]) * u32(args.token_scales.row_stride * sizeof(*tokens)));
    advance(args);
  }
  DEVICE void advance(const Args& args) { tokens += u64(TOKEN_WARPS) * args.token_scales.k_stride; }
  // Without SWAP_AB, the panels' scales follow the tokens'.
  DEVICE void store_panels(Shared& memory, int lane_id, u32 stage) {
    if (lane_id / 4 == turn) memory.scales[stage][0][TILE_M + lane_id % 4] = Scales<WEIGHT_E8M0>::decode(weight_bits);
    turn = (turn + 1) % TURNS;
  }
  // Where tokens' scales lie together in aligned fours, floats come by one bulk copy, and each lane decodes four bytes.
  DEVICE void copy(const Args& args, Shared& memory, int lane_id, u32 stage) {
    if constexpr (INPUT_E8M0) {
      const auto scale = [&](int i) { return from_e8m0(select_bytes(token_bits[0], 0, 0x4440 + i)); };
      if (4 * lane_id < TILE_M) ((float4*)memory.scales[stage][0])[lane_id] = {scale(0), scale(1), scale(2), scale(3)};
    } else if (elect()) {
      memory.full[stage].expect(bytes);
      bulk_load<1>(memory.scales[stage][0], tokens + rows[0], bytes, memory.full[stage]);
    }
    store_panels(memory, lane_id, stage);
    advance(args);
  }
  DEVICE void store(Shared& memory, int lane_id, u32 stage, float fused) {
    UNROLL_FOR (int i = 0; i < PER_LANE; ++i)
      values[i] = FUSION == READY ? Scales<INPUT_E8M0>::decode(token_bits[i]) : fused;
    const float weight = SQUARE_BLOCKS ? Scales<WEIGHT_E8M0>::decode(weight_bits) : 1;
    // With SWAP_AB, the main loop finds each token's scale multiplied by the weights', and the four of every
    // 16 tokens that a thread needs lie together: bits 1 and 2 of a token, its thread's place in the quad, move above
    // bit 3.
    const int place = SWAP_AB ? (lane_id & 17) | (lane_id & 6) << 1 | (lane_id & 8) >> 2 : lane_id;
    UNROLL_FOR (int set = 0; set < SCALE_SETS; ++set) {
      const float factor = SWAP_AB && SQUARE_BLOCKS ? __shfl_sync(WARP, weight, set) : 1;
      UNROLL_FOR (int i = 0; i < PER_LANE; ++i)
        if (32 * i + 32 <= TILE_M || 32 * i + lane_id < TILE_M)
          memory.scales[stage][set][32 * i + place] = values[i] * factor;
    }
    if constexpr (!SWAP_AB) store_panels(memory, lane_id, stage);
  }
#else
  DEVICE BlockScales(const Args&, const TokenRows&, int) {}
  DEVICE void load(const Args&, int, int) {}
  DEVICE void store(Shared&, int, u32, float) {}
#endif
};

// ---- What the epilogue needs. The copies are asynchronous, and land with this warp's next K block.
DEVICE void fill_tile_info(const Args& args, const TokenRows& s) {
  const Tile& tile = s.tile;
#if SWAP_AB
  const auto row = [&](int i) { return weight_row(args, tile.panel + i / 2, i % 2 * 32 + s.lane_id); };
  if constexpr (ROW_SCALES) UNROLL_BY(2)
  for (int i = 0; i < TILE_N / 32; ++i)
    cp_async<4>(address(s.info.weight_scale + 32 * i + s.lane_id),
                scale_of(args, args.row_scales, tile.group, max(row(i), 0), 0), row(i) < 0);
  if (args.bias.data && (GROUPED || args.bias.type == F32)) {
    const float* bias = (const float*)bias_of(args, tile.group).data + (i64(tile.group) * args.n << GATED);
    UNROLL_BY(2)
    for (int i = 0; i < TILE_N / 32; ++i)
      cp_async<4>(address(s.info.bias + 32 * i + s.lane_id), bias + max(row(i), 0), row(i) < 0);
  } else if (args.bias.data) {
    u32 halves[TILE_N / 32];
    UNROLL_FOR (int i = 0; i < TILE_N / 32; ++i) halves[i] = ((const u16*)args.bias.data)[max(row(i), 0)];
    UNROLL_FOR (int i = 0; i < TILE_N / 32; ++i) s.info.bias[32 * i + s.lane_id] = from_half(args.bias.type, halves[i]);
  }
#endif
  UNROLL_FOR (int i = 0; i < PER_LANE; ++i) {
    const int token = 32 * i + s.lane_id;
    if (token >= TILE_M) break;
#if !BLOCK_SCALES
    if constexpr (FUSION == QUANTIZE_ROWS) s.info.token_scale[token] = shared.fused_scales[token];
    else if constexpr (bytes_of(INPUT) == 1)
      cp_async<4>(address(s.info.token_scale + token), args.token_scales.at(x_group(s.tile), s.row(token), 0));
#endif
#if GROUPED && !GATE_UP
    if (args.order) cp_async<4>(address(s.info.rows + token), args.order + s.row(token));
    else s.info.rows[token] = tile.first_row + token;
#endif
  }
}

// Brings this warp's K blocks of a tile, from its K block `k`. Returns how far into the next tile its turn comes.
//
// A K block's scales are loaded once: before the wait for its stage, or after it with LATE_SCALES, or with GATHERS
// already during the warp's previous turn.
template <bool Bulk> DEVICE int load_k_blocks(const Args& args, Shared& memory, TokenRows s, KRange k_blocks, int k,
                                              PipelineState<STAGES>& pipe) {
  // A stage is freed when the consumers are busiest. Scales that are only loaded then are decoded at a quieter time.
  constexpr bool LATE_SCALES = Bulk && INPUT_E8M0;
  if (k >= k_blocks.count) return k - k_blocks.count;
  s.find_rows(args);
  // By the warp whose K block is needed last.
  bool copying = (GROUPED || SWAP_AB) && k == min(k_blocks.count, TOKEN_WARPS) - 1;
  if (copying) fill_tile_info(args, s);
  BlockScales<Bulk> scales(args, s, k_blocks.first + k);
  if constexpr (GATHERS) scales.load(args, s.lane_id, k_blocks.count - k);
  ROLLED_FOR (; k < k_blocks.count; k += TOKEN_WARPS) {
    if constexpr (!GATHERS && !LATE_SCALES) scales.load(args, s.lane_id, k_blocks.count - k);
    float fused = 0;
    if constexpr (FUSION != READY) fused = quantize_tokens(args, memory, s, k_blocks.first + k, pipe);
    else memory.empty[pipe.index].wait(pipe.phase ^ 1);
    if constexpr (LATE_SCALES) scales.load(args, s.lane_id, k_blocks.count - k);
    if (TMA_TOKENS && !TOKENS_WITH_WEIGHTS && elect())
      copy_tokens(args, memory, s.tile, k_blocks.first + k, pipe.index);
    if constexpr (GATHERS) gather_tokens(args, memory, s, k_blocks.first + k, pipe.index);
    if (!GATHERS && copying) memory.full[pipe.index].expect_cp_asyncs();
    if constexpr (Bulk) scales.copy(args, memory, s.lane_id, pipe.index);
    else scales.store(memory, s.lane_id, pipe.index, fused);
    if constexpr (GATHERS) {
      // The next scales' latency passes beside that of these copies.
      if (k + TOKEN_WARPS < k_blocks.count) scales.load(args, s.lane_id, k_blocks.count - k - TOKEN_WARPS);
      // cp.async writes through the generic proxy and wgmma reads through the async one, so a fence must lie between.
      cp_async_commit();
      cp_async_wait<0>();
      fence_proxy_async();
    }
    arrive_as_warp(memory.full[pipe.index]);
    pipe.advance(TOKEN_WARPS);
    copying = false;
  }
  return k - k_blocks.count;
}

DEVICE int load_tile(const Args& args, Shared& memory, TokenRows s, KRange k_blocks, int turn,
                     PipelineState<STAGES>& pipe) {
#if FUSED_SUM
  if (uniform(s.tile.group) == SUM_TILE) return load_slots(args, memory, s.tile, turn, pipe);
#endif
  // A tile of no rows would read past the scales' end. So would one that ends within a four, but only in its last K
  // block.
  if (BULK_SCALES && args.scales_in_fours && uniform(s.tile.rows > 0)) {
    const bool ragged = uniform(s.tile.rows % 4);
    turn = load_k_blocks<BULK_SCALES>(args, memory, s, {k_blocks.first, k_blocks.count - ragged}, turn, pipe);
    if (!ragged) return turn;
    k_blocks = {k_blocks.first + k_blocks.count - 1, 1};
  }
  return load_k_blocks<false>(args, memory, s, k_blocks, turn, pipe);
}

DEVICE void load_tokens(const Args& args, int turn) {
  if (TMA_TOKENS && lane() == 0 && (GROUPED || args.m >= TILE_M)) prefetch_map(args.token_map);
  if (TOKENS_WITH_WEIGHTS && lane() == 0 && args.m % TILE_M) prefetch_map(args.tail_map);
  const KRange k_blocks = k_range(args);
  Shared& memory = held_shared();
  PipelineState<STAGES> pipe;
  pipe.advance(turn);
  // Consumers store nothing before a stage is full, so this wait also keeps them from overwriting what is still read.
  bool ahead = GROUPED && !GATE_UP && args.head_start.groups;
  if (ahead) await_head_start(args);
  else await_inputs();
  if constexpr (FUSION == QUANTIZE_ROWS) sync_row_scales();
  for (PipelineState<TILE_SLOTS> slot;; slot.advance()) {
    memory.announced[slot.index].wait(slot.phase);
    TileInfo& info = memory.infos[slot.index];
    const bool last = uniform(info.tile.rows) == NO_MORE;
    // As an unsigned number, SUM_TILE lies past every group.
    if (ahead && (last || u32(uniform(info.tile.group)) >= args.head_start.groups)) {
      await_the_rest(args);
      ahead = false;
    }
    if (last) return;
    turn = load_tile(args, memory, {info.tile, info, lane(fresh_thread())}, k_blocks, turn, pipe);
    arrive_as_warp(memory.retired[slot.index]);
  }
}
