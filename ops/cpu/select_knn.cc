// select_knn: builds a kd-tree for each event, then searches it one leaf of queries at a time.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "common/validation.h"
#include "cpu/buffer.h"
#include "cpu/device.h"
#include "cpu/dispatch.h"
#include "cpu/thread_pool.h"

namespace weightsvc::cpu {
namespace {

constexpr double kCyclesPerQuery = 1000;
constexpr double kCyclesToBuildPerPoint = 50;
constexpr int kTasksPerThread = 4;  // enough to even out tasks of unequal cost
constexpr int64_t kMaxLeavesPerTask = 16;

template <typename T>
void check_finite(const SelectKnn<T>& problem) {
  const T* end = problem.coords + problem.points * problem.dims;
  const T* bad = std::find_if(problem.coords, end, [](T value) { return !std::isfinite(value); });
  if (bad == end) return;
  const int64_t position = bad - problem.coords;
  refuse_coordinate(position / problem.dims, position % problem.dims, *bad);
}

// Builds trees, one after the other, in the same memory.
template <typename T>
class TreeBuilder {
 public:
  // The tree of the rows in [begin, end) whose direction passes `admits`. It may be empty.
  KdTree<T> build(const Kernels<T>& kernels, const SelectKnn<T>& problem, int64_t begin, int64_t end,
                  bool (*admits)(int32_t), int threads) {
    KdTree<T> tree = allocate(end - begin, problem.dims);
    for (int64_t row = begin; row < end; ++row) {
      if (problem.direction == nullptr || admits(problem.direction[row])) {
        append(tree, row, problem.coords + row * problem.dims);
      }
    }
    if (tree.size == 0) return tree;
    tree.root = {0, 0, static_cast<int32_t>(leaves_for(tree.size))};
    blank_unused_slots(tree);
    if (threads > 1) threads = std::min(threads, threads_for(kCyclesToBuildPerPoint * tree.size));
    build_subtree(kernels, tree, tree.root, threads);
    return tree;
  }

 private:
  static int64_t leaves_for(int64_t size) { return (size + kLeafSize - 1) / kLeafSize; }

  KdTree<T> allocate(int64_t max_size, int64_t dims) {
    const int64_t leaves = leaves_for(max_size);
    KdTree<T> tree{};
    tree.dims = dims;
    tree.points = points_.reserve(leaves * dims * kLeafSize);
    tree.ids = ids_.reserve(leaves * kLeafSize);
    tree.nodes = nodes_.reserve(2 * leaves);
    tree.boxes = boxes_.reserve(2 * leaves * dims * 2);
    tree.scratch = scratch_.reserve(leaves * 2 * kLeafSize);
    tree.masks = masks_.reserve(leaves);
    return tree;
  }

  static T& coordinate(const KdTree<T>& tree, int64_t slot, int64_t axis) {
    return tree.points[(slot / kLeafSize * tree.dims + axis) * kLeafSize + slot % kLeafSize];
  }

  static void append(KdTree<T>& tree, int64_t row, const T* point) {
    const int64_t slot = tree.size++;
    tree.ids[slot] = static_cast<Id<T>>(row);
    for (int64_t axis = 0; axis < tree.dims; ++axis) coordinate(tree, slot, axis) = point[axis];
  }

  static void blank_unused_slots(const KdTree<T>& tree) {
    for (int64_t slot = tree.size; slot % kLeafSize != 0; ++slot) {
      tree.ids[slot] = kPadding;
      for (int64_t axis = 0; axis < tree.dims; ++axis) {
        coordinate(tree, slot, axis) = std::numeric_limits<T>::quiet_NaN();
      }
    }
  }

  static void build_subtree(const Kernels<T>& kernels, const KdTree<T>& tree, Subtree subtree, int threads) {
    kernels.build_node(tree, subtree);
    if (subtree.leaves == 1) return;
    const Subtree children[] = {left_child(subtree), right_child(subtree)};
    if (threads == 1) {
      for (const Subtree& child : children) build_subtree(kernels, tree, child, 1);
      return;
    }
    parallel_for(threads, 2, 1, [&](int64_t child, int64_t, int) {
      build_subtree(kernels, tree, children[child], (threads + 1) / 2);
    });
  }

