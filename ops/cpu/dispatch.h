// Chooses the SIMD level at run time.
#pragma once

#include <string_view>
#include <type_traits>

#include "cpu/kernels.h"

namespace weightsvc::cpu {

struct SimdLevel {
  const char* name;
  const KernelTable* kernels;  // null if this CPU cannot run them
};

// The best level that the CPU has and the cap allows.
const SimdLevel& simd_level();

// Allows "baseline", "avx2" or "avx512" at most. Returns false for any other name.
bool cap_simd_level(std::string_view name);

template <typename T>
const Kernels<T>& active_kernels() {
  if constexpr (std::is_same_v<T, float>) {
    return simd_level().kernels->float32;
  } else {
    return simd_level().kernels->float64;
  }
}

}  // namespace weightsvc::cpu
