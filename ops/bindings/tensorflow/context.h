// A Call whose tensors are TensorFlow's.
#pragma once

#include <memory>
#include <vector>

#include "bindings/tensorflow/c_api.h"
#include "runtime/call.h"

namespace weightsvc::binding {

// One run of a kernel. The tensors that it hands out live as long as it does.
class Context final : public Call {
 public:
  explicit Context(TF_OpKernelContext* context) : context_(context) {}

 private:
  using OwnedTensor = std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>;

  Input unchecked_input(int index) override;
  void* allocate_output(int index, Type type, const Shape& shape) override;
  void* allocate_scratch(int64_t bytes) override;
  // TensorFlow's C API does not give out its stream.
  std::optional<Stream> stream() const override { return std::nullopt; }

  TF_OpKernelContext* context_;
  std::vector<OwnedTensor> tensors_;
};

}  // namespace weightsvc::binding
