// accumulate_knn and its gradient, from a call's inputs to a device.
#pragma once

#include "accumulate_knn/cpu.h"
#include "runtime/call.h"

namespace weightsvc::op {

// The three inputs that accumulate_knn, its gradient and push_knn share, from input `first` on.
struct Neighbourhoods {
  enum Rows { kOneForEachPoint, kAnyNumber };

  Neighbourhoods(Call& call, int first, Rows expected = kOneForEachPoint)
      : features(call.input(first + 1, "features", {kAny, kAny})),
        indices(call.input(first + 2, "indices", {expected == kAnyNumber ? kAny : features.dim(0), kAny})),
        weights(call.input(first, "weights", {indices.dim(0), indices.dim(1)})) {}

  template <typename Body>
  void with_types(Body body) const {
    with_type_of<float, double>(features, [&](auto real) {
      with_type_of<int32_t, int64_t>(indices, [&](auto index) { body(real, index); });
    });
  }

  int64_t out_width(bool mean_and_max) const { return mean_and_max ? 2 * width : width; }
  int64_t max_width(bool mean_and_max) const { return mean_and_max ? width : 0; }

  const Input features, indices, weights;
  const int64_t rows = indices.dim(0), points = features.dim(0), k = indices.dim(1), width = features.dim(1);
};

template <typename Device>
void accumulate_knn(Call& call, bool mean_and_max) {
  const Neighbourhoods in(call, 0, Neighbourhoods::kAnyNumber);
  in.with_types([&](auto real, auto index) {
    using T = decltype(real);
    using Index = decltype(index);
    call.device<Device>().run(AccumulateKnn<T, Index>{
        in.rows, in.points, in.k, in.width, mean_and_max, in.weights.data<T>(), in.features.data<T>(),
        in.indices.data<Index>(), call.output<T>(0, in.rows, in.out_width(mean_and_max)),
        call.output<int32_t>(1, in.rows, in.max_width(mean_and_max))});
  });
}

template <typename Device>
void accumulate_knn_grad(Call& call, bool mean_and_max) {
  const Neighbourhoods in(call, 1, Neighbourhoods::kAnyNumber);
  const Input grad_out = call.input(0, "grad_out", {in.rows, in.out_width(mean_and_max)});
  const Input max_columns = call.input(4, "max_columns", {in.rows, in.max_width(mean_and_max)});
  in.with_types([&](auto real, auto index) {
    using T = decltype(real);
    using Index = decltype(index);
    call.device<Device>().run(AccumulateKnnGrad<T, Index>{
        in.rows, in.points, in.k, in.width, mean_and_max, grad_out.data<T>(), in.weights.data<T>(),
        in.features.data<T>(), in.indices.data<Index>(), max_columns.data<int32_t>(),
        call.output<T>(0, in.rows, in.k), call.output<T>(1, in.points, in.width)});
  });
}

}  // namespace weightsvc::op
