// select_knn and its gradient.
#pragma once

#include <vector>

#include "runtime/cuda/checks.h"
#include "runtime/cuda/edges.h"
#include "select_knn/cuda/brute_force.h"
#include "select_knn/cuda/build_forest.h"
#include "select_knn/cuda/search_forest.h"

namespace weightsvc::cuda {

// Up to here, an estimate says that comparing all pairs costs less than a tree's sorts. `make gpu-check`
// times events on either side of it.
constexpr int64_t kLargestBruteForceEvent = 2048;

// How the events are shared out.
struct SearchJobs {
  template <typename T>
  SearchJobs(const SelectKnn<T>& problem, bool fits_a_tile) {
    const int64_t* query_splits = problem.rows().row_splits;
    for (int64_t event = 0; event < problem.events; ++event) {
      const auto begin = static_cast<int32_t>(problem.row_splits[event]);
      const auto end = static_cast<int32_t>(problem.row_splits[event + 1]);
      const bool is_small = end - begin <= (fits_a_tile ? kLargestBruteForceEvent : 0);
      const Subtree root{static_cast<int32_t>(trees.size()),
                         static_cast<int32_t>(divide_up(end - begin, kLeafSize))};
      if (!is_small) trees.insert(trees.end(), root.leaves, {root, begin, end - begin});
      if (!is_small && !problem.searches_from_its_points_in(event)) has_queries_outside_trees = true;
      for (int64_t first = query_splits[event]; first < query_splits[event + 1]; first += kQueriesPerBlock) {
        const QueryRange queries{
            static_cast<int32_t>(first),
            static_cast<int32_t>(smaller(first + kQueriesPerBlock, query_splits[event + 1]))};
        is_small ? brute_force.push_back({queries, begin, end}) : in_trees.push_back({queries, root});
      }
    }
  }

  std::vector<BruteForceJob> brute_force;
  std::vector<Tree> trees;  // one for each leaf
  std::vector<TreeJob> in_trees;
  bool has_queries_outside_trees = false;
};

template <typename Machine, typename T>
void plan_search(Machine& machine, Search<T> problem) {
  check_row_splits(problem.row_splits, problem.events, problem.points);
  check_finite(machine, "coords", problem.coords, problem.points, problem.dims);
  if (problem.has_queries()) {
    const Queries<T>& queries = problem.queries;
    check_row_splits(queries.row_splits, problem.events, queries.count, "query_splits", "queries");
    check_finite(machine, "queries", queries.coords, queries.count, problem.dims);
  }

  // A row's heap may lie in its outputs, so the distances need memory even if they are not wanted.
  if (problem.distsq == nullptr)
    problem.distsq = machine.template allocate<T>(problem.rows().count * problem.k);
  const int tile_size = BruteForce<T>::points_per_tile(problem.dims);
  const SearchJobs jobs(problem, tile_size > 0);
  const size_t heaps = heap_bytes(problem);
  if (!jobs.brute_force.empty()) {
    machine.for_each_block(jobs.brute_force.size(), heaps + kMaxTileBytes,
                           BruteForce<T>{problem, machine.upload(jobs.brute_force), tile_size});
  }
  if (jobs.in_trees.empty()) return;
  const int64_t slots = jobs.trees.size() * kLeafSize;
  const SearchForest<T> search{problem, build_forest(machine, problem, jobs.trees), slots};
  if (jobs.has_queries_outside_trees) {
    machine.for_each_block(jobs.in_trees.size(), heaps,
                           SearchForestForQueries<T>{search, machine.upload(jobs.in_trees)});
  } else {
    machine.for_each_block(divide_up(slots, kQueriesPerBlock), heaps, search);
  }
}

template <typename Machine, typename T>
void solve(Machine& machine, const SelectKnn<T>& problem) {
  plan_search(machine, Search<T>{problem});
}

// Each distance pulls on both of its ends. This sums the pulls on the start of each row's edges.
template <typename T>
struct SumOutgoingPulls {
  SelectKnnGrad<T> problem;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    const int64_t row = at / problem.dims, axis = at % problem.dims;
    T sum = 0;
    for (int64_t edge = row * problem.k; edge < (row + 1) * problem.k; ++edge) {
      const int64_t point = problem.indices[edge];
      if (problem.is_constant(row, point)) continue;
      sum +=
          2 * problem.grad_distsq[edge] * (problem.queries[at] - problem.coords[point * problem.dims + axis]);
    }
    problem.grad_queries[at] = sum;
  }
};

template <typename T>
struct AddIncomingPulls {
  SelectKnnGrad<T> problem;
  IncomingEdges incoming;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    const int64_t point = at / problem.dims, axis = at % problem.dims;
    T sum = problem.has_queries ? 0 : problem.grad_coords[at];
    for (int64_t edge = incoming.begins[point]; edge < incoming.begins[point + 1]; ++edge) {
      const int64_t row = incoming.row(edge);
      if (problem.is_constant(row, point)) continue;
      sum += 2 * problem.grad_distsq[row * problem.k + incoming.columns[edge]] *
             (problem.coords[at] - problem.queries[row * problem.dims + axis]);
    }
    problem.grad_coords[at] = sum;
  }
};

template <typename Machine, typename T>
void solve(Machine& machine, const SelectKnnGrad<T>& problem) {
  check_indices(machine, problem.indices, problem.rows, problem.k, problem.points);
  const IncomingEdges incoming =
      sort_edges(machine, problem.indices, problem.rows, problem.k, problem.points);
  machine.for_each(problem.rows * problem.dims, SumOutgoingPulls<T>{problem});
  machine.for_each(problem.points * problem.dims, AddIncomingPulls<T>{problem, incoming});
}

}  // namespace weightsvc::cuda
