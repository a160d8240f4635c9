// The token warps take turns to bring a step's token rows and scales, so that their loads' latencies overlap.
//
// While MMAs run, the registers have room for only about one other instruction in three cycles, and the consumers need
// those. So whatever can be worked out once for a tile is, and a step costs as few instructions as it can.
constexpr int PER_LANE = ceil_div(TOKENS, 32);
enum Fusion { READY, QUANTIZE_BLOCKS, QUANTIZE_ROWS };
constexpr bool GATHERS = FUSION == READY && !TOKEN_BOXES;

// One warp's view of one tile. `own` is the lane.
struct Source {
  Tile tile;
  Record& record;
  int own;

  DEVICE int x_group() const { return GROUPED ? 0 : tile.group; }
  // The row of x that a token comes from. Tokens past the tile's end repeat its last, so every load is in bounds.
  DEVICE u32 row(int token) const {
#if GATED
    return record.rows[token];
#else
    return min(tile.first_row + token, tile.first_row + tile.rows - 1);
#endif
  }
  template <int N> DEVICE void rows_from(int token, u32 (&rows)[N]) const {
#if GATED
    if constexpr (N == 4) return void(*(uint4*)rows = *(const uint4*)(record.rows + token));
#endif
    UNROLL for (int i = 0; i < N; ++i) rows[i] = row(token + i);
  }
  // Every token warp writes the same numbers, so none waits for another.
  DEVICE void find_rows(const Args& args) {
    if constexpr (MULTICAST > 1) tile.rows = min(tile.rows, args.m - tile.first_row);  // so also for a tile of no rows
#if GATED
    u32 pairs[PER_LANE];
    UNROLL for (int i = 0; i < PER_LANE; ++i) pairs[i] = tile.first_row + min(32 * i + own, tile.rows - 1);
    if (args.order) UNROLL for (int i = 0; i < PER_LANE; ++i) pairs[i] = args.order[pairs[i]];
    UNROLL for (int i = 0; i < PER_LANE; ++i)
      if (32 * i + own < TOKENS) record.rows[32 * i + own] = pairs[i] / args.routing.top_k;
    __syncwarp();
#endif
  }
};

// ---- Three ways to bring a step's tokens
// By one thread. For a dense product that is the weights warp's, so that the first step does not queue behind later panels.
constexpr bool TOKENS_WITH_WEIGHTS = TOKEN_BOXES && !GROUPED;
DEVICE void copy_tokens(const Args& args, Shared& memory, const Tile& tile, int step, u32 slot) {
  memory.full[slot].expect(TOKENS * STEP_BYTES);
  UNROLL for (int half = 0; half < STEP_BYTES / 128; ++half)
    copy_box<1>(memory.tokens[slot] + half * TOKENS * 128, args.token_map, step * STEP_BYTES + half * 128, tile.first_row, GROUPED ? 0 : tile.group, memory.full[slot]);
}

// Eight lanes copy each row. Rows past the tile's end keep old bytes, which reach only columns that are not stored.
DEVICE void gather_tokens(const Args& args, Shared& memory, const Source& s, int step, u32 slot) {
  constexpr int RUN = least(4, TOKENS / 4);  // neighbouring tokens for each eight lanes
  const int first = s.own / 8 * RUN, chunk = s.own % 8;
  UNROLL for (int half = 0; half < STEP_BYTES / 128; ++half) {
    const u32 column = step * STEP_BYTES + half * 128 + chunk * 16;
    const bool past_k = column >= args.k * bytes_of(INPUT);
    const u8* from = args.x + s.x_group() * args.x_group + (past_k ? 0 : column);
    asm("" : "+l"(from));  // Kept whole, each row's address is one instruction.
    const u32 to = address(memory.tokens[slot]) + half * TOKENS * 128 + swizzled(first, chunk);
    u32 rows[RUN];
    s.rows_from(first, rows);
    UNROLL for (int t = 0; t < TOKENS; t += 16) {
      if (t > 0 && t >= s.tile.rows) break;
      const u8* at[RUN];
      UNROLL for (int i = 0; i < RUN; ++i) at[i] = from + u64(rows[i]) * args.x_row;
      if (t + 16 < TOKENS) s.rows_from(t + 16 + first, rows);
      UNROLL for (int i = 0; i < RUN; ++i) copy_chunk<16>((to ^ 16 * i) + (t + i) * 128, at[i], past_k);
    }
  }
}

