// What all ops agree on. Each op's problem.h says what its kernels read and write, on any device: dense,
// row-major arrays, with no extent above INT32_MAX. docs/kernels.md states the rules that results follow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "runtime/portable.h"

namespace weightsvc {

// Fills the columns of a row that has too few neighbours. On input, any negative index is padding.
constexpr int32_t kPadding = -1;

// Lends a device scratch memory of its own kind, aligned for any type, until the op ends.
using Allocate = std::function<void*(size_t bytes)>;

// A cudaStream_t, for code that does not include CUDA's headers. Null is the default stream.
using Stream = void*;

}  // namespace weightsvc
