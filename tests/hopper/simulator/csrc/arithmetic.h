// Instructions that compute within a lane.

// The result is `f` of up to three operands, element by element.
void integers(Step& s, i64 (*f)(i64 a, i64 b, i64 c, Type type)) {
  const Type type = s.type();
  u64 *d = s[0], *a = s[1], *b = s[2], *c = s[3];
  for (int lane : s.lanes) {
    u64 word = 0;
    for (int at = 0; at < type.elements * type.bits; at += type.bits) {
      const i64 result = f(type.integer(a[lane] >> at), type.integer(b[lane] >> at), c[lane] >> at, type);
      word |= (type.elements > 1 ? result & type.mask() : result) << at;
    }
    d[lane] = word;
  }
}

struct Rounding {
  const int mode;
  explicit Rounding(const Step& s)
      : mode(s.has("rz") || s.has("rzi")   ? FE_TOWARDZERO
             : s.has("rm") || s.has("rmi") ? FE_DOWNWARD
             : s.has("rp") || s.has("rpi") ? FE_UPWARD
                                           : FE_TONEAREST) {
    if (mode != FE_TONEAREST) fesetround(mode);
  }
  ~Rounding() {
    if (mode != FE_TONEAREST) fesetround(FE_TONEAREST);
  }
};
double flushed(const Step& s, double x) { return s.has("ftz") && fabs(x) < 0x1p-126 ? copysign(0, x) : x; }
u64 float_result(const Step& s, double x) {
  if (s.has("sat")) x = x > 0 ? std::min(x, 1.0) : 0;
  if (s.has("relu") && x < 0) x = 0;
  return s.type().rounded(flushed(s, x), s.has("satfinite"));
}
// A double has enough bits that rounding it again is the same as rounding once. Approximations come out exact.
void floats(Step& s, double (*f)(double a, double b, double c, const Step& s)) {
  const Rounding rounding(s);
  const Type type = s.type();
  u64 *d = s[0], *a = s[1], *b = s[2], *c = s[3];
  for (int lane : s.lanes) {
    u64 word = 0;
    for (int at = 0; at < type.elements * type.bits; at += type.bits) {
      const auto value = [&](const u64* row) { return flushed(s, type.real(row[lane] >> at)); };
      word |= float_result(s, f(value(a), value(b), value(c), s)) << at;
    }
    d[lane] = word;
  }
}
#define INTEGERS(result) integers(s, [](i64 a, i64 b, i64 c, Type type) -> i64 { return result; })
#define FLOATS(result) floats(s, [](double a, double b, double c, const Step& s) -> double { return result; })
#define NUMBERS(result) s.type().mantissa ? FLOATS(result) : INTEGERS(result)

COMPUTATION("add") { NUMBERS(a + b); }
COMPUTATION("sub") { NUMBERS(a - b); }
COMPUTATION("neg") { NUMBERS(-a); }
COMPUTATION("abs") { NUMBERS(std::abs(a)); }
COMPUTATION("mul") { NUMBERS(a * b); }
COMPUTATION("mad") { NUMBERS(a * b + c); }
i64 high_product(i64 a, i64 b, Type type) {
  return (type.is_signed ? __int128(a) * b : __int128(u64(a)) * u64(b)) >> type.bits;
}
COMPUTATION("mul.hi") { INTEGERS(high_product(a, b, type)); }
COMPUTATION("mad.hi") { INTEGERS(high_product(a, b, type) + c); }
// Of a's unsigned fields of so many bits, and b's first bytes.
u64 dot_product(u64 a, u64 b, int bits) {
  u64 sum = 0;
  for (int i = 0; i < 32 / bits; ++i) sum += (a >> bits * i & ((1 << bits) - 1)) * (b >> 8 * i & 0xFF);
  return sum;
}
COMPUTATION("dp4a") { INTEGERS(dot_product(a, b, 8) + c); }
COMPUTATION("dp2a.lo") { INTEGERS(dot_product(a, b, 16) + c); }
COMPUTATION("div") { s.type().mantissa ? FLOATS(a / b) : INTEGERS(!b ? -1 : type.is_signed ? a / b : u64(a) / b); }
COMPUTATION("rem") { INTEGERS(!b ? -1 : type.is_signed ? a % b : u64(a) % b); }
COMPUTATION("fma") { FLOATS(s.type().bits == 32 ? fmaf(a, b, c) : fma(a, b, c)); }
COMPUTATION("rcp") { FLOATS(1 / a); }
COMPUTATION("sqrt") { FLOATS(sqrt(a)); }
COMPUTATION("rsqrt") { FLOATS(1 / sqrt(a)); }
COMPUTATION("ex2") { FLOATS(exp2(a)); }
COMPUTATION("lg2") { FLOATS(log2(a)); }
COMPUTATION("tanh") { FLOATS(tanh(a)); }
COMPUTATION("copysign") { FLOATS(copysign(b, a)); }

