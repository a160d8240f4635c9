// The epilogue: from a thread's sums to the result. It serves both orientations of the MMA.
//
// A thread holds HELD_TOKENS tokens by HELD_CHANNELS channels of each of HELD_PANELS panels. In the MMA's terms those
// are its two rows, and two columns of every eight. A sliver follows as a last, shorter panel.
constexpr int HELD_PANELS = SWAP_AB ? MMA_TILES : MMA_N / 64;
constexpr int HELD_TOKENS = SWAP_AB ? SHARE / 4 : 2, HELD_CHANNELS = SWAP_AB ? 2 : 16;
constexpr int PANEL_REGISTERS = HELD_TOKENS * HELD_CHANNELS;
constexpr int ALL_CHANNELS = HELD_PANELS * HELD_CHANNELS + SLIVER / 4;
using Values = float[HELD_TOKENS * ALL_CHANNELS];

constexpr int register_of(int panel, int token, int channel) {
  const int row = SWAP_AB ? channel : token, column = SWAP_AB ? token : channel;
  return panel * PANEL_REGISTERS + column / 2 * 4 + 2 * row + column % 2;
}
// How far a thread's i-th token, or channel, lies from its first.
constexpr int column_step(int i) { return i / 2 * 8 + i % 2; }
constexpr int token_step(int i) { return SWAP_AB ? column_step(i) : 8 * i; }
constexpr int channel_step(int i) { return i / HELD_CHANNELS * 64 + (SWAP_AB ? i % 2 * 8 : column_step(i % 16)); }

// The part of a tile that this CTA finishes, and this thread's place in it.
struct Part {
  Tile tile;
  int first_token;  // with split K, of this CTA's share
  int warpgroup;
  int panel;  // the first that the thread holds, counted in the tile
  u32 thread;

  DEVICE int first_of_warpgroup() const { return SWAP_AB ? 0 : 64 * warpgroup; }
  DEVICE int token() const { return first_of_warpgroup() + (SWAP_AB ? 2 * quad(thread) : upper_row(thread)); }
  DEVICE int channel() const { return SWAP_AB ? upper_row(thread) : 2 * quad(thread); }
};

DEVICE i64 out_offset(const Args& args, const TileInfo& info, const Part& me, int token) {
#if FUSED_SUM  // Each column's rows lie together.
  return (i64(me.tile.panel / PANELS) * args.m + info.rows[token]) * TILE_N - me.tile.panel * 64;
#elif GROUPED && !GATE_UP
  return info.rows[me.first_token + token] * args.out_row;
#else
  return (GROUPED ? 0 : me.tile.group * args.out_group) + (me.tile.first_row + token) * args.out_row;
#endif
}

// ---- 1. The scales of whole rows, and the bias
#if SWAP_AB
DEVICE void scale_tokens(const TileInfo& info, const Part& me, const Total* totals, Values& values) {
  UNROLL_FOR (int t = 0; t < HELD_TOKENS; t += 2) {
    float2 scales = {1, 1};
    if constexpr (!BLOCK_SCALES && bytes_of(INPUT) == 1)
      scales = *(const float2*)(info.token_scale + me.first_token + me.token() + token_step(t));
    UNROLL_FOR (int i = 0; i < 4 * HELD_PANELS; ++i) {
      const int at = register_of(i / 4, t + i % 2, i / 2 % 2);
      values[at] = totals[at] * UNIT * (i % 2 ? scales.y : scales.x);
    }
  }
}
#endif

// Each of a thread's channels' scale and bias.
struct Channels {
#if SWAP_AB
  const Args& args;
  const TileInfo& info;
  const Part& me;

  DEVICE float2 operator[](int i) const {
    const int row = me.panel * 64 + me.channel() + channel_step(i);
    float scale = ROW_SCALES || ROW_FACTORS ? info.weight_scale[row] : 1;
    if constexpr (WIDE_ROWS) scale = fabsf(scale);
    // No factors came for panels past the end, and their zeros must stay zeros.
    if constexpr (ROW_FACTORS) scale = me.tile.panel + row / 64 < panels_of(args) ? scale : 0;
    return {scale, args.bias.data ? info.bias[row] : 0};
  }
#else
  // These tiles leave no shared memory for the bias, so a warp's lanes load it together.
  float biases[ceil_div(ALL_CHANNELS, 8)];
  int first;

