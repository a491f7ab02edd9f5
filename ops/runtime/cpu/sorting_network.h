// Sorts a short list of integers in vector registers, with a bitonic network. It has no branch to mispredict.
//
// Sorted runs are merged in pairs. A merge first compares each element with its mirror image in the other
// run, and then with the element at half the distance, and so on. The lower position always gets the lower
// value. So a partner's position is the element's own with some bits flipped, and vectors that would hold
// only padding can be left out.
#pragma once

#include <limits>
#include <utility>

#include "runtime/cpu/vector.h"

namespace weightsvc::cpu::WEIGHTSVC_LEVEL {

// The longest list that the network takes.
constexpr int kNetworkSize = 128;

template <typename E, int... kLane>
Vector<E> lane_numbers(std::integer_sequence<int, kLane...>) {
  return Vector<E>{kLane...};
}

// 0, 1, 2 and so on.
template <typename E>
Vector<E> lane_numbers() {
  return lane_numbers<E>(std::make_integer_sequence<int, kLanes<E>>{});
}

// Lane i of the result is lane i ^ kFlipped of the vector.
template <typename E, int kFlipped, int... kLane>
[[gnu::always_inline]] inline Vector<E> flip_lanes(Vector<E> vector, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(vector, vector, (kLane ^ kFlipped)...);
#else
  return __builtin_shuffle(vector, Vector<E>{(kLane ^ kFlipped)...});
#endif
}

// Orders each pair of elements whose positions differ in the bits of kFlipped, of which kTopBit is the
// highest.
template <typename E, int kVectors, int kFlipped, int kTopBit>
[[gnu::always_inline]] inline void order_pairs(Vector<E>* vectors) {
  constexpr auto kLanesInOrder = std::make_integer_sequence<int, kLanes<E>>{};
#pragma GCC unroll 64
  for (int low = 0; low < kVectors; ++low) {
    const int high = low ^ (kFlipped / kLanes<E>);
    if (high < low || high >= kVectors) continue;
    const Vector<E> own = vectors[low];
    const Vector<E> partners = flip_lanes<E, kFlipped % kLanes<E>>(vectors[high], kLanesInOrder);
    if constexpr (kTopBit < kLanes<E>) {
      vectors[low] = (lane_numbers<E>() & kTopBit) != 0 ? max(own, partners) : min(own, partners);
    } else {
      vectors[low] = min(own, partners);
      vectors[high] = flip_lanes<E, kFlipped % kLanes<E>>(max(own, partners), kLanesInOrder);
    }
  }
}

template <typename E, int kVectors, int kDistance>
[[gnu::always_inline]] inline void finish_merge(Vector<E>* vectors) {
  if constexpr (kDistance > 0) {
    order_pairs<E, kVectors, kDistance, kDistance>(vectors);
    finish_merge<E, kVectors, kDistance / 2>(vectors);
  }
}

// Sorts vectors that hold sorted runs of kRun elements.
template <typename E, int kVectors, int kRun = 1>
[[gnu::always_inline]] inline void merge_runs(Vector<E>* vectors) {
  if constexpr (kRun < kVectors * kLanes<E>) {
    order_pairs<E, kVectors, 2 * kRun - 1, kRun>(vectors);
    finish_merge<E, kVectors, kRun / 2>(vectors);
    merge_runs<E, kVectors, 2 * kRun>(vectors);
  }
}

template <typename E, int kSize>
void sort_up_to(E* values, int count) {
  constexpr int kVectors = kSize / kLanes<E>;
  constexpr E kHighest = std::numeric_limits<E>::max();
  Vector<E> vectors[kVectors];
#pragma GCC unroll 64
  for (int i = 0; i < kVectors; ++i) {
    const auto is_used = lane_numbers<E>() < count - i * kLanes<E>;
    vectors[i] = is_used ? load(values + i * kLanes<E>) : broadcast(kHighest);
  }
  merge_runs<E, kVectors>(vectors);
#pragma GCC unroll 64
  for (int i = 0; i < kVectors; ++i) store(values + i * kLanes<E>, vectors[i]);
}

// Sorts at most kNetworkSize values in place. It overwrites up to 32 entries beyond them.
template <typename E>
void sort_by_network(E* values, int count) {
  if (count <= 16) return sort_up_to<E, 16>(values, count);
  if (count <= 32) return sort_up_to<E, 32>(values, count);
  if (count <= 48) return sort_up_to<E, 48>(values, count);
  if (count <= 64) return sort_up_to<E, 64>(values, count);
  if (count <= 96) return sort_up_to<E, 96>(values, count);
  return sort_up_to<E, kNetworkSize>(values, count);
}

}  // namespace weightsvc::cpu::WEIGHTSVC_LEVEL
