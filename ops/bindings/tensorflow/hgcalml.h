// HGCalML's ops on our kernels, so that models that were saved with them load and run.
#pragma once

#include <atomic>
#include <limits>
#include <string_view>
#include <vector>

#include "bindings/tensorflow/accumulate_knn.h"
#include "bindings/tensorflow/select_knn.h"
#include "hgcalml/steps.h"

namespace weightsvc::binding {

template <typename Device>
class HgcalmlSelectKnn {
 public:
  explicit HgcalmlSelectKnn(TF_OpKernelConstruction* construction)
      : k_(attribute(TF_OpKernelConstruction_GetAttrInt64, construction, "n_neighbours")),
        mask_mode_(attribute(TF_OpKernelConstruction_GetAttrInt64, construction, "mask_mode")),
        max_radius_(attribute(TF_OpKernelConstruction_GetAttrFloat, construction, "max_radius")),
        pads_with_own_index_(attribute(TF_OpKernelConstruction_GetAttrBool, construction, "tf_compatible")) {
    if (mask_mode_ < 0 || mask_mode_ > kAnd + kScatter || mask_mode_ % 10 > kScatter ||
        mask_mode_ == kAccumulate || mask_mode_ == kScatter) {
      refuse("mask_mode must be 10 (xor) or 20 (and), plus 0, 1 (acc) or 2 (scat), but is ", mask_mode_);
    }
  }

  void compute(Call& call) const {
    const Input coords = coordinates(call, 0);
    const Input row_splits = call.input(1, "row_splits", {kAny});
    op::check_k(k_);
    const std::vector<int64_t> splits(row_splits.data<int32_t>(),
                                      row_splits.data<int32_t>() + row_splits.dim(0));
    const float max_distsq =
        max_radius_ > 0 ? max_radius_ * max_radius_ : std::numeric_limits<float>::infinity();
    const int64_t points = coords.dim(0);
    const Device device = call.device<Device>();
    int32_t* indices = call.output<int32_t>(0, points, k_);
    device.plan(SelectKnn<float>{points, coords.dim(1), row_splits.dim(0) - 1, k_, max_distsq,
                                 coords.data<float>(), splits.data(), direction(call, device, points),
                                 indices, call.output<float>(1, points, k_)});
    if (pads_with_own_index_) device.apply(PadWithOwnIndex{points * k_, k_, indices});
    device.finish();
  }

 private:
  static constexpr int64_t kAccumulate = 1, kScatter = 2, kAnd = 20;

  const int32_t* direction(Call& call, const Device& device, int64_t points) const {
    if (mask_mode_ % 10 == 0) return nullptr;
    MaskToDirection step{points, kOnlyHasNeighbours, kOnlyIsNeighbour,
                         call.input(2, "mask", {points, 1}).data<int32_t>(), call.scratch<int32_t>(points)};
    if (mask_mode_ > kAnd) {
      step.if_flagged = kBoth;
      step.otherwise = kIsolated;
    } else if (mask_mode_ % 10 == kScatter) {
      std::swap(step.if_flagged, step.otherwise);
    }
    device.apply(step);
    return step.direction;
  }

  int64_t k_, mask_mode_;
  float max_radius_;
  bool pads_with_own_index_;
};

// For the nodes whose attribute exp_distances is unset.
inline std::atomic<bool> exp_distances_by_default{false};

// Until February 2022 the op took distances, and applied exp(-d) itself.
class FirstInput {
 public:
  // The attribute is 1 or 0, or negative if unset.
  explicit FirstInput(TF_OpKernelConstruction* construction)
      : exp_distances_(attribute(TF_OpKernelConstruction_GetAttrInt64, construction, "exp_distances")) {}

  template <typename Device>
  const float* as_weights(Call& call, const Device& device, const op::Neighbourhoods& in) const {
    if (exp_distances_ < 0 ? !exp_distances_by_default : !exp_distances_) return in.weights.data<float>();
    const DistancesToWeights step{in.points * in.k, in.weights.data<float>(),
                                  call.scratch<float>(in.points * in.k)};
    device.apply(step);
    return step.weights;
  }

 private:
  int64_t exp_distances_;
};

inline AccumulateKnn<float, int32_t> accumulation(const op::Neighbourhoods& in, const float* weights,
                                                  bool mean_and_max, float* out, int32_t* max_columns) {
  return {in.rows,
          in.points,
          in.k,
          in.width,
          mean_and_max,
          weights,
          in.features.data<float>(),
          in.indices.data<int32_t>(),
          out,
          max_columns};
}

template <typename Device>
struct HgcalmlAccumulateKnn : MeanAndMax, FirstInput {
  explicit HgcalmlAccumulateKnn(TF_OpKernelConstruction* construction)
      : MeanAndMax(construction), FirstInput(construction) {
    const int64_t moments = attribute(TF_OpKernelConstruction_GetAttrInt64, construction, "n_moments");
    if (moments != 0) refuse("n_moments must be 0, but is ", moments);
  }

