// 128-bit vectors, which every 64-bit processor has: NEON on Arm and SSE2 on x86.
#include "kernels.h"

namespace jax_engine {
namespace {
constexpr int kLanes = 4, kWideTileRows = 1, kByteTileRows = 0;
#if defined(__aarch64__)
constexpr int kTileRows = 5;
#else
constexpr int kTileRows = 2;
#endif
constexpr bool kHasBf16Dot = false;
#include "all_kernels.inc"
}  // namespace

const InstructionSet kBaseline{"baseline", kKernels<float>, kKernels<bf16>};
}  // namespace jax_engine
