// Element types, small tensors, and loading and storing floats of any type.
enum Type { F32, BF16, F16, E4M3, INT8, E2M1, INT4, E8M0, I32, I64, NO_TYPE };
constexpr int bytes_of(Type type) {
  return type == I64 ? 8 : type == F32 || type == I32 ? 4 : type == BF16 || type == F16 ? 2 : 1;
}
DEVICE float infinity() { return __uint_as_float(0x7F800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7FFFFFFF); }

DEVICE float from_e8m0(u32 byte) {
  const float power = __uint_as_float(max(byte << 23, 0x400000));  // Byte 0 is subnormal.
  return fmaf(power, 0, power);                                    // Byte 255 is NaN, not infinity.
}
DEVICE float from_half(Type type, u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
  return type == F16 ? value : __uint_as_float(bits << 16);
}
// The two e4m3 in the low bits, as float16.
DEVICE u32 from_e4m3_pair(u32 bits) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(u16(bits)));
  return bits;
}
DEVICE u32 to_halves(Type type, float low, float high) {
  u32 pair;
  if (type == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE float rounded_to(Type type, float value) {
  return type == F32 ? value : from_half(type, to_halves(type, value, 0));
}

// A small tensor whose type is not worth a kernel of its own. It is absent if `data` is null.
struct Array {
  const void* data;
  Type type;
  // Each reads an element's two ends, which may be one. With no branch, several loads can be in flight.
  DEVICE float real(i64 i) const {
    const u32 low = ((const u16*)data)[i << (type == F32)],
              high = ((const u16*)data)[(i << (type == F32)) + (type == F32)];
    return type == F16 ? from_half(F16, high) : __uint_as_float(high << 16 | (type == F32 ? low : 0));
  }
  DEVICE i64 integer(i64 i) const {
    const int low = ((const int*)data)[i << (type == I64)],
              high = ((const int*)data)[(i << (type == I64)) + (type == I64)];
    return i64(type == I64 ? high : high >> 31) << 32 | u32(low);
  }
};

// A whole model passes through L2 between two uses of a layer's map or bias. So a CTA asks for it before it waits.
DEVICE void prefetch(const Array& array, u32 size) {
  const u32 first = 128 * threadIdx.x;
  if (array.data && first < size * bytes_of(array.type)) prefetch_line((const u8*)array.data + first);
}

// Scales, float32 or e8m0, with any strides.
template <bool E8m0> struct Scales {
  using Bits = typename Either<E8m0, u8, u32>::Type;
  Bits* data;
  i64 group_stride;
  u32 row_stride, k_stride;

  DEVICE i64 offset(u32 group, u32 row, u32 k_block) const {
    return group * group_stride + u64(k_block) * k_stride + u64(row) * row_stride;
  }
  DEVICE Bits* at(u32 group, u32 row, u32 k_block) const { return data + offset(group, row, k_block); }
  static DEVICE float decode(u32 bits) { return E8m0 ? from_e8m0(bits) : __uint_as_float(bits); }
  static DEVICE Bits encode(float scale) { return __float_as_uint(scale) >> (E8m0 ? 23 : 0); }
};

// ---- Eight neighbouring floats, in 16 or 32 aligned bytes
template <Type T> DEVICE void load8(float* values, const void* from) {
  if constexpr (T == F32) {
    const float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
    values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
    values[4] = b.x, values[5] = b.y, values[6] = b.z, values[7] = b.w;
  } else {
    const uint4 all = *(const uint4*)from;
    const u32 pairs[4] = {all.x, all.y, all.z, all.w};
    UNROLL_FOR (int i = 0; i < 4; ++i) {
      values[2 * i] = from_half(T, pairs[i]);
      values[2 * i + 1] = T == BF16 ? __uint_as_float(pairs[i] & 0xFFFF0000) : from_half(T, pairs[i] >> 16);
    }
  }
}
template <Type T> DEVICE void store8(void* to, const float* v) {
  if constexpr (T == F32) ((float4*)to)[0] = {v[0], v[1], v[2], v[3]}, ((float4*)to)[1] = {v[4], v[5], v[6], v[7]};
  else
    *(uint4*)to = {to_halves(T, v[0], v[1]), to_halves(T, v[2], v[3]), to_halves(T, v[4], v[5]),
                   to_halves(T, v[6], v[7])};
}
// Predicated by hand: a branch round each of many stores is several times slower.
template <Type T> DEVICE void store1(bool wanted, void* to, i64 i, float value) {
  const u8* at = (u8*)to + i * bytes_of(T);
  const u32 bits = T == F32 ? __float_as_uint(value) : to_halves(T, value, 0);
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u%3 [%0], %1;}" ::"l"(at), "r"(bits),
               "r"(u32(wanted)), "n"(8 * bytes_of(T)));
}

DEVICE void store16(bool wanted, void* to, uint4 words) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(u32(wanted)));
}