// Quantises a few float tokens on their way, which saves a launch. Returns the scale of token `own`.
DEVICE float quantize_tokens(const Args& args, Shared& memory, const Source& s, int step, const Ring<STAGES>& ring) {
  const int column = step * 128 + s.own % 8 * 16;
  const u8* from = args.x + s.x_group() * args.x_group + column * bytes_of(SOURCE);
  Packed<SOURCE> parts[2];
  UNROLL for (int i = 0; i < 2; ++i)
    if (column < args.k && (i == 0 || s.tile.rows > 4)) parts[i].load(from + u64(s.row(4 * i + s.own / 8)) * args.x_row);
  memory.empty[ring.slot].wait(ring.parity ^ 1);
  float result = 0;
  UNROLL for (int i = 0; i < 2; ++i) {
    if (i == 1 && s.tile.rows <= 4) break;
    const int token = 4 * i + s.own / 8;
    const float scale = FUSION == QUANTIZE_ROWS ? memory.fused_scales[token] : scale_for<INPUT>(amax_over<8>(parts[i].amax()), INPUT_E8M0);
    *(uint4*)(memory.tokens[ring.slot] + swizzled(token, s.own % 8)) = Sixteen(parts[i]).encode<INPUT>(scale);
    const float mine = __shfl_sync(WARP, scale, s.own % 4 * 8);
    if (s.own / 4 == i) result = mine;
  }
  fence_async_reads();
  return result;
}
static_assert(FUSION == READY || TOKENS == 8);

// With one scale a row, the idle consumers find the scales first. Such a launch has one group and one token chunk.
DEVICE void find_row_scales(const Args& args) {
  await_inputs();
  u32* amax = (u32*)shared.fused_scales;  // As integers, magnitudes keep their order, and NaN is the largest.
  if (threadIdx.x < 8) amax[threadIdx.x] = 0;
  sync_threads(1, CONSUMERS);
  for (int row = 0; row < args.m; ++row) {
    float most = 0;
    _Pragma("unroll 4") for (int column = threadIdx.x * 16; column < args.k; column += CONSUMERS * 16) {
      Packed<SOURCE> part;
      part.load(args.x + u64(row) * args.x_row + column * bytes_of(SOURCE));
      most = max_nan(most, part.amax());
    }
    const u32 bits = __reduce_max_sync(WARP, __float_as_uint(most));
    if (lane() == 0) atomicMax(amax + row, bits);
  }
  sync_threads(1, CONSUMERS);
  if (threadIdx.x < 8) shared.fused_scales[threadIdx.x] = scale_for<INPUT>(__uint_as_float(amax[threadIdx.x]), false);
  sync_threads(15, CONSUMERS + 32 * TOKEN_WARPS);
}

// ---- A step's scales. Lane l loads those of tokens l, l + 32 and so on, and one of the weights'.
//
// Each load slows the MMAs beside it. So with many rows the weights' scales come for TURNS of a warp's steps at once, each
// step's in four lanes.
constexpr int WEIGHT_LANES = MANY_ROWS ? 4 : SCALE_SETS, TURNS = MANY_ROWS ? 8 : 1;
struct StepScales {
#if STEP_SCALES
  u32 rows[PER_LANE], token_bits[PER_LANE], weight_bits = __float_as_uint(1), bytes, turn = 0;
  const Scales<INPUT_E8M0>::Bits* tokens;
  const Scales<WEIGHT_E8M0>::Bits* weights;
  float values[PER_LANE];

