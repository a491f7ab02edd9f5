// select_knn for a small event, where a tree would prune little: a table of the distances between all points.
// The distance from a to b has the same bits as that from b to a, so only half of the table is computed.
#pragma once

#include "runtime/cpu/distances.h"
#include "select_knn/rows.h"

namespace weightsvc::cpu::WEIGHTSVC_LEVEL {

template <typename T>
void measure_pairs(const PairTable<T>& table, int32_t leaf) {
  const int64_t dims = table.points.dims, stride = table.stride;
  const T* own_points = table.points.points + leaf * dims * kLeafSize;
  for (int64_t other = leaf; other < table.points.root.leaves; ++other) {
    const T* other_points = table.points.points + other * dims * kLeafSize;
    T* block = table.distsq + (leaf * stride + other) * kLeafSize;
    for (int row = 0; row < kLeafSize; ++row) {
      for (int first = 0; first < kLeafSize; first += kGroupSlots<T>) {
        Vector<T> distsq[kGroup<T>];
        distsq_to_point(other_points + first, own_points + row, dims, distsq);
        for (int i = 0; i < kGroup<T>; ++i) store(block + row * stride + first + i * kLanes<T>, distsq[i]);
      }
    }
    if (other == leaf) continue;
    T* mirror = table.distsq + (other * stride + leaf) * kLeafSize;
    for (int row = 0; row < kLeafSize; ++row) {
      for (int column = 0; column < kLeafSize; ++column)
        mirror[row * stride + column] = block[column * stride + row];
    }
  }
}

// Returns a distance that holds at least `wanted` of a row's points, and usually not many more. The points
// are dealt into groups, and it is the distance that holds the nearest point of so many groups.
template <typename T>
T bound_on_nearest(const T* distsq, int64_t slots, int64_t wanted) {
  const int64_t groups = (wanted * 3 / 2 + kLeafSize - 1) / kLeafSize * kLeafSize;
  if (groups > kNetworkSize || groups >= slots) return kInfinity<T>;
  // The bits of a distance order as an integer's do.
  Id<T> nearest[kNetworkSize];
  for (int64_t group = 0; group < groups; group += kLanes<T>) {
    Vector<T> lowest = broadcast(kInfinity<T>);
    for (int64_t slot = group; slot < slots; slot += groups) lowest = min(load(distsq + slot), lowest);
    store(nearest + group, (Vector<Id<T>>)lowest);
  }
  sort_by_network(nearest, static_cast<int>(groups));
  T bound;
  std::memcpy(&bound, nearest + wanted - 1, sizeof bound);
  return bound;
}

template <typename T>
void choose_from_pairs(const SelectKnn<T>& problem, const PairTable<T>& table, int32_t leaf,
                       const SearchSpace<T>& space) {
  const KdTree<T>& points = table.points;
  const int64_t slots = int64_t{points.root.leaves} * kLeafSize, wanted = min(problem.k, points.size);
  for (int64_t point = int64_t{leaf} * kLeafSize; point < min<int64_t>((leaf + 1) * kLeafSize, points.size);
       ++point) {
    const T* row = table.distsq + point * table.stride;
    const Vector<T> bound = broadcast(min(bound_on_nearest(row, slots, wanted), problem.max_distsq));
    Candidates<T> list{space.distsq, space.ids, 0};
    for (int64_t slot = 0; slot < slots; slot += kLanes<T>) {
      // Ids rise along the row. So once there are enough, a point that lies at the bound could only lose.
      const Vector<T> distsq = load(row + slot);
      const LaneMask kept = list.count < wanted ? less_equal(distsq, bound) : less(distsq, bound);
      store_selected(list.distsq + list.count, distsq, kept);
      store_selected(list.ids + list.count, load(points.ids + slot), kept);
      list.count += count_lanes(kept);
    }
    const Candidates<T> nearest{space.distsq + space.stride, space.ids + space.stride,
                                min(list.count, wanted)};
    sort(list, wanted, nearest.distsq, nearest.ids);
    write_row(problem, points.ids[point], nearest);
  }
}

}  // namespace weightsvc::cpu::WEIGHTSVC_LEVEL
