// repulsion, from a call's inputs to a device.
#pragma once

#include "repulsion/cpu.h"
#include "runtime/call.h"

namespace weightsvc::op {

template <typename Device>
void repulsion(Call& call) {
  const Input targets = call.input(0, "targets", {kAny, kAny});
  const int64_t count = targets.dim(0), dims = targets.dim(1);
  const Input target_labels = call.input(1, "target_labels", {count});
  const Input target_splits = call.input(2, "target_splits", {kAny});
  const Input sources = call.input(3, "sources", {kAny, dims});
  const Input source_labels = call.input(4, "source_labels", {sources.dim(0)});
  const Input source_splits = call.input(5, "source_splits", {target_splits.dim(0)});
  const Input charges = call.input(6, "charges", {sources.dim(0)});

  with_type_of<float, double>(targets, [&](auto real) {
    using T = decltype(real);
    const auto points = [](const Input& coords, const Input& labels, const Input& splits) {
      return LabelledPoints<T>{coords.dim(0), coords.data<T>(), labels.data<int32_t>(),
                               splits.data<int64_t>()};
    };
    call.device<Device>().run(Repulsion<T>{dims, target_splits.dim(0) - 1,
                                           points(targets, target_labels, target_splits),
                                           points(sources, source_labels, source_splits), charges.data<T>(),
                                           call.output<T>(0, count), call.output<T>(1, count, dims)});
  });
}

}  // namespace weightsvc::op
