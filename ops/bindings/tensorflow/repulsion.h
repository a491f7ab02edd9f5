#pragma once

#include "bindings/tensorflow/registration.h"
#include "repulsion/op.h"

namespace weightsvc::binding {

struct RepulsionOp {
  static void infer_shapes(const Shapes& shapes) {
    shapes.set_output(0, shapes.input_vector(1));
    shapes.set_output(1, shapes.input_matrix(0));
  }

  static void define_ops() {
    define<infer_shapes>("WeightsvcRepulsion", {kReal},
                         {"targets: T", "target_labels: int32", "target_splits: int64", "sources: T",
                          "source_labels: int32", "source_splits: int64", "charges: T"},
                         {"potentials: T", "slopes: T"});
  }

  template <typename Device>
  static void register_kernels(const char* device_type) {
    register_kernel<Plain<op::repulsion<Device>>>("WeightsvcRepulsion", device_type,
                                                  {"target_splits", "source_splits"});
  }
};

}  // namespace weightsvc::binding
