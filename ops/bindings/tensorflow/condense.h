#pragma once

#include "bindings/tensorflow/registration.h"
#include "condense/op.h"

namespace weightsvc::binding {

struct CondenseOp {
  static void infer_shapes(const Shapes& shapes) { shapes.set_output(0, shapes.input_vector(1)); }

  static void define_ops() {
    define<infer_shapes>(
        "WeightsvcCondense", {kReal},
        {"coords: T", "beta: T", "scale: T", "row_splits: int64", "radius: double", "min_beta: double"},
        {"centres: int32"});
  }

  template <typename Device>
  static void register_kernels(const char* device_type) {
    register_host_kernel<Plain<op::condense>>("WeightsvcCondense", device_type);
  }
};

}  // namespace weightsvc::binding
