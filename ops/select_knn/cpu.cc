// select_knn: builds a kd-tree for each event, then searches it one leaf of queries at a time. A small event
// in which a tree prunes little gets a table of all distances instead.
#include <algorithm>
#include <atomic>
#include <limits>
#include <utility>
#include <vector>

#include "runtime/cpu/buffer.h"
#include "runtime/cpu/events.h"
#include "runtime/cpu/pages.h"
#include "runtime/cpu/rounding.h"
#include "runtime/cpu/tree_builder.h"
#include "runtime/validation.h"
#include "select_knn/cpu.h"

namespace weightsvc::cpu {
namespace {

constexpr double kCyclesPerQuery = 1000;
constexpr double kCyclesPerCoordinate = 10;

// In fewer dimensions a tree always prunes well.
constexpr int64_t kMinDimsForTable = 8;
// An event up to the first size gets a table at once. Up to the second, it gets one if its tree disappoints.
constexpr int64_t kAlwaysTableSize = 256;
constexpr int64_t kMaxTableSize = 2048;
// A table costs as much as a search that compares this share of all pairs.
constexpr double kCostOfTable = 0.67;

// One thread's memory.
template <typename T>
struct Workspace {
  SearchSpace<T> search_space(int64_t wanted) {
    // Longer lists are thinned less often, but their bounds lag, so more leaves are scanned.
    const int64_t crowded = wanted + std::max<int64_t>(wanted * 3 / 4, 24);
    // An odd number of cache lines spreads the lists over the cache's sets.
    const int64_t stride = (((crowded + kLeafSize) / kMaxLanes + 3) | 1) * kMaxLanes;
    const int64_t size = (kLeafSize + 1) * stride;
    return {wanted, crowded, stride, distsq.reserve(size), ids.reserve(size)};
  }

