#if defined(__x86_64__)
#include "kernels.h"

// EMULATE_AVX512 builds the same 16-lane code from narrower instructions, for the tests.
#if defined(EMULATE_AVX512)
TARGET_BEGIN("sse2")
#else
TARGET_BEGIN("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#endif
namespace jax_engine {
namespace {
constexpr int kLanes = 16, kTileRows = 8, kWideTileRows = 8;
constexpr bool kHasBf16Dot = false;
#include "all_kernels.inc"
}  // namespace

const InstructionSet kAvx512{"avx512", kKernels<float>, kKernels<bf16>};
}  // namespace jax_engine
TARGET_END
#endif
