#include "runtime/call.h"

#include <algorithm>
#include <string>

namespace weightsvc {
namespace {

std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) {
    text += (text.empty() ? "" : ", ") + (extent == kAny ? "?" : std::to_string(extent));
  }
  return "[" + text + "]";
}

}  // namespace

const char* name_of(Type type) {
  switch (type) {
    case Type::kFloat32:
      return "float32";
    case Type::kFloat64:
      return "float64";
    case Type::kInt32:
      return "int32";
    case Type::kInt64:
      return "int64";
  }
  return "of another type";
}

Input Call::input(int index, const char* name, std::initializer_list<int64_t> expected_shape) {
  Input input = unchecked_input(index);
  input.name = name;
  const Shape& shape = input.shape;
  const auto fits = [](int64_t extent, int64_t expected) { return expected == kAny || extent == expected; };
  if (!std::equal(shape.begin(), shape.end(), expected_shape.begin(), expected_shape.end(), fits)) {
    refuse(name, " must have shape ", describe(expected_shape), ", but has shape ", describe(shape));
  }
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > INT32_MAX) {
      refuse(name, " must have extents from 0 to ", INT32_MAX, ", but has shape ", describe(shape));
    }
  }
  return input;
}

Input coordinates(Call& call, int index) {
  Input coords = call.input(index, "coords", {kAny, kAny});
  if (coords.dim(1) == 0) refuse("coords must have at least one column, but has none");
  return coords;
}

}  // namespace weightsvc
