#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(EMULATE_X86)
TARGET_BEGIN("sse2")
#else
TARGET_BEGIN("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#endif
namespace jax_engine {
namespace {
constexpr int kLanes = 16, kByteTileRows = 6;
constexpr bool kCentersBytes = false, kSumsHalves = false;

template <int Bits, typename Sums, typename Bytes>
inline __attribute__((always_inline)) Sums byte_dot(Sums sums, Bytes codes, Bytes left) {
#if defined(EMULATE_X86)
  return plain_byte_dot(sums, codes, left);
#else
  return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)left);
#endif
}

#include "simd.inc"
#include "fusion.inc"
#include "tasks.inc"
#include "groups.inc"
#include "bytes.inc"
}  // namespace

const IntegerMatmul kAvx512Vnni = integer_matmul;
}  // namespace jax_engine
TARGET_END
#endif