  TreeBuilder<T> neighbour_tree, query_tree;
  Buffer<T> distsq, pair_table;
  Buffer<Id<T>> ids;
};

template <typename T>
void write_row_without_neighbours(const SelectKnn<T>& problem, int64_t row) {
  std::fill_n(problem.indices + row * problem.k, problem.k, kPadding);
  if (problem.distsq != nullptr) std::fill_n(problem.distsq + row * problem.k, problem.k, T{0});
  if (!problem.has_queries()) problem.indices[row * problem.k] = static_cast<int32_t>(row);
}

template <typename T>
bool fits_a_table(const SelectKnn<T>& problem, int64_t event, int64_t max_size) {
  const int64_t size = problem.row_splits[event + 1] - problem.row_splits[event];
  return size <= max_size && problem.dims >= kMinDimsForTable && problem.direction == nullptr &&
         problem.searches_from_its_points_in(event);
}

// Here and below, `workspaces` has one entry for each of the threads.
template <typename T>
void search_all_pairs(const SearchLoops<T>& loops, const SelectKnn<T>& problem, int64_t event, int threads,
                      Workspace<T>* workspaces) {
  const KdTree<T> points =
      workspaces->neighbour_tree.fill_leaves(problem.coords, problem.dims, problem.row_splits[event],
                                             problem.row_splits[event + 1], [](int64_t) { return true; });
  const int64_t leaves = points.root.leaves, slots = leaves * kLeafSize;
  // An odd number of cache lines spreads a column over the cache's sets.
  const int64_t stride = slots + kMaxLanes;
  const PairTable<T> table{points, stride, workspaces->pair_table.reserve(slots * stride)};
  parallel_for(threads, leaves, 1,
               [&](int64_t leaf, int64_t, int) { loops.measure_pairs(table, static_cast<int32_t>(leaf)); });
  parallel_for(threads, leaves, 1, [&](int64_t leaf, int64_t, int worker) {
    loops.choose_from_pairs(problem, table, static_cast<int32_t>(leaf),
                            workspaces[worker].search_space(points.size));
  });
}

template <typename T>
void search_event(const SearchLoops<T>& loops, const SelectKnn<T>& problem, int64_t event, int threads,
                  Workspace<T>* workspaces) {
  if (fits_a_table(problem, event, kAlwaysTableSize))
    return search_all_pairs(loops, problem, event, threads, workspaces);
  const auto plays = [&](bool (*has_role)(int32_t), int64_t row) {
    return !problem.direction || has_role(problem.direction[row]);
  };
  const KdTree<T> neighbours = workspaces->neighbour_tree.build(
      problem.coords, problem.dims, problem.row_splits[event], problem.row_splits[event + 1],
      [&](int64_t row) { return plays(is_neighbour, row); }, threads);
  KdTree<T> queries = neighbours;
  if (problem.direction != nullptr || !problem.searches_from_its_points_in(event)) {
    const Queries<T> rows = problem.rows();
    const int64_t begin = rows.row_splits[event], end = rows.row_splits[event + 1];
    const auto searches = [&](int64_t row) {
      return neighbours.size > 0 && (problem.has_queries() || plays(has_neighbours, row));
    };
    for (int64_t row = begin; row < end; ++row) {
      if (!searches(row)) write_row_without_neighbours(problem, row);
    }
    queries = workspaces->query_tree.build(rows.coords, problem.dims, begin, end, searches, threads);
  }

  const auto search_leaf = [&](int64_t leaf, int worker, T guess) {
    const SearchSpace<T> space = workspaces[worker].search_space(std::min(problem.k, neighbours.size));
    return loops.search_leaf(problem, queries, static_cast<int32_t>(leaf), neighbours, space, guess);
  };
  constexpr T kNoGuess = std::numeric_limits<T>::infinity();

  // Learned features often lie on a surface of few dimensions, and then a tree prunes well however wide they
  // are. The first leaf shows which case this is.
  int64_t leaves_done = 0;
  if (fits_a_table(problem, event, kMaxTableSize)) {
    if (search_leaf(leaves_done++, 0, kNoGuess).scans > kCostOfTable * kLeafSize * neighbours.root.leaves) {
      return search_all_pairs(loops, problem, event, threads, workspaces);
    }
  }
  for_each_run_of_leaves(threads, queries.root.leaves - leaves_done,
                         [&](int64_t first, int64_t last, int worker) {
                           T guess = kNoGuess;
                           for (int64_t leaf = first; leaf < last; ++leaf)
                             guess = search_leaf(leaves_done + leaf, worker, guess).next_guess;
                         });
}

// With many dimensions, this pass would be a good part of a search on one thread.
template <typename T>
void check_finite_on_all_threads(const char* name, const T* values, int64_t rows, int64_t dims) {
  constexpr int64_t kValuesPerTask = 1 << 16;
  std::atomic<bool> has_bad_value{false};
  parallel_for(threads_for(rows * dims), rows * dims, kValuesPerTask, [&](int64_t begin, int64_t end, int) {
    if (!are_finite(values + begin, values + end)) has_bad_value = true;
  });
  if (has_bad_value) check_finite(name, values, rows, dims);
}

}  // namespace

template <typename T>
void check_search(const SelectKnn<T>& problem) {
  check_row_splits(problem.row_splits, problem.events, problem.points);
  check_finite_on_all_threads("coords", problem.coords, problem.points, problem.dims);
  if (!problem.has_queries()) return;
  const Queries<T>& queries = problem.queries;
  check_row_splits(queries.row_splits, problem.events, queries.count, "query_splits", "queries");
  if (queries.coords == problem.coords && queries.count == problem.points) return;
  check_finite_on_all_threads("queries", queries.coords, queries.count, problem.dims);
}

template <typename T>
void solve(Device, const SelectKnn<T>& problem) {
  check_search(problem);
  const Queries<T> rows = problem.rows();
  expect_to_fill(problem.indices, rows.count * problem.k);
  if (problem.distsq != nullptr) expect_to_fill(problem.distsq, rows.count * problem.k);
  const StandardRounding rounding;
  const auto loops = active<SearchLoops<T>>();
  const int threads = threads_for((kCyclesPerQuery + kCyclesPerCoordinate * problem.dims) *
                                  std::max(problem.points, rows.count));
  std::vector<Workspace<T>> workspaces(threads);
  for_each_event(threads, problem.events, problem.row_splits, rows.row_splits,
                 [&](int64_t event, int its_threads, int first_worker) {
                   search_event(loops, problem, event, its_threads, &workspaces[first_worker]);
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

template void check_search(const SelectKnn<float>&);
template void check_search(const SelectKnn<double>&);
template void solve(Device, const SelectKnn<float>&);
template void solve(Device, const SelectKnn<double>&);
template void sort_long_list(const float*, const Id<float>*, int64_t, float*, Id<float>*);
template void sort_long_list(const double*, const Id<double>*, int64_t, double*, Id<double>*);

}  // namespace weightsvc::cpu
