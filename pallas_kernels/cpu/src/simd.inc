// Vectors of kLanes floats, in the compiler's own vector types.

#define INLINE inline __attribute__((always_inline))
#define UNROLL PRAGMA(GCC unroll 16)

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kRoundingBias = 12582912.0f;  // 1.5 * 2^23 leaves an integer in the low bits.

template <typename Value>
INLINE Value load(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

INLINE void store(float* address, Floats value) { std::memcpy(address, &value, sizeof value); }

// Into the second-level cache, which can wait for more lines at once than the first.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

INLINE float sum_lanes(Floats value) {
  float sum = 0;
  UNROLL for (int i = 0; i < kLanes; ++i) sum += value[i];
  return sum;
}

// By halves, so that few steps wait for one another.
INLINE float max_lanes(Floats value) {
  float tops[kLanes];
  store(tops, value);
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    UNROLL for (int i = 0; i < half; ++i) tops[i] = std::max(tops[i], tops[i + half]);
  }
  return tops[0];
}

// e^x for x <= 0, to about one unit in the last place. Minus infinity gives 0, and NaN stays NaN.
INLINE Floats exp_nonpositive(Floats x) {
  const Floats biased = x * 1.44269504f + kRoundingBias;
  const Floats n = biased - kRoundingBias;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, in two exact parts.
  Floats series = r * (1.0f / 5040) + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  const Floats two_to_n = (Floats)(((Words)biased + 127) << 23);
  return x < -87.0f ? Floats{} : series * two_to_n;
}

INLINE Floats tanh_lanes(Floats x) {
  const Floats e = exp_nonpositive(x < 0.0f ? x + x : -(x + x));
  const Floats magnitude = (1.0f - e) / (1.0f + e);
  // Near zero 1 - e cancels, and the series does not.
  const Floats s = x * x;
  const Floats series = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315)));
  return s < 0.03f ? series : (x < 0.0f ? -magnitude : magnitude);
}

// Rounds to nearest, ties to even.
template <typename Element>
INLINE Element narrow(float value) {
  if constexpr (std::is_same_v<Element, float>) {
    return value;
  } else {
    const uint32_t bits = load<uint32_t>(&value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
}

template <typename Element>
INLINE void narrow_all(const float* from, int64_t count, Element* to) {
  int64_t i = 0;
  if constexpr (std::is_same_v<Element, bf16>) {
    for (; i + kLanes <= count; i += kLanes) {
#if defined(NARROW_LANES)
      const auto narrowed = NARROW_LANES(load<Floats>(from + i));
#else
      typedef bf16 Narrow __attribute__((vector_size(2 * kLanes)));
      const Words bits = load<Words>(from + i), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      const Narrow narrowed =
          __builtin_convertvector((Floats)bits != (Floats)bits ? Words{} + 0x7fc0 : rounded, Narrow);
#endif
      std::memcpy(to + i, &narrowed, sizeof narrowed);
    }
  }
  for (; i < count; ++i) to[i] = narrow<Element>(from[i]);
}

// Working memory that a thread keeps between calls, aligned to a cache line.
template <typename Element>
Element* grow(std::vector<char>& memory, int64_t count) {
  const size_t bytes = count * sizeof(Element) + 64;
  if (memory.size() < bytes) memory.resize(bytes);
  return reinterpret_cast<Element*>(round_up(reinterpret_cast<intptr_t>(memory.data()), 64));
}
