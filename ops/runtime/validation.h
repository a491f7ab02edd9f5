// Refusals of bad input, worded once for every device. All of them throw std::invalid_argument.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <sstream>
#include <stdexcept>

namespace weightsvc {

template <typename... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  std::ostringstream message;
  (message << ... << pieces);
  throw std::invalid_argument(message.str());
}

[[noreturn]] inline void refuse_not_finite(const char* name, int64_t row, int64_t column, double value) {
  refuse(name, " must be finite, but ", name, "[", row, ", ", column, "] is ", value);
}

// For values in host memory. The loop has no early exit, so that the compiler can vectorise it.
template <typename T>
bool are_finite(const T* begin, const T* end) {
  int has_bad_value = 0;
  for (const T* value = begin; value < end; ++value) {
    has_bad_value |= !(std::abs(*value) <= std::numeric_limits<T>::max());
  }
  return !has_bad_value;
}

template <typename T>
void check_finite(const char* name, const T* values, int64_t rows, int64_t columns) {
  const T* end = values + rows * columns;
  if (are_finite(values, end)) return;
  const T* bad = std::find_if(values, end, [](T value) { return !std::isfinite(value); });
  if (bad != end) refuse_not_finite(name, (bad - values) / columns, (bad - values) % columns, *bad);
}

[[noreturn]] inline void refuse_index(int64_t row, int64_t column, int64_t value, int64_t points) {
  refuse("indices must be below the number of points, ", points, ", but indices[", row, ", ", column, "] is ",
         value);
}

inline void check_row_splits(const int64_t* row_splits, int64_t events, int64_t points,
                             const char* name = "row_splits", const char* items = "points") {
  if (events < 0) refuse(name, " must start at 0, but is empty");
  if (row_splits[0] != 0) refuse(name, " must start at 0, but starts at ", row_splits[0]);
  for (int64_t i = 1; i <= events; ++i) {
    if (row_splits[i] < row_splits[i - 1]) {
      refuse(name, " must not decrease, but ", name, "[", i, "] is ", row_splits[i], " after ",
             row_splits[i - 1]);
    }
  }
  if (row_splits[events] != points) {
    refuse(name, " must end at the number of ", items, ", ", points, ", but ends at ", row_splits[events]);
  }
}

}  // namespace weightsvc
