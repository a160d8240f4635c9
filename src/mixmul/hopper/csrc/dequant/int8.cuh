// INT8, for 16-bit tokens. A folded scale has their type, to which the product is rounded once.
constexpr float UNIT = CODE_UNIT;

template <bool Folded> DEVICE void dequantize(const u32* words, Group group, u32* a) {
  // In the mantissa of 1024 (float16) or 128 (bfloat16) the low seven bits count in ones. The sign bit takes off 128.
  constexpr u32 ONES = INPUT == F16 ? 0x64006400 : 0x43004300;
  UNROLL_FOR (int i = 0; i < 4; ++i) {
    const u32 bytes = select_bytes(words[i / 2] ^ FMA_CODES * 0x80808080, 0, i % 2 ? 0x4342 : 0x4140);
    if constexpr (FMA_CODES) a[2 * i] = scaled_codes<7>(bytes, 0, group);
    else {
      const u32 pair = subtract_halves(and_or(bytes, 0x007F007F, ONES), and_or(bytes, 0x00800080, ONES));
      a[2 * i] = Folded ? multiply_halves(pair, both_halves(group.scales, group.half)) : pair;
    }
  }
}
