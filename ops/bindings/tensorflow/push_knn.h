#pragma once

#include "bindings/tensorflow/registration.h"
#include "push_knn/op.h"

namespace weightsvc::binding {

struct PushKnnOp {
  static void infer_shapes(const Shapes& shapes) { shapes.set_output(0, shapes.input_matrix(1)); }

  static void define_ops() {
    define<infer_shapes>("WeightsvcPushKnn", {kReal, kIndex},
                         {"weights: T", "features: T", "indices: Tindices"}, {"out: T"});
  }

  template <typename Device>
  static void register_kernels(const char* device_type) {
    register_kernel<Plain<op::push_knn<Device>>>("WeightsvcPushKnn", device_type);
  }
};

}  // namespace weightsvc::binding
