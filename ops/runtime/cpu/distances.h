// Squared distances within a kd-tree, for the simd.cc of the ops that search one.
//
// Distances to boxes and to points are summed in the same order, with no fused multiply-add. Rounding
// is monotonic, so a box is never farther than a point inside it, and pruning is exact. For the same
// reason every SIMD level gives the same bits.
#pragma once

#include "runtime/cpu/kd_tree.h"
#include "runtime/cpu/vector.h"

namespace weightsvc::cpu::WEIGHTSVC_LEVEL {

// A leaf's slots are taken in groups of as many vectors as fit in the registers.
template <typename T>
constexpr int kGroup = kLeafSize / kLanes<T> < 8 ? kLeafSize / kLanes<T> : 8;

template <typename T>
constexpr int kGroupSlots = kGroup<T> * kLanes<T>;

// From each of a group of a leaf's slots to a node's box.
template <typename T>
[[gnu::always_inline]] inline void distsq_to_box(const T* slots, const T* box, int64_t dims,
                                                 Vector<T>* distsq) {
  for (int i = 0; i < kGroup<T>; ++i) distsq[i] = Vector<T>{};
  for (int64_t axis = 0; axis < dims; ++axis) {
    const Vector<T> low = broadcast(box[2 * axis]), high = broadcast(box[2 * axis + 1]);
    for (int i = 0; i < kGroup<T>; ++i) {
      const Vector<T> position = load(slots + axis * kLeafSize + i * kLanes<T>);
      const Vector<T> gap = min(max(position, low), high) - position;
      distsq[i] += gap * gap;
    }
  }
}

// From each of a group of a leaf's slots to a point that lies in a slot too.
template <typename T>
[[gnu::always_inline]] inline void distsq_to_point(const T* slots, const T* point, int64_t dims,
                                                   Vector<T>* distsq) {
  for (int i = 0; i < kGroup<T>; ++i) {
    const Vector<T> gap = broadcast(point[0]) - load(slots + i * kLanes<T>);
    distsq[i] = gap * gap;
  }
  for (int64_t at = kLeafSize; at < dims * kLeafSize; at += kLeafSize) {
    for (int i = 0; i < kGroup<T>; ++i) {
      const Vector<T> gap = broadcast(point[at]) - load(slots + at + i * kLanes<T>);
      distsq[i] += gap * gap;
    }
  }
}

template <int kCount>
struct Dims {
  static constexpr int kDims = kCount;
};

// Returns body(Dims<dims>) for a few dimensions of float, so that the loops over them are unrolled, and
// otherwise body(Dims<0>).
template <typename T, int kDims = sizeof(T) == sizeof(float) ? 4 : 0, typename Body>
auto with_dims(int64_t dims, Body body) {
  if constexpr (kDims == 0) {
    return body(Dims<0>{});
  } else {
    return dims == kDims ? body(Dims<kDims>{}) : with_dims<T, kDims - 1>(dims, body);
  }
}

}  // namespace weightsvc::cpu::WEIGHTSVC_LEVEL
