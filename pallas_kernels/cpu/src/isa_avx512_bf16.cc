#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

#if defined(EMULATE_X86)
TARGET_BEGIN("sse2")
#else
TARGET_BEGIN("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#define NARROW_LANES(floats) _mm512_cvtneps_pbh((__m512)(floats))
#endif
namespace jax_engine {
namespace {
constexpr int kLanes = 16, kTileRows = 8, kWideTileRows = 8;
constexpr bool kHasBf16Dot = true;

template <typename Sums, typename Pairs>
inline __attribute__((always_inline)) Sums bf16_dot(Sums sums, Pairs left, Pairs right) {
#if defined(EMULATE_X86)
  sums += (Sums)(left & 0xffff0000u) * (Sums)(right & 0xffff0000u);
  return sums + (Sums)(left << 16) * (Sums)(right << 16);
#else
  return (Sums)_mm512_dpbf16_ps((__m512)sums, (__m512bh)left, (__m512bh)right);
#endif
}

#include "all_kernels.inc"
}  // namespace

const FloatKernels kAvx512Bf16 = kKernels;
}  // namespace jax_engine
TARGET_END
#endif
