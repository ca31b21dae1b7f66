// Widens quantized panels into the panels that multiply_strip takes.

template <Codes Kind>
INLINE Floats code_values(Words codes, const float* table) {
  if constexpr (Kind == Codes::kFp8) {
    // No subnormal float32 is formed on the way: XLA's threads would flush it to zero.
    const Words magnitude = codes & 0x7f;
    Floats value = (Floats)((magnitude << 20) + (120u << 23));
    value = magnitude < 8 ? __builtin_convertvector((Ints)magnitude, Floats) * 0x1p-9f : value;
    value = magnitude == 0x7f ? splat(std::numeric_limits<float>::quiet_NaN()) : value;
    return (Floats)((Words)value | (codes & 0x80) << 24);
  } else if constexpr (Kind == Codes::kTable) {
#if !defined(__clang__)
    if constexpr (kLanes >= 8) {
      return __builtin_shuffle(load<Floats>(table), load<Floats>(table + 16 - kLanes), codes);
    }
#endif
    Floats value;
    UNROLL for (int i = 0; i < kLanes; ++i) value[i] = table[codes[i]];
    return value;
  } else {
    return __builtin_convertvector((Ints)codes, Floats);
  }
}

// Writes a group's line of float32 scales, from the `lines` of 8-bit ones that end a panel.
INLINE void widen_scales(Scales kind, const uint32_t* scales, int64_t lines, int64_t group,
                         float* out) {
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const Words codes = load<Words>(scales + group / 4 * kPanel + lane) >> group % 4 * 8 & 0xff;
    const Floats values =
        kind == Scales::kE8m0 ? (Floats)(codes << 23) : code_values<Codes::kFp8>(codes, nullptr);
    store(out + lane, values * load<Floats>(scales + (lines - 1) * kPanel + lane));
  }
}

// Widens `lines` lines of codes, whose columns have the group words in the line `group`.
template <Codes Kind, typename Out>
void widen_lines(const Coding& coding, const uint32_t* codes, const uint32_t* group, int64_t lines,
                 Out* out) {
  constexpr int kBits = bits_of(Kind), kFields = 32 / kBits;
  constexpr uint32_t kMask = (1u << kBits) - 1;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const Group own = read_group<kBits>(coding.zeros, load<Words>(group + lane));
    const Floats zero = Kind == Codes::kFp8 || Kind == Codes::kTable ? Floats{} : own.zero;
    for (int64_t line = 0; line < lines; ++line) {
      __builtin_prefetch(codes + (line + 32) * kPanel);
      const Words fields = load<Words>(codes + line * kPanel + lane);
      const auto weight = [&](int field) __attribute__((always_inline)) {
        const Floats value = code_values<Kind>(fields >> field * kBits & kMask, coding.table);
        return (value - zero) * own.scale + own.offset;
      };
      UNROLL for (int field = 0; field < kFields; field += kPerWord<Out>) {
        Floats word = weight(field);
        if constexpr (kPerWord<Out> == 2) {  // Two bfloat16, each rounded to nearest.
          const Words low = (Words)word + 0x8000, high = (Words)weight(field + 1) + 0x8000;
          word = (Floats)(low >> 16 | (high & 0xffff0000u));
        }
        std::memcpy(out + panel_offset<Out>(line * kFields + field, lane), &word, sizeof word);
      }
    }
  }
}

template <typename Out>
INLINE void widen(const Coding& coding, const uint32_t* codes, const uint32_t* group, int64_t lines,
                  Out* out) {
  switch (coding.codes) {
    case Codes::kInt2: return widen_lines<Codes::kInt2>(coding, codes, group, lines, out);
    case Codes::kInt4: return widen_lines<Codes::kInt4>(coding, codes, group, lines, out);
    case Codes::kInt8: return widen_lines<Codes::kInt8>(coding, codes, group, lines, out);
    case Codes::kFp8: return widen_lines<Codes::kFp8>(coding, codes, group, lines, out);
    case Codes::kTable: return widen_lines<Codes::kTable>(coding, codes, group, lines, out);
    case Codes::kNone: return;
  }
}
