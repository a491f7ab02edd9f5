// One call of an op, in terms that no framework owns. Each op's op.h reads its inputs from a Call, which
// checks their shapes and types. A binding only says where the inputs are and how to allocate.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>
#include <vector>

#include "runtime/conventions.h"
#include "runtime/validation.h"

namespace weightsvc {

// bindings/c/weightsvc.h gives these the same numbers.
enum class Type : int32_t { kFloat32, kFloat64, kInt32, kInt64 };

const char* name_of(Type type);

template <typename T>
constexpr Type type_of() {
  if constexpr (std::is_same_v<T, float>) return Type::kFloat32;
  if constexpr (std::is_same_v<T, double>) return Type::kFloat64;
  if constexpr (std::is_same_v<T, int32_t>) return Type::kInt32;
  return Type::kInt64;
}

using Shape = std::vector<int64_t>;

// In an expected shape, an extent that may be anything up to INT32_MAX.
constexpr int64_t kAny = -1;

struct Input {
  int64_t dim(int axis) const { return shape[axis]; }

  // Refuses an input whose elements are of another type.
  template <typename T>
  const T* data() const {
    if (type != type_of<T>()) refuse(name, " must be ", name_of(type_of<T>()), ", but is ", name_of(type));
    return static_cast<const T*>(elements);
  }

  const void* elements;
  Type type;
  Shape shape;
  const char* name = "";
};

// Calls `body` with a zero of the input's type, which must be A or B.
template <typename A, typename B, typename Body>
void with_type_of(const Input& input, Body body) {
  if (input.type == type_of<A>()) return body(A{});
  if (input.type == type_of<B>()) return body(B{});
  refuse(input.name, " must be ", name_of(type_of<A>()), " or ", name_of(type_of<B>()), ", but is ",
         name_of(input.type));
}

class Call {
 public:
  Input input(int index, const char* name, std::initializer_list<int64_t> expected_shape);

  // An input without axes, in host memory.
  template <typename T>
  T scalar(int index, const char* name) {
    return *input(index, name, {}).data<T>();
  }

  template <typename T>
  T* output(int index, int64_t rows, int64_t columns) {
    return static_cast<T*>(allocate_output(index, type_of<T>(), {rows, columns}));
  }

  template <typename T>
  T* output(int index, int64_t size) {
    return static_cast<T*>(allocate_output(index, type_of<T>(), {size}));
  }

  // Memory on the op's device that lasts as long as the call. It comes from the framework's own pool, which
  // on a GPU holds nearly all there is.
  template <typename T>
  T* scratch(int64_t count) {
    int64_t bytes;
    if (__builtin_mul_overflow(count, sizeof(T), &bytes)) throw std::bad_alloc();
    return static_cast<T*>(allocate_scratch(bytes));
  }

  template <typename Device>
  Device device() {
    return Device([this](size_t bytes) { return allocate_scratch(bytes); }, stream());
  }

 protected:
  ~Call() = default;

 private:
  virtual Input unchecked_input(int index) = 0;
  virtual void* allocate_output(int index, Type type, const Shape& shape) = 0;
  virtual void* allocate_scratch(int64_t bytes) = 0;
  // The stream on which the framework queues its own work, if it reveals that.
  virtual std::optional<Stream> stream() const = 0;
};

// The input that an op searches in, [points, dims].
Input coordinates(Call& call, int index);

}  // namespace weightsvc