double extreme(const Step& s, double a, double b, bool largest) {
  const double sign = std::signbit(a) != std::signbit(b) ? -1 : 1;
  if (s.has("abs")) a = fabs(a), b = fabs(b);
  if (a != a || b != b) return s.has("NaN") ? NAN : fmax(a, b) * (s.has("xorsign") ? sign : 1);
  const bool less = a < b || (a == b && std::signbit(a));
  return (less == largest ? b : a) * (s.has("xorsign") ? sign : 1);
}
COMPUTATION("min") { s.type().mantissa ? FLOATS(extreme(s, a, b, false)) : INTEGERS(type.less(a, b) ? a : b); }
COMPUTATION("max") { s.type().mantissa ? FLOATS(extreme(s, a, b, true)) : INTEGERS(type.less(a, b) ? b : a); }

// The operation that a modifier names, for atomics and reductions.
u64 combine(const Step& s, u64 a, u64 b) {
  const Type type = s.type();
  if (s.has("add")) return type.mantissa ? type.rounded(type.real(a) + type.real(b)) : a + b;
  if (s.has("min") || s.has("max")) return type.less(type.integer(a), type.integer(b)) == s.has("min") ? a : b;
  if (s.has("inc")) return a >= b ? 0 : a + 1;
  return s.has("and") ? a & b : s.has("or") ? a | b : s.has("xor") ? a ^ b : b;
}

// ---- Bits
COMPUTATION("and") { INTEGERS(a & b); }
COMPUTATION("or") { INTEGERS(a | b); }
COMPUTATION("xor") { INTEGERS(a ^ b); }
COMPUTATION("not") { INTEGERS(~a); }
COMPUTATION("shl") { INTEGERS(u32(b) < 64 ? a << u32(b) : 0); }
COMPUTATION("shr") { INTEGERS(type.is_signed ? a >> std::min(u32(b), 63u) : u32(b) < 64 ? u64(a) >> u32(b) : 0); }
COMPUTATION("popc") { INTEGERS(std::popcount(u64(a))); }
COMPUTATION("clz") { INTEGERS(type.bits - std::bit_width(u64(a))); }
COMPUTATION("bfind") { INTEGERS(i64(std::bit_width(u64(type.less(a, 0) ? ~a : a))) - 1); }
COMPUTATION("bfind.shiftamt") { INTEGERS(a ? type.bits - std::bit_width(u64(a)) : -1); }
COMPUTATION("selp") {
  u64 *d = s[0], *a = s[1], *b = s[2], *c = s[3];
  for (int lane : s.lanes) d[lane] = c[lane] & 1 ? a[lane] : b[lane];
}

// Builds the result from `Width` bits at a time.
template <int Width> void assemble(Step& s, auto field) {
  for (int lane : s.lanes) {
    u64 word = 0;
    for (int i = 0; i < s.type().bits / Width; ++i) word |= u64(field(lane, i) & ((1 << Width) - 1)) << i * Width;
    s[0][lane] = word;
  }
}
COMPUTATION("brev") {
  assemble<1>(s, [&](int lane, int i) { return s[1][lane] >> (s.type().bits - 1 - i); });
}
COMPUTATION("prmt") {
  const u64 *low = s[1], *high = s[2], *selectors = s[3];
  assemble<8>(s, [&](int lane, int i) {
    const int selector = selectors[lane] >> 4 * i;
    const int8_t byte = (high[lane] << 32 | u32(low[lane])) >> 8 * (selector & 7);
    return selector & 8 ? byte >> 7 : byte;
  });
}
COMPUTATION("vabsdiff4") {
  assemble<8>(s, [&](int lane, int i) { return abs(u8(s[1][lane] >> 8 * i) - u8(s[2][lane] >> 8 * i)); });
}
COMPUTATION("lop3") {
  const u64 *a = s[1], *b = s[2], *c = s[3], table = s.uniform(4);
  for (int lane : s.lanes) {
    u64 word = 0;
    for (int i : Lanes{u32(table)})
      word |= (i & 4 ? a[lane] : ~a[lane]) & (i & 2 ? b[lane] : ~b[lane]) & (i & 1 ? c[lane] : ~c[lane]);
    s[0][lane] = word;
  }
}
u64 low_bits(int count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }
COMPUTATION("bfe") {
  INTEGERS((u8(c) ? Type{std::min<int>(u8(c), 64), 0, type.is_signed}.integer(a >> std::min<int>(u8(b), 63)) : 0));
}
COMPUTATION("bfi") {
  for (int lane : s.lanes) {
    const int start = u8(s[3][lane]);
    const u64 mask = low_bits(start + u8(s[4][lane])) & ~low_bits(start);
    s[0][lane] = (s[1][lane] << start % 64 & mask) | (s[2][lane] & ~mask);
  }
}
COMPUTATION("shf") {
  for (int lane : s.lanes) {
    const u64 both = s[2][lane] << 32 | u32(s[1][lane]);
    const u32 count = s.has("clamp") ? std::min(u32(s[3][lane]), 32u) : s[3][lane] & 31;
    s[0][lane] = s.has("l") ? both << count >> 32 : both >> count;
  }
}

