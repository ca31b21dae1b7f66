// Widens quantized panels into the panels that multiply_strip takes.

// Of field `field` of each word.
template <Codes Kind>
INLINE Floats code_values(Words words, int field, const float* table) {
  constexpr int kBits = bits_of(Kind);
  const Words codes = words >> field * kBits & ((1u << kBits) - 1);
  if constexpr (Kind == Codes::kFp8) {
    return fp8_values(words, field);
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
    store(out + lane, small_scales(kind, scales + lane, lines, group));
  }
}

// A word of a panel of `Out`, from the weights that `weight(field)` gives.
template <typename Out, typename Weight>
INLINE Floats word_of(const Weight& weight, int field) {
  if constexpr (kPerWord<Out> == 1) return weight(field);
  // Two bfloat16, each rounded to nearest.
  const Words low = (Words)weight(field) + 0x8000, high = (Words)weight(field + 1) + 0x8000;
  return (Floats)(low >> 16 | (high & 0xffff0000u));
}

// Widens `lines` lines of codes, whose columns have the group words in the line `group`.
template <Codes Kind, typename Out>
void widen_lines(const Coding& coding, const uint32_t* codes, const uint32_t* group, int64_t lines,
                 Out* out) {
  constexpr int kBits = bits_of(Kind), kFields = 32 / kBits;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const Group own = read_group<kBits>(coding.zeros, load<Words>(group + lane));
    const Floats zero = Kind == Codes::kFp8 || Kind == Codes::kTable ? Floats{} : own.zero;
    for (int64_t line = 0; line < lines; ++line) {
      __builtin_prefetch(codes + (line + 32) * kPanel);
      const Words fields = load<Words>(codes + line * kPanel + lane);
      const auto weight = [&](int field) __attribute__((always_inline)) {
        return (code_values<Kind>(fields, field, coding.table) - zero) * own.scale + own.offset;
      };
      UNROLL for (int field = 0; field < kFields; field += kPerWord<Out>) {
        const Floats word = word_of<Out>(weight, field);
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
