// INT4, with or without zero points. A folded scale has the tokens' type, to which the product is rounded once.
constexpr float UNIT = INPUT == E4M3 ? 512 : CODE_UNIT;

template <bool Folded> DEVICE void dequantize(const u32* words, Group group, u32* a) {
  const u32 zeros = ZEROS ? group.zeros : 8 * 0x10001;
  if constexpr (INPUT == E4M3) {
    // The bytes 0 to 15 are those numbers over 512 in e4m3, so a difference needs only its size and its sign.
    const u32 four_zeros = zeros * 0x101;
    UNROLL_FOR (int i = 0; i < 2; ++i) {
      const u32 codes = words[0] >> 4 * i & 0x0F0F0F0F;
      const u32 sizes = __vabsdiffu4(codes, four_zeros);
      if constexpr (ZEROS) a[2 * i] = and_or(four_zeros + 0x80808080 - codes, 0x80808080, sizes);
      else a[2 * i] = ~(words[0] << 4 - 4 * i) & 0x80808080 | sizes;  // A code under 8 lacks its top bit.
    }
  } else if constexpr (FMA_CODES) {
    UNROLL_FOR (int i = 0; i < 4; ++i)
      a[2 * i] = scaled_codes<3>(words[0] >> i / 2 * 8 & 0x000F000F << i % 2 * 4, i % 2 * 4, group);
  } else {
    // In the mantissa of 128 (bfloat16) or 1024 (float16) a code counts in ones, and so does the next one in that
    // of 64.
    UNROLL_FOR (int i = 0; i < 4; ++i) {
      const int up = INPUT == F16 ? i % 2 * 4 : 0;
      const u32 ones = INPUT == BF16 ? 0x43004300 : up ? 0x54005400 : 0x64006400;
      const u32 pair = subtract_halves(and_or(words[0] >> 4 * i - up, 0x000F000F << up, ones), zeros << up | ones);
      a[2 * i] = Folded ? multiply_halves(pair, both_halves(group.scales, group.half)) : pair;
    }
  }
}