  void compute(Call& call) const {
    const op::Neighbourhoods in(call, 0);
    const int64_t rows = mean_and_max ? in.points : 0, width = in.max_width(mean_and_max);
    int32_t* winners = call.output<int32_t>(1, rows, width);
    const Device device = call.device<Device>();
    device.plan(accumulation(in, as_weights(call, device, in), mean_and_max,
                             call.output<float>(0, in.points, in.out_width(mean_and_max)), winners));
    device.apply(ColumnsToVertices{rows * width, width, in.k, in.indices.data<int32_t>(), winners});
    device.finish();
  }
};

template <typename Device>
struct HgcalmlAccumulateKnnGrad : FirstInput {
  using FirstInput::FirstInput;

  void compute(Call& call) const {
    const op::Neighbourhoods in(call, 1);
    const bool mean_and_max = call.input(0, "grad_from_out_features", {in.points, kAny}).dim(1) != in.width;
    const Input grad_out = call.input(0, "grad_from_out_features", {in.points, in.out_width(mean_and_max)});
    const Device device = call.device<Device>();
    const float* weights = as_weights(call, device, in);
    float* grad_first = call.output<float>(0, in.points, in.k);
    int32_t* max_columns = nullptr;
    if (mean_and_max) {
      // The op is told which vertex won, but a row may list a vertex twice. So find the columns again.
      max_columns = call.scratch<int32_t>(in.points * in.width);
      device.plan(
          accumulation(in, weights, true, call.scratch<float>(2 * in.points * in.width), max_columns));
    }
    device.plan(AccumulateKnnGrad<float, int32_t>{in.rows, in.points, in.k, in.width, mean_and_max,
                                                  grad_out.data<float>(), weights, in.features.data<float>(),
                                                  in.indices.data<int32_t>(), max_columns, grad_first,
                                                  call.output<float>(1, in.points, in.width)});
    if (weights != in.weights.data<float>())
      device.apply(GradientOfDistances{in.points * in.k, weights, grad_first});
    device.finish();
  }
};

inline void gradient_shaped_like_last_input(const Shapes& shapes) {
  shapes.set_output(0, shapes.input_matrix(3));
}

inline void define_hgcalml_op(std::string_view name) {
  const char* exp_distances = "exp_distances: int = -1";  // ours, not the original's
  if (name == "SelectKnn") {
    define<two_outputs_with_the_rows_of_input<0>>(
        "SelectKnn", {"n_neighbours: int", "tf_compatible: bool", "max_radius: float", "mask_mode: int"},
        {"coords: float", "row_splits: int32", "mask: int32"}, {"indices: int32", "distances: float"});
  } else if (name == "SelectKnnGrad") {
    define<gradient_shaped_like_last_input>(
        "SelectKnnGrad", {},
        {"grad_distances: float", "indices: int32", "distances: float", "coordinates: float"},
        {"grad_coords: float"});
  } else if (name == "AccumulateKnn") {
    define<two_outputs_with_the_rows_of_input<0>>("AccumulateKnn",
                                                  {"n_moments: int", "mean_and_max: bool", exp_distances},
                                                  {"distances: float", "features: float", "indices: int32"},
                                                  {"out_features: float", "out_max_idxs: int32"});
  } else if (name == "AccumulateKnnGrad") {
    define<gradients_shaped_like_inputs<2>>(
        "AccumulateKnnGrad", {exp_distances},
        {"grad_from_out_features: float", "distances: float", "features: float", "neigh_indices: int32",
         "max_feat_indices: int32"},
        {"out_grad_distances: float", "out_grad_features: float"});
  } else {
    refuse("HGCalML has no op ", name);
  }
}

template <typename Device>
void register_hgcalml_kernel(const char* op, const char* device_type) {
  const std::string_view name = op;
  if (name == "SelectKnn") register_kernel<HgcalmlSelectKnn<Device>>(op, device_type, {"row_splits"});
  if (name == "SelectKnnGrad") register_kernel<Plain<op::select_knn_grad<Device, 3, 1>>>(op, device_type);
  if (name == "AccumulateKnn") register_kernel<HgcalmlAccumulateKnn<Device>>(op, device_type);
  if (name == "AccumulateKnnGrad") register_kernel<HgcalmlAccumulateKnnGrad<Device>>(op, device_type);
}

}  // namespace weightsvc::binding