  DEVICE Channels(const Args& args, const TileInfo&, const Part& me) : first(me.channel()) {
    UNROLL_FOR (int i = 0; i < ceil_div(ALL_CHANNELS, 8); ++i) {
      const int row = i < 2 * HELD_PANELS
                          ? weight_row(args, me.tile.panel + me.panel + i / 2, i % 2 * 32 + lane(me.thread))
                          : weight_row(args, 0, sliver_row(args, me.tile) + lane(me.thread));
      const float bias = bias_of(args, me.tile.group).real((i64(me.tile.group) * args.n << GATED) + max(row, 0));
      biases[i] = row < 0 ? 0 : bias;
    }
  }
  DEVICE float2 operator[](int i) const { return {1, __shfl_sync(WARP, biases[i / 8], first + channel_step(i % 8))}; }
#endif
};

DEVICE void scale_channels(const Args& args, const TileInfo& info, const Part& me, Values& values) {
  if (!ROW_SCALES && !ROW_FACTORS && !args.bias.data) return;
  const Channels channels = {args, info, me};
  UNROLL_FOR (int i = 0; i < ALL_CHANNELS; ++i) {
    const auto [scale, bias] = channels[i];
    UNROLL_FOR (int t = 0; t < HELD_TOKENS; ++t) {
      float& value = values[register_of(i / HELD_CHANNELS, t, i % HELD_CHANNELS)];
      value = fmaf(value, scale, bias);
    }
  }
}

// ---- 2. The activation. A thread holds a gate panel and its up panel, and the result takes the first one's place.
DEVICE float activated(const Args& args, const Values& values, int i) {
  return ACTIVATION(values[i], values[GATED * PANEL_REGISTERS + i], args.activation);
}
DEVICE void activate(const Args& args, const Part& me, Values& values) {
  UNROLL_FOR (int i = 0; i < PANEL_REGISTERS; ++i) {
    if (i % 8 == 0 && i >= PANEL_REGISTERS / 2 && 2 * i >= me.tile.rows) break;
    values[i] = activated(args, values, i);
  }
}

// ---- 3. Stores. Any type and strides can leave straight from the registers.
DEVICE void store_directly(const Args& args, const TileInfo& info, const Part& me, const Values& values) {
  const int n = (me.tile.panel + me.panel) * 64 + me.channel();
  const int gap = SLIVER ? sliver_row(args, me.tile) - (me.tile.panel + PANELS) * 64 : 0;
  const auto step = [&](int i) { return channel_step(i) + (i < HELD_PANELS * HELD_CHANNELS ? 0 : gap); };
  UNROLL_FOR (int t = 0; t < HELD_TOKENS; ++t) {
    const int token = me.token() + token_step(t), room = token < me.tile.rows ? args.n - n : 0;
    u8* at = (u8*)args.out + (out_offset(args, info, me, token) + n * args.out_column) * bytes_of(OUT);
    UNROLL_FOR (int i = 0; i < ALL_CHANNELS; ++i) {
      store1<OUT>(step(i) < room, at, 0, values[register_of(i / HELD_CHANNELS, t, i % HELD_CHANNELS)]);
      at += (step(i + 1) - step(i)) * args.out_column * bytes_of(OUT);
      asm("" : "+l"(at));  // One address at a time, or the compiler works them all out first.
    }
  }
}

// So does a sliver of a staged result. Neighbours swap a pair, so that a quad writes a whole sector of 32 bytes.
DEVICE void store_sliver(const Args& args, const TileInfo& info, const Part& me, const Values& values) {
  const bool odd = me.thread % 2;
  const int n = sliver_row(args, me.tile) + 8 * odd + quad(me.thread) / 2 * 4;
  UNROLL_FOR (int t = 0; t < HELD_TOKENS; ++t) {
    const int token = me.token() + token_step(t), room = token < me.tile.rows ? args.n - n : 0;
    u16* to = (u16*)args.out + out_offset(args, info, me, token) + n;
    UNROLL_FOR (int i = 0; i < SLIVER; i += 16) {
      const float *low = values + register_of(HELD_PANELS, t, i / 4), *high = low + 4;
      const u32 first = to_halves(OUT, low[0], low[1]), second = to_halves(OUT, high[0], high[1]);
      const u32 received = __shfl_xor_sync(WARP, odd ? first : second, 1);
      if (i < room) *(uint2*)(to + i) = {odd ? received : first, odd ? second : received};
    }
  }
}

