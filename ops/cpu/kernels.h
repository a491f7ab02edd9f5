// The inner loops, which simd/ implements and the build compiles once for each SIMD level.
//
// The linker keeps a single copy of an inline function or template, and might pick the one that holds
// AVX instructions. So simd/ calls only what is in its level's own namespace, static, or compiled
// elsewhere: no standard library templates. Memory, threads and errors stay on this side.
#pragma once

#include <cstdint>

#include "common/problems.h"
#include "cpu/kd_tree.h"

namespace weightsvc::cpu {

constexpr int kMaxLanes = 16;

// Where the queries of one leaf collect their candidates.
template <typename T>
struct SearchSpace {
  int64_t wanted;   // how many nearest points a query needs
  int64_t crowded;  // a list that reaches this length is thinned out
  int64_t stride;   // at least crowded + kLeafSize + kMaxLanes
  T* distsq;        // [kLeafSize + 1, stride]; the last row receives a sorted list
  Id<T>* ids;       // the same shape
};

// A position in `indices`.
struct Edge {
  int32_t row;
  int32_t column;
};

template <typename T>
struct Kernels {
  // Describes a subtree's top node and, unless that is a leaf, shares its points between its children.
  void (*build_node)(const KdTree<T>& tree, Subtree subtree);

  // Writes the output rows of the points in one leaf of `queries`.
  void (*search_leaf)(const SelectKnn<T>& problem, const KdTree<T>& queries, int32_t leaf,
                      const KdTree<T>& neighbours, const SearchSpace<T>& space);

  void (*accumulate_rows)(const AccumulateKnn<T, int32_t>& problem, int64_t begin, int64_t end);

  // Sets grad_weights at each edge, and adds the edge's share to its neighbour's grad_features.
  void (*backpropagate_edges)(const AccumulateKnnGrad<T, int32_t>& problem, const Edge* edges, int64_t count);
};

struct KernelTable {
  Kernels<float> float32;
  Kernels<double> float64;
};

namespace baseline {
extern const KernelTable kKernels;
}
namespace avx2 {
extern const KernelTable kKernels;
}
namespace avx512 {
extern const KernelTable kKernels;
}

// Sorts by distance, then id. For lists too long for the vector sort, whose cost is quadratic.
template <typename T>
void sort_long_list(const T* distsq, const Id<T>* ids, int64_t count, T* sorted_distsq, Id<T>* sorted_ids);

}  // namespace weightsvc::cpu
