#if defined(__x86_64__)
#include "kernels.h"

TARGET_BEGIN("avx2,fma")
namespace jax_engine {
namespace {
constexpr int kLanes = 8, kTileRows = 6, kWideTileRows = 2;
constexpr bool kHasBf16Dot = false;
#include "all_kernels.inc"
}  // namespace

const InstructionSet kAvx2{"avx2", kKernels<float>, kKernels<bf16>};
}  // namespace jax_engine
TARGET_END
#endif
