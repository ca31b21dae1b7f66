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
