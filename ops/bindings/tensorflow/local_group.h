#pragma once

#include "bindings/tensorflow/registration.h"
#include "local_group/op.h"

namespace weightsvc::binding {

struct LocalGroupOp {
  static void infer_shapes(const Shapes& shapes) {
    shapes.set_output(0, shapes.input_matrix(1));
    shapes.set_output(1, shapes.input_vector(0));
    shapes.set_output(2, shapes.input_vector(0));
    shapes.set_output(3, shapes.input_vector(2));
  }

  static void define_ops() {
    define<infer_shapes>("WeightsvcLocalGroup", {kReal},
                         {"score: T", "indices: int32", "row_splits: int64", "threshold: T"},
                         {"members: int32", "seeds: int32", "groups: int32", "group_splits: int32"});
  }

  template <typename Device>
  static void register_kernels(const char* device_type) {
    register_host_kernel<Plain<op::local_group>>("WeightsvcLocalGroup", device_type);
  }
};

}  // namespace weightsvc::binding
