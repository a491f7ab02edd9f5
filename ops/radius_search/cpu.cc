// radius_search: builds a kd-tree for each event, then searches it one leaf of queries at a time. Its memory
// grows with the edges that it finds, however many are allowed.
#include "radius_search/cpu.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "edge_list/cpu.h"
#include "runtime/cpu/events.h"
#include "runtime/cpu/rounding.h"
#include "runtime/cpu/tree_builder.h"
#include "select_knn/cpu.h"

namespace weightsvc::cpu {
namespace {

constexpr double kCyclesPerQuery = 400;

// One thread's memory.
template <typename T>
class Workspace {
 public:
  RadiusLists<T> lists_for(const RadiusSearch<T>& problem) {
    const int64_t wanted = problem.search.k;
    const int64_t crowded = wanted + std::max<int64_t>(wanted / 2, kLeafSize);
    // An odd number of cache lines spreads the lists over the cache's sets.
    const int64_t stride = (((crowded + 2 * kLeafSize) / kMaxLanes + 1) | 1) * kMaxLanes;
    return {problem.search.max_distsq,
            problem.out.skips_own_index,
            wanted,
            crowded,
            stride,
            lists_.reserve(kLeafSize * stride),
            {}};
  }

  // Copies a list to where it stays until the edges are written.
  Neighbours keep(const Id<T>* ids, int64_t count) {
    if (count > room_) {
      room_ = std::max(count, kIdsPerBlock);
      next_ = blocks_.emplace_back(new int32_t[room_]).get();
    }
    const Neighbours kept{next_, count};
    next_ = std::copy_n(ids, count, next_);
    room_ -= count;
    return kept;
  }

  TreeBuilder<T> neighbour_tree, query_tree;

 private:
  static constexpr int64_t kIdsPerBlock = 1 << 14;

  Buffer<Id<T>> lists_;
  std::vector<std::unique_ptr<int32_t[]>> blocks_;
  int32_t* next_ = nullptr;
  int64_t room_ = 0;
};

// `workspaces` has one entry for each of the threads, and `found` one for each query of the batch.
template <typename T>
void search_event(const RadiusSearch<T>& problem, int64_t event, int threads, Workspace<T>* workspaces,
                  Neighbours* found) {
  const SelectKnn<T>& search = problem.search;
  const auto tree_of = [&](TreeBuilder<T>& builder, const T* coords, const int64_t* splits) {
    return builder.build(coords, search.dims, splits[event], splits[event + 1], threads);
  };
  const KdTree<T> neighbours = tree_of(workspaces->neighbour_tree, search.coords, search.row_splits);
  if (neighbours.size == 0) return;
  KdTree<T> queries = neighbours;
  if (!search.searches_from_its_points_in(event)) {
    queries = tree_of(workspaces->query_tree, search.queries.coords, search.queries.row_splits);
  }

  const auto loops = active<RadiusLoops<T>>();
  for_each_run_of_leaves(threads, queries.root.leaves, [&](int64_t first, int64_t last, int worker) {
    RadiusLists<T> lists = workspaces[worker].lists_for(problem);
    for (int64_t leaf = first; leaf < last; ++leaf) {
      loops.search_leaf(queries, static_cast<int32_t>(leaf), neighbours, lists);
      const int64_t first_slot = leaf * kLeafSize;
      for (int64_t query = 0; query < std::min<int64_t>(kLeafSize, queries.size - first_slot); ++query) {
        found[queries.ids[first_slot + query]] =
            workspaces[worker].keep(lists.ids + query * lists.stride, lists.counts[query]);
      }
    }
  });
}

}  // namespace

template <typename T>
void solve(Device, const RadiusSearch<T>& problem) {
  const SelectKnn<T>& search = problem.search;
  check_search(search);
  const StandardRounding rounding;
  const int threads = threads_for(kCyclesPerQuery * std::max(search.points, search.queries.count));
  std::vector<Workspace<T>> workspaces(threads);
  std::vector<Neighbours> found(search.queries.count);
  for_each_event(threads, search.events, search.row_splits, search.queries.row_splits,
                 [&](int64_t event, int its_threads, int first_worker) {
                   search_event(problem, event, its_threads, &workspaces[first_worker], found.data());
                 });
  write_edges(found, problem.out);
}

template <typename E>
void sort_lowest_ids(E* ids, int64_t count, int64_t wanted) {
  E* const end = ids + std::min(count, wanted);
  std::nth_element(ids, end, ids + count);
  std::sort(ids, end);
}

template void solve(Device, const RadiusSearch<float>&);
template void solve(Device, const RadiusSearch<double>&);
template void sort_lowest_ids(int32_t*, int64_t, int64_t);
template void sort_lowest_ids(int64_t*, int64_t, int64_t);

}  // namespace weightsvc::cpu