  DEVICE StepScales(const Args& args, const Source& s, int step) : tokens(args.token_scales.at(s.x_group(), 0, step)) {
    UNROLL for (int i = 0; i < PER_LANE; ++i) rows[i] = s.row(min(32 * i + s.own, TOKENS - 1));
    if constexpr (COPIED_SCALES) rows[0] = INPUT_E8M0 ? s.row(4 * s.own) & ~3 : uniform(s.row(0) & ~3), bytes = uniform(4 * max(s.tile.rows, 4));
    // A straddling panel has one set of scales for its first row and one for its last.
    const int set = s.own % WEIGHT_LANES, panel = s.tile.panel + (set >> STRADDLING);
    const int row = STRADDLING && set & 1 ? max(min(63, args.n - 1 - panel / 2 * 64), 0) : 0;
    weights = args.weight_scales.at(s.tile.group, max(weight_row(args, panel, row), 0) / 128, step + s.own / 4 % TURNS * TOKEN_WARPS);
  }
  // `left` counts this step and the tile's later ones.
  DEVICE void load(const Args& args, int own, int left) {
    asm("" : "+l"(tokens));  // Kept whole, each address is one instruction.
    __builtin_assume(__isGlobal(tokens));
    if (SQUARES && turn == 0) {
      if (TURNS == 1 || own / 4 * TOKEN_WARPS < left) weight_bits = *weights;
      weights += u64(TURNS * TOKEN_WARPS) * args.weight_scales.step_stride;
    }
    if (COPIED_SCALES && INPUT_E8M0) token_bits[0] = *(const u32*)(tokens + rows[0]);
    if constexpr (COPIED_SCALES) return;
    if constexpr (FUSION == READY)
      UNROLL for (int i = 0; i < PER_LANE; ++i) token_bits[i] = *decltype(tokens)((const u8*)tokens + u64(rows[i]) * u32(args.token_scales.row_stride * sizeof(*tokens)));
    advance(args);
  }
  DEVICE void advance(const Args& args) { tokens += u64(TOKEN_WARPS) * args.token_scales.step_stride; }
  // With many rows, the panels' scales follow the tokens'.
  DEVICE void store_panels(Shared& memory, int own, u32 slot) {
    if (own / 4 == turn) memory.scales[slot][0][TOKENS + own % 4] = Scales<WEIGHT_E8M0>::decode(weight_bits);
    turn = (turn + 1) % TURNS;
  }
  // Where tokens' scales lie together in aligned fours, floats come by one bulk copy, and each lane decodes four bytes.
  DEVICE void copy(const Args& args, Shared& memory, int own, u32 slot) {
    if constexpr (INPUT_E8M0) {
      const auto scale = [&](int i) { return from_e8m0(select_bytes(token_bits[0], 0, 0x4440 + i)); };
      if (4 * own < TOKENS) ((float4*)memory.scales[slot][0])[own] = {scale(0), scale(1), scale(2), scale(3)};
    } else if (elect()) {
      memory.full[slot].expect(bytes);
      copy_bytes<1>(memory.scales[slot][0], tokens + rows[0], bytes, memory.full[slot]);
    }
    store_panels(memory, own, slot);
    advance(args);
  }
  DEVICE void store(Shared& memory, int own, u32 slot, float fused) {
    UNROLL for (int i = 0; i < PER_LANE; ++i) values[i] = FUSION == READY ? Scales<INPUT_E8M0>::decode(token_bits[i]) : fused;
    const float weight = SQUARES ? Scales<WEIGHT_E8M0>::decode(weight_bits) : 1;
    // Except with many rows, the main loop finds each token's scale multiplied by the weights', and the four of every
    // 16 tokens that a thread needs lie together.
    const int place = MANY_ROWS ? own : (own & 17) | (own & 6) << 1 | (own & 8) >> 2;
    UNROLL for (int set = 0; set < SCALE_SETS; ++set) {
      const float factor = MANY_ROWS || !SQUARES ? 1 : __shfl_sync(WARP, weight, set);
      UNROLL for (int i = 0; i < PER_LANE; ++i)
        if (32 * i + 32 <= TOKENS || 32 * i + own < TOKENS) memory.scales[slot][set][32 * i + place] = values[i] * factor;
    }
    if constexpr (MANY_ROWS) store_panels(memory, own, slot);
  }
#else
  DEVICE StepScales(const Args&, const Source&, int) {}
  DEVICE void load(const Args&, int, int) {}
  DEVICE void store(Shared&, int, u32, float) {}
#endif
};

