#pragma once

#include "radius_search/problem.h"
#include "runtime/cpu/device.h"
#include "runtime/cpu/kd_tree.h"

namespace weightsvc::cpu {

template <typename T>
void solve(Device, const RadiusSearch<T>& problem);

// Where the queries of one leaf collect the ids of their neighbours.
template <typename T>
struct RadiusLists {
  T max_distsq;
  bool skips_own_index;
  int64_t wanted;   // how many of the lowest ids a query keeps
  int64_t crowded;  // a list that reaches this length is cut down to the wanted ones
  int64_t stride;   // at least crowded + 2 * kLeafSize
  Id<T>* ids;       // [kLeafSize, stride]
  int64_t counts[kLeafSize];
};

template <typename T>
struct RadiusLoops {
  template <Level>
  static RadiusLoops at();

  // Leaves the result of each query of one leaf in its list.
  void (*search_leaf)(const KdTree<T>& queries, int32_t leaf, const KdTree<T>& neighbours,
                      RadiusLists<T>& lists);
};

// Moves the `wanted` lowest ids to the front, in order. For lists too long for the sorting network.
template <typename E>
void sort_lowest_ids(E* ids, int64_t count, int64_t wanted);

}  // namespace weightsvc::cpu
