#include "bindings/tensorflow/context.h"

#include <algorithm>
#include <iterator>

#include "bindings/tensorflow/status.h"

namespace weightsvc::binding {
namespace {

// In the order of Type.
constexpr TF_DataType kDataTypes[] = {TF_FLOAT, TF_DOUBLE, TF_INT32, TF_INT64};

}  // namespace

Input Context::unchecked_input(int index) {
  TF_Tensor* tensor = nullptr;
  call(TF_GetInput, context_, index, &tensor);
  tensors_.push_back(OwnedTensor(tensor, TF_DeleteTensor));

  Shape shape(TF_NumDims(tensor));
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = TF_Dim(tensor, static_cast<int>(axis));
  const TF_DataType* type = std::find(std::begin(kDataTypes), std::end(kDataTypes), TF_TensorType(tensor));
  return {TF_TensorData(tensor), static_cast<Type>(type - kDataTypes), shape};
}

void* Context::allocate_output(int index, Type type, const Shape& shape) {
  size_t bytes = type == Type::kFloat32 || type == Type::kInt32 ? 4 : 8;
  for (const int64_t extent : shape) bytes *= extent;
  const Status status;
  TF_Tensor* tensor = TF_AllocateOutput(context_, index, kDataTypes[static_cast<int>(type)], shape.data(),
                                        shape.size(), bytes, status.get());
  status.throw_if_failed();
  tensors_.push_back(OwnedTensor(tensor, TF_DeleteTensor));
  return TF_TensorData(tensor);
}

void* Context::allocate_scratch(int64_t bytes) {
  TF_AllocatorAttributes on_device{offsetof(TF_AllocatorAttributes, on_host) + 1, 0};
  const Status status;
  TF_Tensor* tensor = TF_AllocateTemp(context_, TF_UINT8, &bytes, 1, &on_device, status.get());
  status.throw_if_failed();
  tensors_.push_back(OwnedTensor(tensor, TF_DeleteTensor));
  return TF_TensorData(tensor);
}

}  // namespace weightsvc::binding
