// MXFP4. A group's scale is stored as a shift of 0 to 11 from its row's factor, under which a code is exact in e4m3.
constexpr float UNIT = 1;
constexpr u32 UNIT_SHIFTS = INPUT == E4M3 ? 5 : 10 * 0x10001;  // leaves a code at its own value

template <bool Folded> DEVICE void dequantize(const u32* words, Group group, u32* a) {
  const u32 word = words[0], shifts = Folded ? group.scales : UNIT_SHIFTS;
  if constexpr (INPUT == E4M3) {
    // A table of the eight magnitudes. Its first byte is zero for any shift, so an all-zero group may have any scale.
    const u32 low = 0x14100800 + shifts * 0x08080800, high = 0x24201C18 + shifts * 0x08080808;
    const u32 sizes = word & 0x77777777;
    a[0] = select_bytes(low, high, sizes) | (word & 0x80808080);
    a[2] = select_bytes(low, high, upper_half(sizes)) | (word << 4 & 0x80808080);
  } else {
    // An all-zero group's shift may be anything, and must not make the factor infinite.
    const u32 bounded = __vminu2(shifts, 11 * 0x10001);
    const u32 factors = INPUT == F16 ? bounded * 0x400 + 19 * 0x04000400 : bounded * 0x80 + 243 * 0x00800080;
    UNROLL_FOR (int i = 0; i < 4; ++i) a[2 * i] = multiply_halves(tiny_e2m1(word, i), both_halves(factors, group.half));
  }
}
