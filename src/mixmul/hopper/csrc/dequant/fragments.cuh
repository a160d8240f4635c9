// Weights that the tensor core cannot read as they are stored become its register operand.
//
// A *span* is 32 elements of a row, of which each thread of a quad feeds eight to the MMA. Preshuffling puts those
// eight together in SPAN_WORDS words, with their bits where the format's `dequantize` finds them fastest. A *group* is
// the elements of a row that share a scale.
PARAMETER(bool, DEQUANTIZES);  // else the MMA reads the weights from shared memory, and nothing here is used
PARAMETER(bool, PLAIN);        // the weights are not preshuffled
PARAMETER(int, WEIGHT_BITS);
PARAMETER(int, GROUP_K);        // at most 128, the K block
PARAMETER(Type, WEIGHT_SCALE);  // of a group. E8M0 and E4M3 are bytes, and NO_TYPE means that only whole rows have one.
PARAMETER(bool, ZEROS);         // each group has a zero point
PARAMETER(bool, FOLDS);         // `dequantize` multiplies by the group's scale. Else the group's sums are.
PARAMETER(bool, ROW_FACTORS);   // a float32 for each row of the panels, which multiplies its sums
PARAMETER(bool, WIDE_ROWS);     // a negative factor marks a row whose scales span too much to be folded

constexpr int SPAN_WORDS = WEIGHT_BITS / 4, CODE_BYTES = 1024 * WEIGHT_BITS, GROUPS = 128 / GROUP_K;
constexpr int SCALE_BYTES = WEIGHT_SCALE == NO_TYPE ? 0 : bytes_of(WEIGHT_SCALE);
constexpr int MMAS_PER_SPAN = bytes_of(INPUT);
using Fragment = u32[4 * MMAS_PER_SPAN];  // a span of the thread's two rows

// What a span's elements are scaled by, as stored. `zeros` has its zero point in both halves. `scales` has two
// neighbouring groups', so that one instruction converts both: the span's is in `half`, or with groups of 16 in each.
// For 8-bit tokens a byte comes alone.
struct Group {
  u32 scales, zeros;
  int half;
};

// Every file here defines this, and UNIT: the power of two by which its results must still be multiplied. It writes
// every second register of a fragment: the upper row's from `a`, or the lower row's from `a + 1`.
template <bool Folded> DEVICE void dequantize(const u32* words, Group group, u32* a);

// ---- Pairs of 16-bit floats of the tokens' type
DEVICE u32 multiply_halves(u32 a, u32 b) {
  if constexpr (INPUT == F16) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 subtract_halves(u32 a, u32 b) {
  if constexpr (INPUT == F16) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
// One half in both places. A multiplication can take its operand so at no cost.
DEVICE u32 both_halves(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}
// As dot products these run on the multipliers, and spare the integer pipe, which bounds dequantising.
DEVICE u32 byte_of(u32 word, int i) { return __dp4a(word, 1u << 8 * i, 0u); }
DEVICE u32 upper_half(u32 word) { return __dp2a_lo(word, 0x100u, 0u); }
// (a & mask) | bits in one instruction, which the compiler does not find when two operands are constants.
DEVICE u32 and_or(u32 a, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(a) : "r"(mask), "r"(bits));
  return a;
}
// An unsigned code in the low byte of a bfloat16 is that number over 2^133. So one fma makes (code - 2^ZeroBit) *
// scale, and rounds it once. No bfloat16 holds 2^133, so the results are over CODE_UNIT, and a scale must be under
// 2^35.
constexpr bool FMA_CODES = FOLDS && INPUT == BF16 && !ZEROS;
constexpr float CODE_UNIT = FMA_CODES ? 0x1p40 : 1;
template <int ZeroBit> DEVICE u32 scaled_codes(u32 codes, int shifted_by, Group group) {
  constexpr int NEGATIVE = 256;  // The sign lies above the exponent.
  const auto times_two_to = [&](u32 power) {
    return both_halves(multiply_halves(group.scales, (127 + power) * 0x00800080), group.half);
  };
  const u32 factor = times_two_to(133 - 40 - shifted_by), offset = times_two_to(NEGATIVE + ZeroBit - 40);
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(codes) : "r"(factor), "r"(offset));
  return codes;
}
// The i-th pair of a word's e2m1 codes, over 2^126 (bfloat16) or 2^14 (float16). Their bits go to the sign and round
// the bottom of the exponent, so that the subnormal code is subnormal there too.
DEVICE u32 tiny_e2m1(u32 word, int i) {
  // Preshuffled, three pairs lie there but for a shift. One multiplication collects the fourth from the bits between.
  u32 bits = i < 3 ? word << 3 * i : (word >> 7 & 0x00D800D8) * 0x821;
  if constexpr (PLAIN) bits = (word >> 4 * i & 0x000F000F) * 0x1040;
  bits &= 0x81C081C0;
  return INPUT == F16 ? bits * 9 & 0x8E008E00 : bits;
}

