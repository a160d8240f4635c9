// FP8, for 16-bit tokens. Only e8m0 scales are folded, and only into bfloat16, which has their range.
constexpr float UNIT = 1;

template <bool Folded> DEVICE void dequantize(const u32* words, Group group, u32* a) {
  const float scale = from_e8m0(group.scales >> 16 * group.half & 0xFF);
  const u32 factor = select_bytes(__float_as_uint(scale), 0, 0x3232);
  UNROLL_FOR (int i = 0; i < 4; ++i) {
    u32 pair = from_e4m3_pair(words[i / 2] >> i % 2 * 16);
    // By way of float32, whose upper half holds an e4m3 exactly. Moving the bits across would lose a NaN.
    if constexpr (INPUT == BF16)
      pair = select_bytes(__float_as_uint(from_half(F16, pair)), __float_as_uint(from_half(F16, pair >> 16)), 0x7632);
    a[2 * i] = Folded ? multiply_halves(pair, factor) : pair;
  }
}
