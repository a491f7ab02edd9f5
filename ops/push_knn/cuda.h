// push_knn. Each point gathers what is pushed to it, so that the order of every sum is fixed.
#pragma once

#include "push_knn/problem.h"
#include "runtime/cuda/checks.h"
#include "runtime/cuda/edges.h"

namespace weightsvc::cuda {

template <typename T, typename Index>
struct Push {
  PushKnn<T, Index> problem;

  WEIGHTSVC_KERNEL T operator()(int64_t, int64_t row, int32_t column, int64_t feature) const {
    return problem.weights[row * problem.k + column] * problem.features[row * problem.width + feature];
  }
};

template <typename Machine, typename T, typename Index>
void solve(Machine& machine, const PushKnn<T, Index>& problem) {
  check_indices(machine, problem.indices, problem.points, problem.k, problem.points);
  const Graph<Index> graph{problem.indices, problem.points, problem.k, problem.points};
  sum_incoming_edges(machine, graph, problem.width, Push<T, Index>{problem}, problem.out);
}

}  // namespace weightsvc::cuda