// ---- Moves, comparisons and conversions
COMPUTATION("mov") {
  const int parts = std::max(s.size(0), s.size(1)), bits = s.type().bits / parts;
  for (int lane : s.lanes) {
    u64 word = bits == 1 ? 0 : s.instruction.operands[1].offset;  // A predicate's offset only marks it.
    for (int i = 0; i < s.size(1); ++i) word += (s.row(1, i)[lane] & low_bits(s.size(1) > 1 ? bits : 64)) << i * bits;
    for (int i = 0; i < s.size(0); ++i) s.row(0, i)[lane] = word >> i * bits;
  }
}

COMPUTATION("setp") {
  const bool if_less =
      s.has("lt") || s.has("le") || s.has("ne") || s.has("ltu") || s.has("leu") || s.has("neu") || s.has("lo");
  const bool if_more =
      s.has("gt") || s.has("ge") || s.has("ne") || s.has("gtu") || s.has("geu") || s.has("neu") || s.has("hi");
  const bool if_same = s.has("eq") || s.has("le") || s.has("ge") || s.has("equ") || s.has("leu") || s.has("geu");
  const bool if_nan =
      s.has("equ") || s.has("neu") || s.has("ltu") || s.has("leu") || s.has("gtu") || s.has("geu") || s.has("nan");
  const Type type = s.type();
  u64 *d = s[0], *a = s[1], *b = s[2];
  if (s.size(0) > 1 || type.elements > 1) fail("the simulator has no setp with two results");
  for (int lane : s.lanes) {
    bool result;
    if (type.mantissa) {
      const double x = flushed(s, type.real(a[lane])), y = flushed(s, type.real(b[lane]));
      result = x != x || y != y ? if_nan : s.has("num") || (x < y ? if_less : x > y ? if_more : if_same);
    } else {
      const i64 x = type.integer(a[lane]), y = type.integer(b[lane]);
      result = x == y ? if_same : type.less(x, y) ? if_less : if_more;
    }
    d[lane] = s.operands() > 3 ? combine(s, result, s[3][lane]) : result;
  }
}

COMPUTATION("cvt") {
  const Rounding rounding(s);
  const Type to = s.type(0), from = s.type(1);
  const bool whole = s.has("rni") || s.has("rzi") || s.has("rmi") || s.has("rpi");
  const double lowest = to.is_signed ? -ldexp(1, to.bits - 1) : 0, highest = to.mask() >> to.is_signed;
  for (int lane : s.lanes) {
    u64 word = 0;
    for (int i = 0; i < to.elements; ++i) {
      // Of two operands, the first goes to the upper half.
      const u64 source = s.operands() > 2 ? s[2 - i][lane] : s[1][lane] >> i * from.bits;
      const double value = whole ? rint(from.real(source)) : from.real(source);
      if (to.mantissa) word |= float_result(s, flushed(s, value)) << i * to.bits;
      else if (!from.mantissa && !s.has("sat")) word = to.integer(from.integer(source));
      else word = value != value ? 0 : value >= highest ? to.mask() >> to.is_signed : __int128(std::max(value, lowest));
    }
    s[0][lane] = word;
  }
}
