// local_group, from a call's inputs to the CPU. It is sequential, so no other device runs it.
#pragma once

#include "local_group/cpu.h"
#include "runtime/call.h"

namespace weightsvc::op {

inline void local_group(Call& call) {
  const Input score = call.input(0, "score", {kAny});
  const int64_t points = score.dim(0);
  const Input indices = call.input(1, "indices", {points, kAny});
  const Input row_splits = call.input(2, "row_splits", {kAny});
  const Input threshold = call.input(3, "threshold", {});
  const int64_t k = indices.dim(1);
  if (k == 0) refuse("indices must start each row with the point itself, but has no columns");

  with_type_of<float, double>(score, [&](auto real) {
    using T = decltype(real);
    cpu::Device().run(LocalGroup<T>{
        points, k, row_splits.dim(0) - 1, *threshold.data<T>(), score.data<T>(), indices.data<int32_t>(),
        row_splits.data<int64_t>(), call.output<int32_t>(0, points, k), call.output<int32_t>(1, points),
        call.output<int32_t>(2, points), call.output<int32_t>(3, row_splits.dim(0))});
  });
}

}  // namespace weightsvc::op
