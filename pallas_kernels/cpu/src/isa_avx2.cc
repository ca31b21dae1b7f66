#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

TARGET_BEGIN("avx2,fma")
namespace jax_engine {
namespace {
constexpr int kLanes = 8, kTileRows = 6, kWideTileRows = 2, kByteTileRows = 2;
constexpr bool kHasBf16Dot = false;

template <int Bits, typename Sums, typename Bytes>
inline __attribute__((always_inline)) Sums byte_dot(Sums sums, Bytes codes, Bytes left) {
  const auto dot = [&](Bytes small, short factor) __attribute__((always_inline)) {
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)small, (__m256i)left);
    return (Sums)_mm256_madd_epi16(pairs, _mm256_set1_epi16(factor));
  };
  if constexpr (Bits < 8) return sums + dot(codes, 1);
  // A pair of whole bytes' products would saturate 16 bits.
  return sums + dot(codes & 0x0f0f0f0f, 1) + dot(codes >> 4 & 0x0f0f0f0f, 16);
}

#include "all_kernels.inc"
}  // namespace

const InstructionSet kAvx2{"avx2", kKernels<float>, kKernels<bf16>};
}  // namespace jax_engine
TARGET_END
#endif
