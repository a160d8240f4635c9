// The decode kernel's main loop, which leaves each piece's *parts* in shared memory: one sum for each of its rows.
using Accumulator = Either<INPUT == INT8, int, float>::Type;
constexpr bool UNFOLDED = ROW_SCALE_BYTES && !FOLDS;  // each group's sums are scaled in float32

// An item's parts fill some *planes* of 64. With 8-bit tokens they are kept just as the tiled GEMM would add them: the
// four groups of wide rows one by one, and a part beside its row's scale where one fma takes both.
template <bool Wide> constexpr int TERMS = Wide && INPUT == E4M3 ? 4 : 1;
constexpr bool SCALE_PLANE = UNFOLDED && INPUT == E4M3 && !BLOCK_SCALES;
template <bool Wide> constexpr int PLANES = TERMS<Wide> + SCALE_PLANE;
static_assert(!UNFOLDED || INPUT != E4M3 || GROUPS == 1);
DEVICE int place_in_plane(int row, int piece) { return piece / 4 * 32 + row * 4 + piece % 4; }

// Multiplies `Count` instructions' worth of K. In warp w, lane w of each quad gets the sums of its two
// pieces, and for INT8 their bits.
template <int Count, int N> DEVICE float2 diagonal(u32 (&a)[N], u32 columns) {
  Accumulator sums[4] = {};
  pin(a);
  pin(sums);
  mma_fence();
  UNROLL_FOR (int i = 0; i < Count; ++i) mma(sums, a + 4 * i, columns + 2 * i, true);
  mma_commit();
  mma_wait<0>();
  pin(sums);
  pin(a);  // The MMAs read these until now.
  return {__builtin_bit_cast(float, sums[0]), __builtin_bit_cast(float, sums[3])};
}

// Where a thread reads its share of a slot of the ring, and of the token.
struct Reader {
  const Item* const items;
  const u32 thread;
  const u8* const slot = shared.ring[0][thread / 32];
  const u32 rows = held(address(slot + swizzled(lane(thread) % 16, lane(thread) / 16)));
  const u8* const scales = held_shared(slot + 2 * PIECE_BYTES + lane(thread) / 4 * 2 * ROW_SCALE_BYTES);
  const u8* const zeros = held_shared(slot + 2 * PIECE_BYTES + 16 * ROW_SCALE_BYTES + lane(thread) / 4 * 2 * GROUPS);
  const u32 token = uniform(operand(shared_token()));
  const u32 columns = held(address(shared_token() + swizzled(thread % 8, lane(thread) / 8)));

  DEVICE u32 window(u32 index) const { return token + index * (WINDOW_BYTES / 16); }
};

#if !DEQUANTIZES
// A thread's share of its two pieces.
template <bool Wide> struct Operands {
  u32 a[16];

  DEVICE Operands(const Stream&, const Reader& reader, u32, u32, u32 ahead) {
    UNROLL_FOR (int i = 0; i < 4; ++i) load_matrices(a + 4 * i, (reader.rows ^ 32 * i) + ahead);
  }
  DEVICE void multiply(const Reader& reader, u32 window, float2* planes) {
    planes[0] = diagonal<4>(a, reader.window(window));
  }
};
#else
template <int Bytes> DEVICE void load_fields(u32* to, const u8* from) {
  if constexpr (Bytes == 1) *to = *from;
  else load_aligned<Bytes>(to, from);
}

