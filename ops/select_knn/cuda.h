// select_knn and its gradient.
#pragma once

#include <vector>

#include "runtime/cuda/checks.h"
#include "runtime/cuda/edges.h"
#include "select_knn/cuda/build_forest.h"
#include "select_knn/cuda/search_forest.h"

namespace weightsvc::cuda {

template <typename Machine, typename T>
void plan_search(Machine& machine, const Search<T>& problem) {
  check_row_splits(problem.row_splits, problem.events, problem.points);
  check_finite(machine, "coords", problem.coords, problem.points, problem.dims);
  if (problem.has_queries()) {
    const Queries<T>& queries = problem.queries;
    check_row_splits(queries.row_splits, problem.events, queries.count, "query_splits", "queries");
    check_finite(machine, "queries", queries.coords, queries.count, problem.dims);
  }

  const ForestLayout layout(problem.row_splits, problem.events);
  std::vector<SearchedEvent> events;
  for (int64_t event = 0; event < problem.events; ++event) {
    events.push_back({layout.trees[event], static_cast<int32_t>(problem.rows().row_splits[event]),
                      problem.searches_from_its_points_in(event)});
  }
  const SearchForest<T> search{problem, build_forest(machine, problem, layout),
                               machine.upload(std::move(events)), layout.most_levels};
  machine.for_each_block(divide_up(problem.rows().count, search.kWarps), search.shared_bytes(), search);
}

template <typename Machine, typename T>
void solve(Machine& machine, const SelectKnn<T>& problem) {
  plan_search(machine, Search<T>{problem});
}

// Each distance pulls on both of its ends. This is one edge's pull on its neighbour.
template <typename T>
struct Pull {
  SelectKnnGrad<T> problem;

  WEIGHTSVC_KERNEL T operator()(int64_t point, int64_t row, int32_t column, int64_t axis) const {
    if (problem.is_constant(row, point)) return 0;
    return 2 * problem.grad_distsq[row * problem.k + column] *
           (problem.coords[point * problem.dims + axis] - problem.queries[row * problem.dims + axis]);
  }
};

// The start of each edge is pulled the other way. Where the points are the queries, both pulls add up.
template <typename T>
struct AddOutgoingPulls : Pull<T> {
  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    const SelectKnnGrad<T>& problem = this->problem;
    const int64_t row = at / problem.dims, axis = at % problem.dims;
    T sum = problem.has_queries ? 0 : problem.grad_queries[at];
    for (int32_t column = 0; column < problem.k; ++column)
      sum -= Pull<T>::operator()(problem.indices[row * problem.k + column], row, column, axis);
    problem.grad_queries[at] = sum;
  }
};

template <typename Machine, typename T>
void solve(Machine& machine, const SelectKnnGrad<T>& problem) {
  check_indices(machine, problem.indices, problem.rows, problem.k, problem.points);
  const Graph<int32_t> graph{problem.indices, problem.rows, problem.k, problem.points};
  const Pull<T> pull{problem};
  sum_incoming_edges(machine, graph, problem.dims, pull, problem.grad_coords);
  machine.for_each(problem.rows * problem.dims, AddOutgoingPulls<T>{pull});
}

}  // namespace weightsvc::cuda
