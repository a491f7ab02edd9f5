// Refusals of bad input, worded once for every device. All of them throw std::invalid_argument.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace weightsvc {

template <typename... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  std::ostringstream message;
  (message << ... << pieces);
  throw std::invalid_argument(message.str());
}

[[noreturn]] inline void refuse_coordinate(int64_t row, int64_t column, double value) {
  refuse("coords must be finite, but coords[", row, ", ", column, "] is ", value);
}

[[noreturn]] inline void refuse_index(int64_t row, int64_t column, int64_t value, int64_t points) {
  refuse("indices must be below the number of points, ", points, ", but indices[", row, ", ", column, "] is ",
         value);
}

inline void check_row_splits(const int64_t* row_splits, int64_t events, int64_t points) {
  if (row_splits[0] != 0) refuse("row_splits must start at 0, but starts at ", row_splits[0]);
  for (int64_t i = 1; i <= events; ++i) {
    if (row_splits[i] < row_splits[i - 1]) {
      refuse("row_splits must not decrease, but row_splits[", i, "] is ", row_splits[i], " after ",
             row_splits[i - 1]);
    }
  }
  if (row_splits[events] != points) {
    refuse("row_splits must end at the number of points, ", points, ", but ends at ", row_splits[events]);
  }
}

}  // namespace weightsvc