#include <dequantizer>

// ---- A K block of a preshuffled panel: the upper rows' words, the lower rows', their scales, then their zero points.
template <int Bytes> DEVICE void load_aligned(u32* to, const u8* from) {
  if constexpr (Bytes >= 16)
    UNROLL_FOR (int i = 0; i < Bytes / 16; ++i) ((uint4*)to)[i] = ((const uint4*)from)[i];
  else if constexpr (Bytes == 8) *(uint2*)to = *(const uint2*)from;
  else if constexpr (Bytes > 0) *to = *(const typename Either<Bytes == 4, u32, u16>::Type*)from;
}

// A thread's words of `Spans` spans, for its upper and its lower row. It has 16 bytes in each run of 2048.
template <int Spans> struct Codes {
  static constexpr int WORDS = Spans * SPAN_WORDS;
  alignas(16) u32 words[2][WORDS];

  DEVICE void load(const u8* panel, int first_span = 0) {
    UNROLL_FOR (int row = 0; row < 2; ++row)
      UNROLL_FOR (int i = 0; i < WORDS; i += 4) {
        const int word = first_span * SPAN_WORDS + i;
        const u8* at = panel + row * (CODE_BYTES / 2) + word / 4 * 2048 + threadIdx.x % 128 * 16 + word % 4 * 4;
        load_aligned<4 * least(WORDS, 4)>(words[row] + i, at);
      }
  }
  DEVICE const u32* span(int row, int i) const { return words[row] + i * SPAN_WORDS; }
};

// The scales and zero points of a thread's two rows lie together: first the upper row's groups, then the lower's.
DEVICE const u8* scales_in(const u8* panel) {
  return panel + CODE_BYTES + threadIdx.x % 128 / 4 * (2 * GROUPS * SCALE_BYTES);
}
DEVICE const u8* zeros_in(const u8* panel) {
  return panel + CODE_BYTES + 64 * GROUPS * SCALE_BYTES + threadIdx.x % 128 / 4 * (2 * GROUPS);
}

DEVICE float scale_at(const void* scales, i64 i) {
  if constexpr (WEIGHT_SCALE == E8M0) return from_e8m0(((const u8*)scales)[i]);
  else if constexpr (WEIGHT_SCALE == E4M3) return from_half(F16, from_e4m3_pair(((const u8*)scales)[i]));
  else return WEIGHT_SCALE == F32 ? ((const float*)scales)[i] : from_half(WEIGHT_SCALE, ((const u16*)scales)[i]);
}

// A span's group, out of the scales and zero points of two rows.
DEVICE Group group_of(const u32* scales, const u32* zeros, int row, int span) {
  const int i = row * GROUPS + 32 * span / GROUP_K;
  Group group = {0, ZEROS ? select_bytes(zeros[i / 4], 0, 0x4040 + i % 4 * 0x101) : 0, i % 2};
  if constexpr (SCALE_BYTES != 1) group.scales = scales[i / 2];
  else if constexpr (INPUT == E4M3) group.scales = byte_of(scales[i / 4], i % 4);
  else group.scales = select_bytes(scales[i / 4], 0, 0x4140 + i / 2 % 2 * 0x202);
  return group;
}

// All that a thread needs of one K block of a panel of 64 rows.
struct Panel {
  Codes<4> codes;
  alignas(16) u32 scales[ceil_div(2 * GROUPS * SCALE_BYTES + 1, 4)] = {}, zeros[2] = {};

  DEVICE void load(const u8* panel) {
    codes.load(panel);
    load_aligned<2 * GROUPS * SCALE_BYTES>(scales, scales_in(panel));
    load_aligned<2 * GROUPS * ZEROS>(zeros, zeros_in(panel));
  }
  // Bits of each of those loads, for `Consumer::release`.
  DEVICE u32 loaded() const {
    u32 bits = zeros[0];
    UNROLL_FOR (int i = 0; i < Codes<4>::WORDS; i += 4) bits |= codes.words[0][i] | codes.words[1][i];
    UNROLL_FOR (int i = 0; 4 * i < 2 * GROUPS * SCALE_BYTES; i += 4) bits |= scales[i];
    return bits;
  }
  DEVICE void dequantize_span(Fragment& a, int span) const {
    UNROLL_FOR (int row = 0; row < 2; ++row)
      dequantize<FOLDS>(codes.span(row, span), group_of(scales, zeros, row, span), a + row);
    pin(a);
  }
  template <int Spans> DEVICE void dequantize_into(Fragment (&a)[Spans], int first = 0) const {
    UNROLL_FOR (int i = 0; i < Spans; ++i) dequantize_span(a[i], first + i);
  }
};
