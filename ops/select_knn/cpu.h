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
  int64_t stride;   // at least crowded + kLeafSize + 2 * kMaxLanes
  T* distsq;        // [kLeafSize + 1, stride]; the last row receives a sorted list
  Id<T>* ids;       // the same shape
};

// The squared distances between all points of an event.
template <typename T>
struct PairTable {
  KdTree<T> points;  // only its leaves, which hold the points in their own order
  int64_t stride;
  T* distsq;  // [leaves * kLeafSize, stride]
};

// What the search of one leaf has shown.
template <typename T>
struct LeafReport {
  T next_guess;
  int64_t scans;  // how often a query was compared with the points of a leaf
};

template <typename T>
struct SearchLoops {
  template <Level>
  static SearchLoops at();

  // Writes the output rows of the points in one leaf of `queries`. `guess` is a squared distance that may
  // hold enough neighbours of each, or infinity; it changes only the time.
  LeafReport<T> (*search_leaf)(const SelectKnn<T>& problem, const KdTree<T>& queries, int32_t leaf,
                               const KdTree<T>& neighbours, const SearchSpace<T>& space, T guess);

  // Fills in the distances between one leaf and itself, and between it and each later one.
  void (*measure_pairs)(const PairTable<T>& table, int32_t leaf);

  // Writes the output rows of one leaf from a full table. A list of `space` has room for all points.
  void (*choose_from_pairs)(const SelectKnn<T>& problem, const PairTable<T>& table, int32_t leaf,
                            const SearchSpace<T>& space);
};

// Sorts by distance, then id. For lists too long for the vector sort, whose cost is quadratic.
template <typename T>
void sort_long_list(const T* distsq, const Id<T>* ids, int64_t count, T* sorted_distsq, Id<T>* sorted_ids);

}  // namespace weightsvc::cpu
