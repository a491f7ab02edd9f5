#pragma once

#include "runtime/cpu/device.h"
#include "runtime/cpu/kd_tree.h"
#include "select_knn/problem.h"

namespace weightsvc::cpu {

// Refuses row splits that do not fit, and coordinates that are not finite.
template <typename T>
void check_search(const SelectKnn<T>& problem);

template <typename T>
void solve(Device, const SelectKnn<T>& problem);

template <typename T>
void solve(Device, const SelectKnnGrad<T>& problem);

// Where the queries of one leaf collect their candidates.
template <typename T>
struct SearchSpace {
  int64_t wanted;   // how many nearest points a query needs
  int64_t crowded;  // a list that reaches this length is thinned out
  int64_t stride;   // at least crowded + kLeafSize + kMaxLanes
  T* distsq;        // [kLeafSize + 1, stride]; the last row receives a sorted list
  Id<T>* ids;       // the same shape
};

template <typename T>
struct SearchLoops {
  template <Level>
  static SearchLoops at();

  // Writes the output rows of the points in one leaf of `queries`. `guess` is a squared distance that may
  // hold enough neighbours of each, or infinity; it changes only the time. Returns a guess for the next leaf.
  T (*search_leaf)(const SelectKnn<T>& problem, const KdTree<T>& queries, int32_t leaf,
                   const KdTree<T>& neighbours, const SearchSpace<T>& space, T guess);
};

// Sorts by distance, then id. For lists too long for the vector sort, whose cost is quadratic.
template <typename T>
void sort_long_list(const T* distsq, const Id<T>* ids, int64_t count, T* sorted_distsq, Id<T>* sorted_ids);

}  // namespace weightsvc::cpu
