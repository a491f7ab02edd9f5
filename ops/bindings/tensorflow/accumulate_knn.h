#pragma once

#include "accumulate_knn/op.h"
#include "bindings/tensorflow/registration.h"

namespace weightsvc::binding {

struct MeanAndMax {
  explicit MeanAndMax(TF_OpKernelConstruction* construction)
      : mean_and_max(attribute(TF_OpKernelConstruction_GetAttrBool, construction, "mean_and_max")) {}

  bool mean_and_max;
};

template <void (*kOp)(Call&, bool mean_and_max)>
struct WithMeanAndMax : MeanAndMax {
  using MeanAndMax::MeanAndMax;

  void compute(Call& call) const { kOp(call, mean_and_max); }
};

struct AccumulateKnnOp {
  static void define_ops() {
    const char* mean_and_max = "mean_and_max: bool = true";
    define<two_outputs_with_the_rows_of_input<0>>("WeightsvcAccumulateKnn", {kReal, kIndex, mean_and_max},
                                                  {"weights: T", "features: T", "indices: Tindices"},
                                                  {"out: T", "max_columns: int32"});

    define<gradients_shaped_like_inputs<2>>(
        "WeightsvcAccumulateKnnGrad", {kReal, kIndex, mean_and_max},
        {"grad_out: T", "weights: T", "features: T", "indices: Tindices", "max_columns: int32"},
        {"grad_weights: T", "grad_features: T"});
  }

  template <typename Device>
  static void register_kernels(const char* device_type) {
    register_kernel<WithMeanAndMax<op::accumulate_knn<Device>>>("WeightsvcAccumulateKnn", device_type);
    register_kernel<WithMeanAndMax<op::accumulate_knn_grad<Device>>>("WeightsvcAccumulateKnnGrad",
                                                                     device_type);
  }
};

}  // namespace weightsvc::binding
