// select_knn and its gradient, from a call's inputs to a device.
#pragma once

#include "runtime/call.h"
#include "select_knn/cpu.h"

namespace weightsvc::op {

inline void check_k(int64_t k) {
  if (k < 1 || k > INT32_MAX) refuse("k must be from 1 to ", INT32_MAX, ", but is ", k);
}

// Reads the queries from input `first`, and their row splits from the next.
template <typename T>
Queries<T> queries_among(const Input& coords, const Input& row_splits, Call& call, int first) {
  const Input queries = call.input(first, "queries", {kAny, coords.dim(1)});
  const Input splits = call.input(first + 1, "query_splits", {row_splits.dim(0)});
  return {queries.dim(0), queries.data<T>(), splits.data<int64_t>()};
}

// With queries, those and their row splits follow the other inputs.
template <typename Device, bool kHasQueries>
void select_knn(Call& call) {
  const Input coords = coordinates(call, 0);
  const auto k = call.scalar<int64_t>(1, "k");
  const Input row_splits = call.input(2, "row_splits", {kAny});
  const auto max_radius = call.scalar<double>(3, "max_radius");
  const Input direction = call.input(4, "direction", {kAny});

  const int64_t points = coords.dim(0);
  const bool directed = direction.dim(0) != 0;
  check_k(k);
  if (!(max_radius >= 0)) refuse("max_radius must be at least 0, but is ", max_radius);
  if (directed && direction.dim(0) != points) {
    refuse("direction must have shape [", points, "], but has shape [", direction.dim(0), "]");
  }

  with_type_of<float, double>(coords, [&](auto real) {
    using T = decltype(real);
    // Rounded and squared as a distance is, so that a point at exactly the radius is inside.
    const T radius = static_cast<T>(max_radius);
    const Queries<T> queries = kHasQueries ? queries_among<T>(coords, row_splits, call, 5) : Queries<T>{};
    const int64_t rows = kHasQueries ? queries.count : points;
    call.device<Device>().run(
        SelectKnn<T>{points, coords.dim(1), row_splits.dim(0) - 1, k, radius * radius, coords.data<T>(),
                     row_splits.data<int64_t>(), directed ? direction.data<int32_t>() : nullptr,
                     call.output<int32_t>(0, rows, k), call.output<T>(1, rows, k), queries});
  });
}

// HGCalML's op has the same inputs in another order.
template <typename Device, int kCoordsInput = 1, int kIndicesInput = 2>
void select_knn_grad(Call& call) {
  const Input coords = call.input(kCoordsInput, "coords", {kAny, kAny});
  const int64_t points = coords.dim(0), dims = coords.dim(1);
  const Input indices = call.input(kIndicesInput, "indices", {points, kAny});
  const int64_t k = indices.dim(1);
  const Input grad_distsq = call.input(0, "grad_distsq", {points, k});

  with_type_of<float, double>(coords, [&](auto real) {
    using T = decltype(real);
    call.device<Device>().run(SelectKnnGrad<T>{points, dims, k, grad_distsq.data<T>(), coords.data<T>(),
                                               indices.data<int32_t>(), call.output<T>(0, points, dims)});
  });
}

template <typename Device>
void query_knn_grad(Call& call) {
  const Input coords = call.input(1, "coords", {kAny, kAny});
  const Input queries = call.input(2, "queries", {kAny, coords.dim(1)});
  const int64_t points = coords.dim(0), dims = coords.dim(1), rows = queries.dim(0);
  const Input indices = call.input(3, "indices", {rows, kAny});
  const Input grad_distsq = call.input(0, "grad_distsq", {rows, indices.dim(1)});

  with_type_of<float, double>(coords, [&](auto real) {
    using T = decltype(real);
    call.device<Device>().run(SelectKnnGrad<T>{
        points, dims, indices.dim(1), grad_distsq.data<T>(), coords.data<T>(), indices.data<int32_t>(),
        call.output<T>(0, points, dims), true, rows, queries.data<T>(), call.output<T>(1, rows, dims)});
  });
}

}  // namespace weightsvc::op
