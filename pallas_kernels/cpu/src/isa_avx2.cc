#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

TARGET_BEGIN("avx2,fma")
namespace jax_engine {
namespace {
constexpr int kLanes = 8, kTileRows = 6, kWideTileRows = 2, kByteTileRows = 4;
constexpr bool kHasBf16Dot = false, kCentersBytes = true, kSumsHalves = true;

template <int Bits, typename Sums, typename Bytes>
inline __attribute__((always_inline)) Sums byte_dot(Sums sums, Bytes codes, Bytes left) {
  if constexpr (Bits < 8) {
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)left);
    return (Sums)_mm256_add_epi16((__m256i)sums, pairs);
  }
  // A pair of unsigned bytes' products would saturate 16 bits, and a pair of magnitudes' does not.
  const __m256i centered = (__m256i)(codes ^ 0x80808080u);
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(centered), _mm256_sign_epi8((__m256i)left, centered));
  return sums + (Sums)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

#include "all_kernels.inc"
#include "bytes.inc"
}  // namespace

const FloatKernels kAvx2 = kKernels;
const IntegerMatmul kAvx2Bytes = integer_matmul;
}  // namespace jax_engine
TARGET_END
#endif
