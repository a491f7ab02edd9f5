// Telling TensorFlow about an op and its kernels. A second definition of one name aborts the process.
//
// Saved models hold the signatures. An op may gain an allowed type, or an attribute with a default;
// nothing else about it may change.
#pragma once

#include <initializer_list>
#include <memory>
#include <string_view>

#include "bindings/tensorflow/context.h"
#include "bindings/tensorflow/status.h"
#include "runtime/validation.h"

namespace weightsvc::binding {

constexpr const char* kReal = "T: {float, double}";
constexpr const char* kIndex = "Tindices: {int32, int64} = DT_INT32";

class Shapes {
 public:
  using Shape = std::unique_ptr<TF_ShapeHandle, decltype(&TF_DeleteShapeHandle)>;

  explicit Shapes(TF_ShapeInferenceContext* context) : context_(context) {}

  Shape input_vector(int index) const { return input_of_rank(index, 1); }
  Shape input_matrix(int index) const { return input_of_rank(index, 2); }

  // The C API shows a shape function neither values nor attributes, so it cannot know an output's
  // width. The Python wrappers add it.
  Shape rows_of_input(int index) const {
    constexpr auto kUnknownExtent = static_cast<size_t>(-1);
    const Shape columns(TF_ShapeInferenceContextVectorFromSize(context_, kUnknownExtent),
                        TF_DeleteShapeHandle);
    Shape rows = blank(), matrix = blank();
    call(TF_ShapeInferenceContextSubshape, context_, input_matrix(index).get(), 0, 1, rows.get());
    call(TF_ShapeInferenceContextConcatenateShapes, context_, rows.get(), columns.get(), matrix.get());
    return matrix;
  }

  void set_output(int index, const Shape& shape) const {
    call(TF_ShapeInferenceContextSetOutput, context_, index, shape.get());
  }

 private:
  static Shape blank() { return {TF_NewShapeHandle(), TF_DeleteShapeHandle}; }

  Shape input_of_rank(int index, int rank) const {
    Shape input = blank(), ranked = blank();
    call(TF_ShapeInferenceContextGetInput, context_, index, input.get());
    call(TF_ShapeInferenceContextWithRank, context_, input.get(), rank, ranked.get());
    return ranked;
  }

  TF_ShapeInferenceContext* context_;
};

template <int kInput>
void two_outputs_with_the_rows_of_input(const Shapes& shapes) {
  shapes.set_output(0, shapes.rows_of_input(kInput));
  shapes.set_output(1, shapes.rows_of_input(kInput));
}

// A gradient op takes the incoming gradient, and then the inputs that it differentiates.
template <int kCount>
void gradients_shaped_like_inputs(const Shapes& shapes) {
  for (int i = 0; i < kCount; ++i) shapes.set_output(i, shapes.input_matrix(1 + i));
}

using Specs = std::initializer_list<const char*>;

template <void (*kInferShapes)(const Shapes&)>
void define(const char* name, Specs attributes, Specs inputs, Specs outputs) {
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name);
  for (const char* spec : attributes) TF_OpDefinitionBuilderAddAttr(op, spec);
  for (const char* spec : inputs) TF_OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : outputs) TF_OpDefinitionBuilderAddOutput(op, spec);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op,
                                                  [](TF_ShapeInferenceContext* context, TF_Status* status) {
                                                    guarded(status, [&] { kInferShapes(Shapes(context)); });
                                                  });
  call(TF_RegisterOpDefinition, op);
}

template <typename Value>
Value attribute(void (*get)(TF_OpKernelConstruction*, const char*, Value*, TF_Status*),
                TF_OpKernelConstruction* construction, const char* name) {
  Value value{};
  call(get, construction, name, &value);
  return value;
}

// The Kernel of an op that has no attributes.
template <void (*kOp)(Call&)>
struct Plain {
  explicit Plain(TF_OpKernelConstruction*) {}

  void compute(Call& call) const { kOp(call); }
};

// A Kernel's `compute` turns a call into a problem, and hands that to a device. It may read only
// `host_inputs` itself. `device_type` is TensorFlow's name for the device: "CPU" or "GPU".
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

// For a sequential op. TensorFlow moves its inputs to the host.
template <typename Kernel>
void register_host_kernel(const char* op, const char* device_type) {
  if (std::string_view(device_type) == "CPU") register_kernel<Kernel>(op, device_type);
}

}  // namespace weightsvc::binding