#if FRAGMENT_ORDER
// Only the final sum reads down's rows, so a thread's pairs of channels can stay together: eight channels a store.
DEVICE void store_fragments(const Args& args, const TileInfo& info, const Part& me, const Values& values) {
  static_assert(!SWAP_AB && GROUPED && !GATE_UP && OUT == BF16);
  const int n = (me.tile.panel + me.panel) * 64;
  UNROLL_FOR (int t = 0; t < HELD_TOKENS; ++t) {
    const int token = me.token() + token_step(t), room = token < me.tile.rows ? args.n - n : 0;
    u16* to = (u16*)args.out + out_offset(args, info, me, token) + n + 8 * quad(me.thread);
    UNROLL_FOR (int i = 0; i < 2 * HELD_PANELS; ++i) {
      const auto pair = [&](int j) {
        const int at = register_of(i / 2, t, i % 2 * 8 + 2 * j);
        return to_halves(BF16, values[at], values[at + 1]);
      };
      store16(32 * i < room, to + 32 * i, {pair(0), pair(1), pair(2), pair(3)});
    }
  }
}
#endif

#if STORE_BUFFERS
// The others pass through a *piece* of shared memory: up to 64 tokens by 64 channels of 16 bits, swizzled so that
// neither side has bank conflicts. This is where in a piece a thread's first stmatrix goes.
DEVICE u32 own_chunk(u32 thread) {
  const int warp = thread % 128 / 32, own = lane(thread);
  return SWAP_AB ? swizzled(own / 16 * 8 + own % 8, 2 * warp + own / 8 % 2) : swizzled(16 * warp + own % 16, own / 16);
}
DEVICE void stage_words(u32 chunk, int i, const u32* four) {
  store_matrices<SWAP_AB>(SWAP_AB ? chunk + 2048 * i : chunk ^ 32 * i, four[0], four[1], four[2], four[3]);
}
// Stages the `index`-th 64 tokens of a panel.
DEVICE void stage_piece(u32 chunk, const Values& values, int panel, int index) {
  UNROLL_FOR (int i = 32 * index; i < least(32 * index + 32, PANEL_REGISTERS); i += 8) {
    const float* eight = values + panel * PANEL_REGISTERS + i;
    u32 pairs[4] = {};
    UNROLL_FOR (int j = 0; j < least(4, PANEL_REGISTERS / 2); ++j)
      pairs[j] = to_halves(OUT, eight[2 * j], eight[2 * j + 1]);
    stage_words(chunk, i % 32 / 8, pairs);
  }
}
// Without SWAP_AB a warp holds 16 whole tokens, and finishes them without waiting for any other.
DEVICE void sync_piece(const Part& me) {
  if constexpr (SWAP_AB) sync_staging(me.warpgroup);
  else __syncwarp();
}

// Grouped results leave row by row: a tile ends anywhere, and its rows may be scattered. Eight lanes take each row.
DEVICE void store_rows(const Args& args, const TileInfo& info, const Part& me, const Values& values) {
  constexpr int RUN = PIECE_TOKENS >= 48 ? 4 : PIECE_TOKENS / 16;
  const int row = me.thread % 128 / 8 * RUN, chunk = me.thread % 8;
  const int n = (me.tile.panel + me.panel >> GATED) * 64 + 8 * chunk;
  u8* piece = shared.staging[me.warpgroup][0];
  UNROLL_FOR (int index = 0; index < TOKEN_PIECES; ++index) {
    if (index > 0 && 64 * index >= me.tile.rows) break;
    const int token = me.first_of_warpgroup() + 64 * index + row;
    u16* to[RUN];
    UNROLL_FOR (int i = 0; i < RUN; ++i) to[i] = (u16*)args.out + out_offset(args, info, me, token + i) + n;
    UNROLL_FOR (int p = 0; p < HELD_PANELS >> GATED; ++p) {
      sync_piece(me);
      stage_piece(address(piece) + own_chunk(me.thread), values, p, index);
      sync_piece(me);
      uint4 chunks[RUN];
      UNROLL_FOR (int i = 0; i < RUN; ++i)
        chunks[i] = *(const uint4*)(piece + swizzled((row + i) % PIECE_TOKENS, chunk));
      // The padding of gate_up's panels is zero, and down wants it.
      const bool inside = (GATE_UP ? n & ~63 : n) + 64 * p < args.n;
      UNROLL_FOR (int i = 0; i < RUN; ++i) store16(inside && token + i < me.tile.rows, to[i] + 64 * p, chunks[i]);
    }
  }
}
#endif