  Buffer<T> points_, boxes_, scratch_;
  Buffer<Id<T>> ids_;
  Buffer<Node<T>> nodes_;
  Buffer<LeafMask> masks_;
};

// One thread's memory.
template <typename T>
struct Workspace {
  SearchSpace<T> search_space(int64_t wanted) {
    // Longer lists are thinned less often, but their bounds lag, so more leaves are scanned.
    const int64_t crowded = wanted + std::max<int64_t>(wanted * 3 / 4, 24);
    // An odd number of cache lines spreads the lists over the cache's sets.
    const int64_t stride = (((crowded + kLeafSize) / kMaxLanes + 2) | 1) * kMaxLanes;
    const int64_t size = (kLeafSize + 1) * stride;
    return {wanted, crowded, stride, distsq.reserve(size), ids.reserve(size)};
  }

  TreeBuilder<T> neighbour_tree, query_tree;
  Buffer<T> distsq;
  Buffer<Id<T>> ids;
};

template <typename T>
void write_row_without_neighbours(const SelectKnn<T>& problem, int64_t row) {
  std::fill_n(problem.indices + row * problem.k, problem.k, kPadding);
  std::fill_n(problem.distsq + row * problem.k, problem.k, T{0});
  problem.indices[row * problem.k] = static_cast<int32_t>(row);
}

// `workspaces` has one entry for each of the threads.
template <typename T>
void search_event(const Kernels<T>& kernels, const SelectKnn<T>& problem, int64_t event, int threads,
                  Workspace<T>* workspaces) {
  const int64_t begin = problem.row_splits[event];
  const int64_t end = problem.row_splits[event + 1];
  const KdTree<T> neighbours =
      workspaces->neighbour_tree.build(kernels, problem, begin, end, is_neighbour, threads);
  KdTree<T> queries = neighbours;
  if (problem.direction != nullptr) {
    for (int64_t row = begin; row < end; ++row) {
      if (neighbours.size == 0 || !has_neighbours(problem.direction[row])) {
        write_row_without_neighbours(problem, row);
      }
    }
    if (neighbours.size == 0) return;
    queries = workspaces->query_tree.build(kernels, problem, begin, end, has_neighbours, threads);
  }

  const int64_t leaves = queries.root.leaves;
  const int64_t grain = std::clamp<int64_t>(leaves / (kTasksPerThread * threads), 1, kMaxLeavesPerTask);
  parallel_for(threads, leaves, grain, [&](int64_t first, int64_t last, int worker) {
    const SearchSpace<T> space = workspaces[worker].search_space(std::min(problem.k, neighbours.size));
    for (int64_t leaf = first; leaf < last; ++leaf) {
      kernels.search_leaf(problem, queries, static_cast<int32_t>(leaf), neighbours, space);
    }
  });
}

}  // namespace

template <typename T>
void Device::run(const SelectKnn<T>& problem) {
  check_row_splits(problem.row_splits, problem.events, problem.points);
  check_finite(problem);
  const Kernels<T>& kernels = active_kernels<T>();
  const int threads = threads_for(kCyclesPerQuery * problem.points);
  std::vector<Workspace<T>> workspaces(threads);

  // A small event stays on one thread, and in its cache. A large one is shared by all threads.
  const int64_t small_size = std::max<int64_t>(problem.points / (kTasksPerThread * threads), kLeafSize);
  std::vector<int64_t> small_events;
  for (int64_t event = 0; event < problem.events; ++event) {
    const int64_t size = problem.row_splits[event + 1] - problem.row_splits[event];
    if (size > small_size) {
      search_event(kernels, problem, event, threads, workspaces.data());
    } else if (size > 0) {
      small_events.push_back(event);
    }
  }
  parallel_for(threads, small_events.size(), 1, [&](int64_t i, int64_t, int worker) {
    search_event(kernels, problem, small_events[i], 1, &workspaces[worker]);
  });
}

template <typename T>
void sort_long_list(const T* distsq, const Id<T>* ids, int64_t count, T* sorted_distsq, Id<T>* sorted_ids) {
  std::vector<std::pair<T, Id<T>>> pairs(count);
  for (int64_t i = 0; i < count; ++i) pairs[i] = {distsq[i], ids[i]};
  std::sort(pairs.begin(), pairs.end());
  for (int64_t i = 0; i < count; ++i) {
    sorted_distsq[i] = pairs[i].first;
    sorted_ids[i] = pairs[i].second;
  }
}

template void Device::run(const SelectKnn<float>&);
template void Device::run(const SelectKnn<double>&);
template void sort_long_list(const float*, const Id<float>*, int64_t, float*, Id<float>*);
template void sort_long_list(const double*, const Id<double>*, int64_t, double*, Id<double>*);

}  // namespace weightsvc::cpu
