// accumulate_knn and its gradient. Adjacent threads take adjacent features, so reads are coalesced.
#pragma once

#include "accumulate_knn/problem.h"
#include "runtime/cuda/checks.h"
#include "runtime/cuda/edges.h"

namespace weightsvc::cuda {

template <typename T, typename Index>
struct Accumulate {
  AccumulateKnn<T, Index> problem;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    const int64_t width = problem.width, row = at / width, feature = at % width;
    const Index* neighbours = problem.indices + row * problem.k;
    const T* weights = problem.weights + row * problem.k;
    T sum = 0, maximum = -kInfinity<T>;
    int32_t winner = kPadding;
    for (int32_t column = 0; column < problem.k; ++column) {
      if (neighbours[column] < 0) continue;
      const T product = weights[column] * problem.features[neighbours[column] * width + feature];
      sum += product;
      if (product >= maximum || product != product) {  // a NaN wins, and stays
        maximum = product;
        winner = column;
      }
    }
    T* out = problem.out + row * width * (problem.mean_and_max ? 2 : 1) + feature;
    out[0] = sum / static_cast<T>(larger<int64_t>(problem.k, 1));
    if (!problem.mean_and_max) return;
    out[width] = winner < 0 ? 0 : maximum;
    problem.max_columns[at] = winner;
  }
};

// The gradient with respect to one product of a weight and a feature.
template <typename T, typename Index>
struct ProductGradient {
  AccumulateKnnGrad<T, Index> problem;
  T mean_share;

  WEIGHTSVC_KERNEL T of(int64_t row, int32_t column, int64_t feature) const {
    const int64_t width = problem.width;
    if (!problem.mean_and_max) return problem.grad_out[row * width + feature] * mean_share;
    const T* grad_out = problem.grad_out + row * 2 * width + feature;
    const T from_mean = grad_out[0] * mean_share;
    return problem.max_columns[row * width + feature] == column ? from_mean + grad_out[width] : from_mean;
  }
};

template <typename T, typename Index>
struct FeatureGradient : ProductGradient<T, Index> {
  WEIGHTSVC_KERNEL T operator()(int64_t, int64_t row, int32_t column, int64_t feature) const {
    return this->of(row, column, feature) * this->problem.weights[row * this->problem.k + column];
  }
};

// A block takes as many edges as it has threads. First a warp shares each edge's features among its
// lanes; then each thread adds up one edge's lanes.
template <typename T, typename Index>
struct SumWeightGradients : ProductGradient<T, Index> {
  static constexpr int kThreads = 128;
  static constexpr int kLanes = 32;
  static constexpr int kStride = kLanes + 1;  // odd, so that both phases use all banks
  static constexpr size_t kSharedBytes = kThreads * kStride * sizeof(T);

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    const auto& problem = this->problem;
    const int64_t first_edge = block.index * kThreads;
    const auto edges = static_cast<int>(smaller(int64_t{kThreads}, problem.rows * problem.k - first_edge));
    T* lane_sums = reinterpret_cast<T*>(block.shared);
    block.phase([&](int thread) {
      const int lane = thread % kLanes, first = thread - lane;
      int64_t row = (first_edge + first) / problem.k;
      auto column = static_cast<int32_t>((first_edge + first) % problem.k);
      for (int edge = first; edge < smaller(first + kLanes, edges); ++edge) {
        lane_sums[edge * kStride + lane] = sum_in_lane(row, column, lane);
        if (++column == problem.k) column = 0, ++row;
      }
    });
    block.phase([&](int edge) {
      if (edge >= edges) return;
      T sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += lane_sums[edge * kStride + lane];
      problem.grad_weights[first_edge + edge] = sum;
    });
  }

  WEIGHTSVC_KERNEL T sum_in_lane(int64_t row, int32_t column, int lane) const {
    const auto& problem = this->problem;
    const int64_t neighbour = problem.indices[row * problem.k + column];
    T sum = 0;
    for (int64_t feature = lane; neighbour >= 0 && feature < problem.width; feature += kLanes) {
      sum += this->of(row, column, feature) * problem.features[neighbour * problem.width + feature];
    }
    return sum;
  }
};

template <typename Machine, typename T, typename Index>
void solve(Machine& machine, const AccumulateKnn<T, Index>& problem) {
  check_indices(machine, problem.indices, problem.rows, problem.k, problem.points);
  machine.for_each(problem.rows * problem.width, Accumulate<T, Index>{problem});
}

template <typename Machine, typename T, typename Index>
void solve(Machine& machine, const AccumulateKnnGrad<T, Index>& problem) {
  using OfWeights = SumWeightGradients<T, Index>;
  check_indices(machine, problem.indices, problem.rows, problem.k, problem.points);
  const Graph<Index> graph{problem.indices, problem.rows, problem.k, problem.points};
  const ProductGradient<T, Index> products{problem, T{1} / static_cast<T>(larger<int64_t>(problem.k, 1))};
  sum_incoming_edges(machine, graph, problem.width, FeatureGradient<T, Index>{products},
                     problem.grad_features);
  machine.for_each_block(divide_up(problem.rows * problem.k, OfWeights::kThreads), OfWeights::kSharedBytes,
                         OfWeights{products});
}

}  // namespace weightsvc::cuda