#if REQUANTIZE
// A tile's channels are one scale block of 128. `Lanes` neighbours hold a token's, each in `Parts` sixteens.
template <int Lanes, int Parts>
DEVICE void requantize(const Args& args, const Part& me, int token, const Packed<BF16>* parts, uint4* codes) {
  const float scale = scale_for<E4M3>(amax_over<Lanes>(max_nan(parts[0].amax(), parts[Parts - 1].amax())), INPUT_E8M0);
  UNROLL_FOR (int i = 0; i < Parts; ++i) codes[i] = Sixteen(parts[i]).encode<E4M3>(scale);
  if (me.thread % Lanes == 0 && token < me.tile.rows)
    *args.out_scales.at(0, me.tile.first_row + token, me.tile.panel / PANELS) = args.out_scales.encode(scale);
}
DEVICE u8* requantized_row(const Args& args, const Part& me, int token) {
  return (u8*)args.out + (me.tile.first_row + token) * args.out_row + me.tile.panel / PANELS * 128;
}

#if SWAP_AB
// Each warpgroup has half of the block, so the tokens are turned round in shared memory first.
DEVICE void store_requantized(const Args& args, const Part& me, const Values& values) {
  static_assert(WARPGROUPS == 2);
  constexpr int PASSES = ceil_div(PIECE_TOKENS, 32);
  UNROLL_FOR (int index = 0; index < TOKEN_PIECES; ++index) {
    if (index > 0 && 64 * index >= me.tile.rows) break;
    sync_consumers();
    stage_piece(address(shared.staging[me.warpgroup][0]) + own_chunk(me.thread), values, 0, index);
    sync_consumers();
    Packed<BF16> parts[PASSES];
    UNROLL_FOR (int i = 0; i < 2 * PASSES; ++i) {
      const int row = (i / 2 * 32 + me.thread / 8) % PIECE_TOKENS;
      parts[i / 2].words[i % 2] = *(const uint4*)(shared.staging[i % 2][0] + swizzled(row, me.thread % 8));
    }
    UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) {
      const int token = 64 * index + 32 * pass + me.thread / 8;
      uint4 codes;
      requantize<8, 1>(args, me, token, parts + pass, &codes);
      uint2* to = (uint2*)requantized_row(args, me, token) + me.thread % 8;
      if (token < me.tile.rows) to[0] = {codes.x, codes.y}, to[8] = {codes.z, codes.w};
    }
  }
}
#else
// Over its two MMA tiles a quad of lanes holds a token's whole block, and so quantises it in registers.
DEVICE void store_requantized(const Args& args, const Part& me, const Values (&values)[MMA_TILES]) {
  const bool short_block = me.tile.panel + 2 >= panels_of(args);  // Its second half was never loaded.
  u32 words[8][2];                                                // for each 16 channels and each token
  UNROLL_FOR (int t = 0; t < 2; ++t) {
    Packed<BF16> halves[2];
    UNROLL_FOR (int j = 0; j < 16; ++j) {
      const int at = register_of(0, t, j % 8 * 2);
      const u32 pair = to_halves(BF16, activated(args, values[j / 8], at), activated(args, values[j / 8], at + 1));
      ((u32*)halves[j / 8].words)[j % 8] = j >= 8 && short_block ? 0 : pair;
    }
    uint4 codes[2];
    requantize<4, 2>(args, me, me.token() + token_step(t), halves, codes);
    // A word has two channels of one eight and two of the next. Neighbours swap, so that each has four in a row.
    UNROLL_FOR (int i = 0; i < 8; ++i) {
      const u32 own = ((const u32*)codes)[i];
      words[i][t] = select_bytes(own, __shfl_xor_sync(WARP, own, 1), me.thread % 2 ? 0x3276 : 0x5410);
    }
  }
  u8* piece = shared.staging[me.warpgroup][0];
  sync_piece(me);
  UNROLL_FOR (int i = 0; i < 4; ++i) stage_words(address(piece) + own_chunk(me.thread), i, words[2 * i]);
  sync_piece(me);
  UNROLL_FOR (int i = 0; i < 4; ++i) {
    const int row = me.thread % 128 / 8 * 4 + i, token = me.first_of_warpgroup() + row;
    const uint4 chunk = *(const uint4*)(piece + swizzled(row, me.thread % 8));
    u8* to = requantized_row(args, me, token) + me.thread % 8 * 16;
    store16(token < me.tile.rows, to, {chunk.x, chunk.z, chunk.y, chunk.w});
  }
}
#endif
#endif

