#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(EMULATE_X86)
TARGET_BEGIN("sse2")
#else
TARGET_BEGIN("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#endif
namespace jax_engine {
namespace {
constexpr int kLanes = 16, kTileRows = 12, kWideTileRows = 12, kByteTileRows = 4;
constexpr bool kHasBf16Dot = false, kCentersBytes = false, kSumsHalves = false;

template <int Bits, typename Sums, typename Bytes>
inline __attribute__((always_inline)) Sums byte_dot(Sums sums, Bytes codes, Bytes left) {
#if defined(EMULATE_X86)
  return plain_byte_dot(sums, codes, left);
#else
  const auto dot = [&](Bytes small, short factor) __attribute__((always_inline)) {
    const __m512i pairs = _mm512_maddubs_epi16((__m512i)small, (__m512i)left);
    return (Sums)_mm512_madd_epi16(pairs, _mm512_set1_epi16(factor));
  };
  if constexpr (Bits < 8) return sums + dot(codes, 1);
  // A pair of whole bytes' products would saturate 16 bits.
  return sums + dot(codes & 0x0f0f0f0f, 1) + dot(codes >> 4 & 0x0f0f0f0f, 16);
#endif
}

#include "all_kernels.inc"
#include "bytes.inc"
}  // namespace

const FloatKernels kAvx512 = kKernels;
const IntegerMatmul kAvx512Bytes = integer_matmul;
}  // namespace jax_engine
TARGET_END
#endif
