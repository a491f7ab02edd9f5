// condense, from a call's inputs to the CPU. It is sequential, so no other device runs it.
#pragma once

#include "condense/cpu.h"
#include "runtime/call.h"

namespace weightsvc::op {

inline void condense(Call& call) {
  const Input coords = coordinates(call, 0);
  const int64_t points = coords.dim(0);
  const Input beta = call.input(1, "beta", {points});
  const Input scale = call.input(2, "scale", {points});
  const Input row_splits = call.input(3, "row_splits", {kAny});
  const auto radius = call.scalar<double>(4, "radius");
  const auto min_beta = call.scalar<double>(5, "min_beta");

  if (!(radius >= 0)) refuse("radius must be at least 0, but is ", radius);
  if (std::isnan(min_beta)) refuse("min_beta must be a number, but is nan");

  with_type_of<float, double>(coords, [&](auto real) {
    using T = decltype(real);
    cpu::Device().run(Condense<T>{points, coords.dim(1), row_splits.dim(0) - 1, static_cast<T>(radius),
                                  static_cast<T>(min_beta), coords.data<T>(), beta.data<T>(), scale.data<T>(),
                                  row_splits.data<int64_t>(), call.output<int32_t>(0, points)});
  });
}

}  // namespace weightsvc::op