// ---- What the epilogue needs. The copies are asynchronous, and land with this warp's next step.
DEVICE void fill_record(const Args& args, const Source& s) {
  const Tile& tile = s.tile;
#if !MANY_ROWS
  const auto row = [&](int i) { return weight_row(args, tile.panel + i / 2, i % 2 * 32 + s.own); };
  if (!FOUR_BITS && !SQUARES)
    _Pragma("unroll 2") for (int i = 0; i < ROWS / 32; ++i)
      copy_chunk<4>(address(s.record.weight_scale + 32 * i + s.own), args.row_scales.at(tile.group, max(row(i), 0), 0), row(i) < 0);
  if (args.bias.data && (GROUPED || args.bias.type == F32)) {
    const float* bias = (const float*)args.bias.data + (i64(tile.group) * args.n << GATED);
    _Pragma("unroll 2") for (int i = 0; i < ROWS / 32; ++i) copy_chunk<4>(address(s.record.bias + 32 * i + s.own), bias + max(row(i), 0), row(i) < 0);
  } else if (args.bias.data) {
    u32 halves[ROWS / 32];
    UNROLL for (int i = 0; i < ROWS / 32; ++i) halves[i] = ((const u16*)args.bias.data)[max(row(i), 0)];
    UNROLL for (int i = 0; i < ROWS / 32; ++i) s.record.bias[32 * i + s.own] = from_half(Type(args.bias.type), halves[i]);
  }
#endif
  UNROLL for (int i = 0; i < PER_LANE; ++i) {
    const int token = 32 * i + s.own;
    if (token >= TOKENS) break;
#if !STEP_SCALES
    if constexpr (FUSION == QUANTIZE_ROWS) s.record.token_scale[token] = shared.fused_scales[token];
    else if constexpr (bytes_of(INPUT) == 1) copy_chunk<4>(address(s.record.token_scale + token), args.token_scales.at(s.x_group(), s.row(token), 0));
#endif
#if GROUPED && !GATED
    if (args.order) copy_chunk<4>(address(s.record.rows + token), args.order + s.row(token));
    else s.record.rows[token] = tile.first_row + token;
#endif
  }
}

// A stage is freed just when the consumers are busiest. Scales that are only loaded then are decoded at a quieter time.
constexpr bool LATE_SCALES = COPIED_SCALES && INPUT_E8M0;

// Brings this warp's steps of a tile, from its step `k`. Returns how far into the next tile its turn comes.
DEVICE int load_steps(const Args& args, Shared& memory, Source s, Steps steps, int k, Ring<STAGES>& ring) {
  if (k >= steps.count) return k - steps.count;
  s.find_rows(args);
  // By the warp whose step is needed last.
  bool copying = (GROUPED || !MANY_ROWS) && k == min(steps.count, TOKEN_WARPS) - 1;
  if (copying) fill_record(args, s);
  StepScales scales(args, s, steps.first + k);
  NO_UNROLL for (; k < steps.count; k += TOKEN_WARPS, ring.advance(TOKEN_WARPS), copying = false) {
    if constexpr (!LATE_SCALES) scales.load(args, s.own, steps.count - k);
    float fused = 0;
    if constexpr (FUSION != READY) fused = quantize_tokens(args, memory, s, steps.first + k, ring);
    else memory.empty[ring.slot].wait(ring.parity ^ 1);
    if constexpr (LATE_SCALES) scales.load(args, s.own, steps.count - k);
    if (TOKEN_BOXES && !TOKENS_WITH_WEIGHTS && elect()) copy_tokens(args, memory, s.tile, steps.first + k, ring.slot);
    if constexpr (GATHERS) gather_tokens(args, memory, s, steps.first + k, ring.slot);
    if (GATHERS || copying) memory.full[ring.slot].expect_chunks();
#if COPIED_SCALES
    scales.copy(args, memory, s.own, ring.slot);
#else
    scales.store(memory, s.own, ring.slot, fused);
#endif
    arrive_as_warp(memory.full[ring.slot]);
  }
  return k - steps.count;
}

DEVICE void load_tokens(const Args& args, int turn) {
  if (TOKEN_BOXES && lane() == 0) prefetch_map(args.token_map);
  const Steps steps = steps_of(args);
  Shared& memory = held_shared();
  Ring<STAGES> ring;
  ring.advance(turn);
  // Consumers store nothing before a stage is full, so this wait also keeps them from overwriting what is still read.
  await_inputs();
  if constexpr (FUSION == QUANTIZE_ROWS) sync_threads(15, CONSUMERS + 32 * TOKEN_WARPS);
  for (Ring<RECORDS> place;; place.advance()) {
    memory.announced[place.slot].wait(place.parity);
    Record& record = memory.records[place.slot];
    if (uniform(record.tile.rows) == NO_MORE) return;
    turn = load_steps(args, memory, {record.tile, record, lane(fresh_thread())}, steps, turn, ring);
    arrive_as_warp(memory.retired[place.slot]);
  }
}
