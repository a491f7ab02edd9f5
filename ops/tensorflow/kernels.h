// Turns each op's tensors into a problem, and hands that to a device.
//
// A Device has a `run` for each problem in common/problems.h, as cpu::Device has. Only the
// inputs that register_kernels pins to host memory are read here.
#pragma once

#include <initializer_list>

#include "common/problems.h"
#include "common/validation.h"
#include "tensorflow/context.h"
#include "tensorflow/status.h"

namespace weightsvc::binding {

template <typename Value>
Value attribute(void (*get)(TF_OpKernelConstruction*, const char*, Value*, TF_Status*),
                TF_OpKernelConstruction* construction, const char* name) {
  Value value{};
  call(get, construction, name, &value);
  return value;
}

struct NoAttributes {
  explicit NoAttributes(TF_OpKernelConstruction*) {}
};

struct AccumulateAttributes {
  explicit AccumulateAttributes(TF_OpKernelConstruction* construction)
      : mean_and_max(attribute(TF_OpKernelConstruction_GetAttrBool, construction, "mean_and_max")) {}

  int64_t out_width(int64_t width) const { return mean_and_max ? 2 * width : width; }
  int64_t max_width(int64_t width) const { return mean_and_max ? width : 0; }

  bool mean_and_max;
};

inline void check_search(Input coords, int64_t k, Input row_splits) {
  if (coords.dim(1) == 0) refuse("coords must have at least one column, but has none");
  if (k < 1 || k > INT32_MAX) refuse("k must be from 1 to ", INT32_MAX, ", but is ", k);
  if (row_splits.dim(0) == 0) refuse("row_splits must start at 0, but is empty");
}

template <typename Device>
struct SelectKnnKernel : NoAttributes {
  using NoAttributes::NoAttributes;

  void compute(Context& context) const {
    const Input coords = context.input(0, "coords", {kAny, kAny});
    const int64_t k = *context.input(1, "k", {}).data<int64_t>();
    const Input row_splits = context.input(2, "row_splits", {kAny});
    const double max_radius = *context.input(3, "max_radius", {}).data<double>();
    const Input direction = context.input(4, "direction", {kAny});

    const int64_t points = coords.dim(0);
    const bool directed = direction.dim(0) != 0;
    check_search(coords, k, row_splits);
    if (!(max_radius >= 0)) refuse("max_radius must be at least 0, but is ", max_radius);
    if (directed && direction.dim(0) != points) {
      refuse("direction must have shape [", points, "], but has shape [", direction.dim(0), "]");
    }

    with_type_of<float, double>(coords, [&](auto real) {
      using T = decltype(real);
      // Rounded and squared as a distance is, so that a point at exactly the radius is inside.
      const T radius = static_cast<T>(max_radius);
      context.device<Device>().run(
          SelectKnn<T>{points, coords.dim(1), row_splits.dim(0) - 1, k, radius * radius, coords.data<T>(),
                       row_splits.data<int64_t>(), directed ? direction.data<int32_t>() : nullptr,
                       context.output<int32_t>(0, points, k), context.output<T>(1, points, k)});
    });
  }
};

// HGCalML's op has the same inputs in another order.
template <typename Device, int kCoordsInput = 1, int kIndicesInput = 2>
struct SelectKnnGradKernel : NoAttributes {
  using NoAttributes::NoAttributes;

  void compute(Context& context) const {
    const Input coords = context.input(kCoordsInput, "coords", {kAny, kAny});
    const int64_t points = coords.dim(0), dims = coords.dim(1);
    const Input indices = context.input(kIndicesInput, "indices", {points, kAny});
    const int64_t k = indices.dim(1);
    const Input grad_distsq = context.input(0, "grad_distsq", {points, k});

    with_type_of<float, double>(coords, [&](auto real) {
      using T = decltype(real);
      context.device<Device>().run(SelectKnnGrad<T>{points, dims, k, grad_distsq.data<T>(), coords.data<T>(),
                                                    indices.data<int32_t>(),
                                                    context.output<T>(0, points, dims)});
    });
  }
};

// The three inputs that accumulate_knn and its gradient share, from input `first` on.
struct Neighbourhoods {
  Neighbourhoods(Context& context, int first)
      : features(context.input(first + 1, "features", {kAny, kAny})),
        indices(context.input(first + 2, "indices", {features.dim(0), kAny})),
        weights(context.input(first, "weights", {indices.dim(0), indices.dim(1)})) {}

