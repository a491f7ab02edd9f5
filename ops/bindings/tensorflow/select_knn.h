#pragma once

#include "bindings/tensorflow/registration.h"
#include "select_knn/op.h"

namespace weightsvc::binding {

struct SelectKnnOp {
  static void define_ops() {
    // k and max_radius are inputs so that they may be computed, and because a float attribute has only 32
    // bits.
    define<two_outputs_with_the_rows_of_input<0>>(
        "WeightsvcSelectKnn", {kReal},
        {"coords: T", "k: int64", "row_splits: int64", "max_radius: double", "direction: int32"},
        {"indices: int32", "distsq: T"});

    define<gradients_shaped_like_inputs<1>>("WeightsvcSelectKnnGrad", {kReal},
                                            {"grad_distsq: T", "coords: T", "indices: int32"},
                                            {"grad_coords: T"});

    define<two_outputs_with_the_rows_of_input<5>>(
        "WeightsvcQueryKnn", {kReal},
        {"coords: T", "k: int64", "row_splits: int64", "max_radius: double", "direction: int32", "queries: T",
         "query_splits: int64"},
        {"indices: int32", "distsq: T"});

    define<gradients_shaped_like_inputs<2>>("WeightsvcQueryKnnGrad", {kReal},
                                            {"grad_distsq: T", "coords: T", "queries: T", "indices: int32"},
                                            {"grad_coords: T", "grad_queries: T"});
  }

  template <typename Device>
  static void register_kernels(const char* device_type) {
    register_kernel<Plain<op::select_knn<Device, false>>>("WeightsvcSelectKnn", device_type,
                                                          {"k", "row_splits", "max_radius"});
    register_kernel<Plain<op::select_knn_grad<Device>>>("WeightsvcSelectKnnGrad", device_type);
    register_kernel<Plain<op::select_knn<Device, true>>>("WeightsvcQueryKnn", device_type,
                                                         {"k", "row_splits", "max_radius", "query_splits"});
    register_kernel<Plain<op::query_knn_grad<Device>>>("WeightsvcQueryKnnGrad", device_type);
  }
};

}  // namespace weightsvc::binding