// ---- A consumer warpgroup's epilogue, which lasts from tile to tile
struct Epilogue {
  StagedStore staged;
#if TMA_STORE && !SWAP_AB
  const u32 chunk = held(own_chunk(threadIdx.x));  // Beside the MMAs there is no time to work it out.
#endif

  // Whatever is neither deferred nor requantised.
  DEVICE void store(const Args& args, const TileInfo& info, const Part& me, const Values& values) {
#if TMA_STORE
#if SWAP_AB
    const u32 chunk = own_chunk(me.thread);
#endif
    UNROLL_FOR (int first = 0; first < HELD_PANELS * TOKEN_PIECES; first += PARCEL)
      staged.store(args, me.tile, (SWAP_AB ? 0 : me.panel) + first, [&](int i, u8* piece) {
        stage_piece(address(piece) + chunk, values, (first + i) / TOKEN_PIECES, (first + i) % TOKEN_PIECES);
      });
    if constexpr (SLIVER) store_sliver(args, info, me, values);
#elif FRAGMENT_ORDER
    store_fragments(args, info, me, values);
#elif STORE_BUFFERS
    store_rows(args, info, me, values);
#else
    store_directly(args, info, me, values);
#endif
  }

#if SWAP_AB
  // A result that DEFERS_STORE waits here, and a piece leaves during each of the next tile's first K blocks.
  u32 pairs[16 * PIECES];
  Part waiting;
  int stored = PIECES;

  DEVICE void store_next_piece(const Args& args) {
#if STORE_WARPS
    if (!DEFERS_STORE || stored == PIECES) return;
    staged.store(args, waiting.tile, stored, [&](int, u8* piece) {
      UNROLL_FOR (int i = 0; i < 4 * PIECES; ++i)  // Registers cannot be indexed.
        if (i / 4 == stored) stage_words(address(piece) + own_chunk(waiting.thread), i % 4, pairs + 4 * i);
    });
    ++stored;
#endif
  }
  DEVICE void store_rest(const Args& args) {
    ROLLED_FOR (; DEFERS_STORE && stored < PIECES;) store_next_piece(args);
  }

  DEVICE void finish(const Args& args, const TileInfo& info, const Total* totals) {
    store_rest(args);
    const int first_token = SPLIT_K > 1 ? cluster_rank() * SHARE : 0;
    Part me = {info.tile, first_token, staged.warpgroup, staged.warpgroup * MMA_TILES, fresh_thread()};
    if constexpr (SPLIT_K > 1) {
      me.tile.first_row += first_token;
      me.tile.rows = min(me.tile.rows - first_token, SHARE);
      if (me.tile.rows <= 0) return;
    }
    Values values;
    scale_tokens(info, me, totals, values);
    scale_channels(args, info, me, values);
    if constexpr (GATE_UP) activate(args, me, values);
#if REQUANTIZE
    store_requantized(args, me, values);
#else
    if constexpr (DEFERS_STORE) {
      UNROLL_FOR (int i = 0; i < 16 * PIECES; ++i) pairs[i] = to_halves(OUT, values[2 * i], values[2 * i + 1]);
      waiting = me;
      stored = 0;
    } else store(args, info, me, values);
#endif
  }
#else
  // Finishes one MMA tile, and after the last lets go of the tile's slot. Those of gate_up leave together.
  DEVICE void finish(const Args& args, u32 slot, int mma_tile, Values (&sums)[MMA_TILES]) {
    const TileInfo& info = staged.memory.infos[slot];
    const auto part = [&](u32 thread) { return Part{info.tile, 0, staged.warpgroup, mma_tile * HELD_PANELS, thread}; };
    if (args.bias.data) scale_channels(args, info, part(fresh_thread()), sums[mma_tile]);
#if REQUANTIZE
    if (mma_tile == MMA_TILES - 1) store_requantized(args, part(fresh_thread()), sums);
#else
    store(args, info, part(TMA_STORE && !SLIVER ? 0 : fresh_thread()),
          sums[mma_tile]);  // A TMA store has `chunk` ready.
#endif
    if (mma_tile == MMA_TILES - 1) arrive_as_warp(staged.memory.retired[slot]);
  }
#endif
};
