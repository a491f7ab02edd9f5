#include "cpu/dispatch.h"

#include <array>
#include <atomic>

namespace weightsvc::cpu {
namespace {

constexpr int kLevelCount = 3;
using Levels = std::array<SimdLevel, kLevelCount>;

Levels detect_levels() {
  Levels levels = {{{"baseline", &baseline::kKernels}, {"avx2", nullptr}, {"avx512", nullptr}}};
#ifdef WEIGHTSVC_HAS_AVX_KERNELS
  // These tests match the compiler flags in CMakeLists.txt, and include the operating system's support.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("popcnt")) {
    levels[1].kernels = &avx2::kKernels;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
      levels[2].kernels = &avx512::kKernels;
    }
  }
#endif
  return levels;
}

const Levels kLevels = detect_levels();
std::atomic<int> highest_allowed{kLevelCount - 1};

}  // namespace

const SimdLevel& simd_level() {
  int level = highest_allowed;
  while (kLevels[level].kernels == nullptr) --level;
  return kLevels[level];
}

bool cap_simd_level(std::string_view name) {
  for (int level = 0; level < kLevelCount; ++level) {
    if (name == kLevels[level].name) {
      highest_allowed = level;
      return true;
    }
  }
  return false;
}

}  // namespace weightsvc::cpu
