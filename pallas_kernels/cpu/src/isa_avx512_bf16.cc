#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

#if defined(EMULATE_AVX512)
TARGET_BEGIN("sse2")
#else
TARGET_BEGIN("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")
#define NARROW_LANES(floats) _mm512_cvtneps_pbh((__m512)(floats))
#endif
namespace jax_engine {
namespace {
constexpr int kLanes = 16, kTileRows = 8, kWideTileRows = 8, kByteTileRows = 4;
constexpr bool kHasBf16Dot = true;

template <typename Sums, typename Pairs>
inline __attribute__((always_inline)) Sums bf16_dot(Sums sums, Pairs left, Pairs right) {
#if defined(EMULATE_AVX512)
  sums += (Sums)(left & 0xffff0000u) * (Sums)(right & 0xffff0000u);
  return sums + (Sums)(left << 16) * (Sums)(right << 16);
#else
  return (Sums)_mm512_dpbf16_ps((__m512)sums, (__m512bh)left, (__m512bh)right);
#endif
}

template <int Bits, typename Sums, typename Bytes>
inline __attribute__((always_inline)) Sums byte_dot(Sums sums, Bytes codes, Bytes left) {
#if defined(EMULATE_AVX512)
  return plain_byte_dot(sums, codes, left);
#else
  return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)left);
#endif
}

#include "all_kernels.inc"
}  // namespace

const InstructionSet kAvx512Bf16{"avx512_bf16", kKernels<float>, kKernels<bf16>};
}  // namespace jax_engine
TARGET_END
#endif
