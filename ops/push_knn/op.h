// push_knn, from a call's inputs to a device.
#pragma once

#include "accumulate_knn/op.h"
#include "push_knn/cpu.h"

namespace weightsvc::op {

template <typename Device>
void push_knn(Call& call) {
  const Neighbourhoods in(call, 0);
  in.with_types([&](auto real, auto index) {
    using T = decltype(real);
    using Index = decltype(index);
    call.device<Device>().run(PushKnn<T, Index>{in.points, in.k, in.width, in.weights.data<T>(),
                                                in.features.data<T>(), in.indices.data<Index>(),
                                                call.output<T>(0, in.points, in.width)});
  });
}

}  // namespace weightsvc::op