// A thread's share of its two pieces, which are the MMA's upper and lower rows. `lower` says which half of its
// 16 rows in the panel the strip is.
template <bool Wide> struct Operands {
  alignas(16) u32 codes[2][4 * SPAN_WORDS], fields[2][4] = {}, zeros[2] = {};
  float scales[2];  // that are not folded. The lanes of a quad share out a row's groups.
  bool wide[2] = {};

  DEVICE Operands(const Stream& stream, const Reader& reader, u32 item, u32 lower, u32 ahead) {
    const uint4* words = (const uint4*)__cvta_shared_to_generic(stream.slot + ahead);
    UNROLL_FOR (int row = 0; row < 2; ++row) {
      UNROLL_FOR (int i = 0; i < SPAN_WORDS; ++i) ((uint4*)codes[row])[i] = words[32 * (row * SPAN_WORDS + i)];
      const u32 extras = ahead + row * 16 * ROW_EXTRA_BYTES;
      const u8* own_scales = reader.scales + extras + lower * ROW_SCALE_BYTES;
      load_fields<FOLDS * ROW_SCALE_BYTES>(fields[row], own_scales);
      load_fields<ZEROS * GROUPS>(zeros + row, reader.zeros + extras + lower * GROUPS);
      if constexpr (UNFOLDED) scales[row] = scale_at(own_scales, reader.thread % GROUPS);
#if WIDE_ROWS
      wide[row] = Wide && reader.items[item].wide[reader.thread / 32 % 4 * 2 + row];
#endif
    }
  }

  DEVICE Group group(int row, int span) const {
    Group stored = group_of(fields[row], zeros + row, 0, span);
#if WIDE_ROWS
    if (wide[row]) stored.scales = UNIT_SHIFTS;
#endif
    return stored;
  }
  // A part times the scale that `dequantize` has left out.
  DEVICE float scaled(float part, int row, int span) const {
    if constexpr (Wide) return part * (wide[row] ? from_e8m0(fields[row][0] >> 8 * span & 0xFF) : 1);
    if constexpr (!UNFOLDED || SCALE_PLANE) return part;
    return part * (GROUPS == 1 ? scales[row] : __shfl_sync(WARP, scales[row], 32 * span / GROUP_K, 4));
  }
  DEVICE void dequantize_into(u32* a, int span) const {
    UNROLL_FOR (int row = 0; row < 2; ++row)
      dequantize<FOLDS>(codes[row] + span * SPAN_WORDS, group(row, span), a + row);
  }

  DEVICE void multiply(const Reader& reader, u32 window, float2* planes) const {
    if constexpr (INPUT == E4M3) multiply_8_bits(reader, window, planes);
    else planes[0] = multiply_16_bits(reader, window);
  }

  DEVICE void multiply_8_bits(const Reader& reader, u32 window, float2* planes) const {
    u32 a[16];
    UNROLL_FOR (int span = 0; span < 4; ++span) dequantize_into(a + 4 * span, span);
    const float2 whole = diagonal<4>(a, reader.window(window));
    if constexpr (!Wide) planes[0] = {scaled(whole.x, 0, 0), scaled(whole.y, 1, 0)};
    if constexpr (SCALE_PLANE) planes[1] = {scales[0], scales[1]};
    // Beside a wide piece, an ordinary one still has its four groups summed in the tensor core.
    UNROLL_FOR (int span = 0; span < 4 * Wide; ++span) {
      const float2 part = diagonal<1>((u32(&)[4])a[4 * span], reader.window(window) + 2 * span);
      planes[span].x = wide[0] ? scaled(part.x, 0, span) : span ? 0 : whole.x;
      planes[span].y = wide[1] ? scaled(part.y, 1, span) : span ? 0 : whole.y;
    }
  }

  // By the warp's own MMA: the warpgroup's would hold twice the registers until it is waited for.
  DEVICE float2 multiply_16_bits(const Reader& reader, u32 window) const {
    float2 total = {-0.f, -0.f};
    float sums[4] = {};
    UNROLL_FOR (int span = 0; span < 4; ++span) {
      u32 a[8], b[4];
      load_matrices(b, (reader.columns ^ span % 2 * 64) + window * WINDOW_BYTES + span / 2 * 1024);
      dequantize_into(a, span);
      UNROLL_FOR (int i = 0; i < 2; ++i) mma_sync<INPUT == F16>(sums, a + 4 * i, b + 2 * i);
      if (span < 3 && !((Wide || UNFOLDED) && 32 * (span + 1) % GROUP_K == 0)) continue;
      total = {total.x + scaled(sums[0], 0, span), total.y + scaled(sums[3], 1, span)};
      UNROLL_FOR (float& sum : sums) sum = 0;
    }
    return total;
  }
};
#endif

// Each warpgroup takes every WARPGROUPS-th item from `first` to `end`. `turn` is its place in the ring.
template <bool Wide> DEVICE void multiply_items(const Args& args, const Stream& stream, u32 first, u32 end, u32& turn) {
  const u32 thread = own_thread();
  const u32 group = uniform(thread / 128), warp = thread / 32 % 4;
  const Reader reader = {shared_items(args), thread};
  const Divisor strips(uniform(shared.share.strips.value), uniform(shared.share.strips.inverse));
  const u32 first_unit = uniform(shared.share.first_unit), has_diagonal = held(lane(thread) % 4 == warp);
  float* parts = shared_floats(args.parts_at) + group * PLANES<Wide> * 64 + place_in_plane(lane(thread) / 4, 2 * warp);
  parts = held_shared(parts);
  ROLLED_FOR (u32 item = first + group; item < end; item += WARPGROUPS) {
    const u32 window = strips.quotient(item), lower = (first_unit + (strips.remainder(item) >> GATED)) % 2;
    cp_async_wait<DEPTH - 1>();
    __syncwarp();
    Operands<Wide> operands(stream, reader, item, lower, turn * WARPS * SLOT_BYTES);
    __syncwarp();  // No lane refills the slot before all have read it.
    stream.fetch(item + DEPTH * WARPGROUPS, turn);
    float2 planes[PLANES<Wide>];
    operands.multiply(reader, window, planes);
    UNROLL_FOR (int i = 0; i < PLANES<Wide>; ++i)
      if (has_diagonal) *(float2*)(parts + 64 * i) = planes[i];
    parts += WARPGROUPS * PLANES<Wide> * 64;
    turn = (turn + 1) % DEPTH;
  }
}
