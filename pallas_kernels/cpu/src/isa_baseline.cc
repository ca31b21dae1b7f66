// 128-bit vectors, which every 64-bit processor has: NEON on Arm and SSE2 on x86.
#include "kernels.h"

namespace jax_engine {
namespace {
constexpr int kLanes = 4, kWideTileRows = 1;
#if defined(__aarch64__)
constexpr int kTileRows = 5;
#else
constexpr int kTileRows = 2;
#endif
constexpr bool kHasBf16Dot = false;
#include "all_kernels.inc"
}  // namespace

const FloatKernels kBaseline = kKernels;
}  // namespace jax_engine
