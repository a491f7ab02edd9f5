// radius_search is select_knn's search in which all points within the radius tie, so the lowest indices win.
#pragma once

#include "edge_list/cuda.h"
#include "radius_search/problem.h"
#include "select_knn/cuda.h"

namespace weightsvc::cuda {

template <typename Machine, typename T>
void solve(Machine& machine, const RadiusSearch<T>& problem) {
  Search<T> search{problem.search, /*ranks_by_index=*/true, problem.out.skips_own_index};
  const int64_t rows = search.queries.count;
  search.indices = machine.template allocate<int32_t>(rows * search.k);
  plan_search(machine, search);
  solve(machine, ListNeighbours{rows, search.k, search.indices, problem.out});
}

}  // namespace weightsvc::cuda