  template <typename Body>
  void with_types(Body body) const {
    with_type_of<float, double>(features, [&](auto real) {
      with_type_of<int32_t, int64_t>(indices, [&](auto index) { body(real, index); });
    });
  }

  const Input features, indices, weights;
  const int64_t points = indices.dim(0), k = indices.dim(1), width = features.dim(1);
};

template <typename Device>
struct AccumulateKnnKernel : AccumulateAttributes {
  using AccumulateAttributes::AccumulateAttributes;

  void compute(Context& context) const {
    const Neighbourhoods in(context, 0);
    in.with_types([&](auto real, auto index) {
      using T = decltype(real);
      using Index = decltype(index);
      context.device<Device>().run(AccumulateKnn<T, Index>{
          in.points, in.k, in.width, mean_and_max, in.weights.data<T>(), in.features.data<T>(),
          in.indices.data<Index>(), context.output<T>(0, in.points, out_width(in.width)),
          context.output<int32_t>(1, in.points, max_width(in.width))});
    });
  }
};

template <typename Device>
struct AccumulateKnnGradKernel : AccumulateAttributes {
  using AccumulateAttributes::AccumulateAttributes;

  void compute(Context& context) const {
    const Neighbourhoods in(context, 1);
    const Input grad_out = context.input(0, "grad_out", {in.points, out_width(in.width)});
    const Input max_columns = context.input(4, "max_columns", {in.points, max_width(in.width)});
    in.with_types([&](auto real, auto index) {
      using T = decltype(real);
      using Index = decltype(index);
      context.device<Device>().run(AccumulateKnnGrad<T, Index>{
          in.points, in.k, in.width, mean_and_max, grad_out.data<T>(), in.weights.data<T>(),
          in.features.data<T>(), in.indices.data<Index>(), max_columns.data<int32_t>(),
          context.output<T>(0, in.points, in.k), context.output<T>(1, in.points, in.width)});
    });
  }
};

template <typename Kernel>
void register_kernel(const char* op, const char* device_type,
                     std::initializer_list<const char*> host_inputs = {}) {
  const auto create = [](TF_OpKernelConstruction* construction) -> void* {
    const Status status;
    Kernel* kernel = nullptr;
    if (!guarded(status.get(), [&] { kernel = new Kernel(construction); })) {
      TF_OpKernelConstruction_Failure(construction, status.get());
    }
    return kernel;
  };
  const auto compute = [](void* kernel, TF_OpKernelContext* raw_context) {
    const Status status;
    Context context(raw_context);
    if (!guarded(status.get(), [&] { static_cast<const Kernel*>(kernel)->compute(context); })) {
      TF_OpKernelContext_Failure(raw_context, status.get());
    }
  };
  const auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };

  TF_KernelBuilder* builder = TF_NewKernelBuilder(op, device_type, create, compute, destroy);
  for (const char* input : host_inputs) TF_KernelBuilder_HostMemory(builder, input);
  call(TF_RegisterKernelBuilder, op, builder);
}

// `device_type` is TensorFlow's name for it: "CPU" or "GPU".
template <typename Device>
void register_kernels(const char* device_type) {
  register_kernel<SelectKnnKernel<Device>>("WeightsvcSelectKnn", device_type,
                                           {"k", "row_splits", "max_radius"});
  register_kernel<SelectKnnGradKernel<Device>>("WeightsvcSelectKnnGrad", device_type);
  register_kernel<AccumulateKnnKernel<Device>>("WeightsvcAccumulateKnn", device_type);
  register_kernel<AccumulateKnnGradKernel<Device>>("WeightsvcAccumulateKnnGrad", device_type);
}

}  // namespace weightsvc::binding
