// An integer code's weight is (code - zero) * scale + offset.
struct Group {
  Floats scale, zero, offset;
};

template <int Bits>
INLINE Group read_group(Zeros zeros, Words words) {
  constexpr uint32_t kMask = (1u << Bits) - 1;
  const Floats middle = splat(1 << (Bits - 1));
  if (zeros == Zeros::kNone) return {(Floats)words, middle, Floats{}};
  if (zeros == Zeros::kOffset) {
    return {(Floats)(words & 0xffff0000u), middle, (Floats)(words << 16)};
  }
  const Floats zero = __builtin_convertvector((Ints)(words & kMask), Floats);
  return {(Floats)(words & ~kMask), zero, Floats{}};
}

// Of byte `field` of each word. It forms no subnormal float32, which XLA's threads flush to zero.
INLINE Floats fp8_values(Words words, int field) {
  const Words placed = field < 3 ? words << (20 - 8 * field) : words >> 4;
  const Words magnitude = placed & 0x7fu << 20;
  const Floats normal = (Floats)(magnitude + (120u << 23)), subnormal = normal * 2 - 0x1p-6f;
  const Words value = (Words)(subnormal < normal ? subnormal : normal);
  const Words nan = (Words)(magnitude == 0x7fu << 20) & 0x7fc00000u;
  return (Floats)(value | nan | (placed << 4 & 0x80000000u));
}

// Whether any byte is zero, subnormal or NaN in FP8, which few weights are.
template <int Count>
INLINE bool has_unusual_fp8(const Words (&words)[Count]) {
  Words ordinary = ~Words{};
  UNROLL for (int i = 0; i < Count; ++i) {
    const Words magnitudes = words[i] & 0x7f7f7f7fu;  // The top bits tell 8 and more from 127.
    ordinary &= (magnitudes + 0x78787878u) ^ (magnitudes + 0x01010101u);
  }
  uint64_t parts[kLanes / 2], all = ~0ull;
  std::memcpy(parts, &ordinary, sizeof parts);
  UNROLL for (uint64_t part : parts) all &= part;
  return ~all & 0x8080808080808080u;
}

// The same values for the others, in half the steps.
INLINE Floats ordinary_fp8_values(Words words, int field) {
  return (Floats)(((Words)((Ints)(words << (24 - 8 * field)) >> 4) & 0x87f00000u) + (120u << 23));
}

// One group's scales, from the `lines` that end a panel: the 8-bit ones, and then their factors.
INLINE Floats small_scales(Scales kind, const uint32_t* scales, int64_t lines, int64_t group) {
  const Words codes = load<Words>(scales + group / 4 * kPanel) >> group % 4 * 8 & 0xff;
  const Floats values = kind == Scales::kE8m0 ? (Floats)(codes << 23) : fp8_values(codes, 0);
  return values * load<Floats>(scales + (lines - 1) * kPanel);
}
