// What the CUDA kernels are written with. machine.h says how they are launched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "runtime/portable.h"

namespace weightsvc::cuda {

// What every GPU gives a block without being asked for more.
constexpr size_t kMaxSharedBytes = 48 * 1024;

// The threads of a warp.
constexpr int kLanes = 32;

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// A sort moves the pairs between two sets of arrays, and leaves `keys` and `values` at the sorted one.
struct Pairs {
  template <typename Machine>
  Pairs(Machine& machine, int64_t count)
      : count(count),
        keys(machine.template allocate<uint64_t>(count)),
        spare_keys(machine.template allocate<uint64_t>(count)),
        values(machine.template allocate<int32_t>(count)),
        spare_values(machine.template allocate<int32_t>(count)) {}

  int64_t count;
  uint64_t *keys, *spare_keys;
  int32_t *values, *spare_values;
};

template <typename T>
WEIGHTSVC_ANYWHERE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
WEIGHTSVC_ANYWHERE T larger(T a, T b) {
  return a < b ? b : a;
}

WEIGHTSVC_ANYWHERE int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// How many bits it takes to write `value`.
WEIGHTSVC_ANYWHERE int bit_width(uint64_t value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(static_cast<long long>(value));
#else
  return value == 0 ? 0 : 64 - __builtin_clzll(value);
#endif
}

WEIGHTSVC_KERNEL int count_bits(uint32_t value) {
#ifdef __CUDACC__
  return __popc(value);
#else
  return __builtin_popcount(value);
#endif
}

// The bits of floats that are not negative rise with their values.
WEIGHTSVC_KERNEL uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// The rank of a lane that must not be picked.
constexpr uint32_t kNoRank = UINT32_MAX;

// Returns the lane of the lowest rank_of(lane), or -1 if none has a rank. The ranks' last 5 bits are ignored.
template <typename Warp, typename Rank>
WEIGHTSVC_KERNEL int lane_of_lowest(const Warp& warp, Rank rank_of) {
  const uint32_t lowest =
      warp.lowest([&](int lane) -> uint32_t { return rank_of(lane) / kLanes * kLanes + lane; });
  return lowest / kLanes == kNoRank / kLanes ? -1 : static_cast<int>(lowest % kLanes);
}

WEIGHTSVC_KERNEL void lower_atomically(unsigned long long* lowest, unsigned long long value) {
#ifdef __CUDACC__
  atomicMin(lowest, value);
#else
  *lowest = smaller(*lowest, value);
#endif
}

}  // namespace weightsvc::cuda
