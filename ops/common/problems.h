// What each kernel reads and writes, on any device. Arrays are dense and row-major.
// docs/kernels.md states the rules that the results follow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "common/portable.h"

namespace weightsvc {

// Fills the columns of a row that has too few neighbours. On input, any negative index is padding.
constexpr int32_t kPadding = -1;

// Values of `direction`. With any other value a point both has neighbours and is one.
constexpr int32_t kOnlyIsNeighbour = 0;
constexpr int32_t kOnlyHasNeighbours = 1;
constexpr int32_t kIsolated = 2;
constexpr int32_t kBoth = 3;

WEIGHTSVC_ANYWHERE bool has_neighbours(int32_t direction) {
  return direction != kOnlyIsNeighbour && direction != kIsolated;
}

WEIGHTSVC_ANYWHERE bool is_neighbour(int32_t direction) {
  return direction != kOnlyHasNeighbours && direction != kIsolated;
}

// Lends a device scratch memory of its own kind, aligned for any type, until the op ends.
using Allocate = std::function<void*(size_t bytes)>;

template <typename T>
struct SelectKnn {
  int64_t points;
  int64_t dims;
  int64_t events;
  int64_t k;
  T max_distsq;               // inclusive; infinite for no limit
  const T* coords;            // [points, dims]
  const int64_t* row_splits;  // [events + 1], always in host memory
  const int32_t* direction;   // [points], or null
  int32_t* indices;           // out: [points, k]
  T* distsq;                  // out: [points, k]
};

template <typename T>
struct SelectKnnGrad {
  int64_t points;
  int64_t dims;
  int64_t k;
  const T* grad_distsq;    // [points, k]
  const T* coords;         // [points, dims]
  const int32_t* indices;  // [points, k]
  T* grad_coords;          // out: [points, dims]
};

template <typename T, typename Index>
struct AccumulateKnn {
  int64_t points;
  int64_t k;
  int64_t width;
  bool mean_and_max;
  const T* weights;      // [points, k]
  const T* features;     // [points, width]
  const Index* indices;  // [points, k]
  T* out;                // out: [points, 2 * width], or [points, width] for the mean alone
  int32_t* max_columns;  // out: [points, width], the column that gave each max; unused for the mean alone
};

template <typename T, typename Index>
struct AccumulateKnnGrad {
  int64_t points;
  int64_t k;
  int64_t width;
  bool mean_and_max;
  const T* grad_out;           // shaped like AccumulateKnn::out
  const T* weights;            // [points, k]
  const T* features;           // [points, width]
  const Index* indices;        // [points, k]
  const int32_t* max_columns;  // [points, width]; unused for the mean alone
  T* grad_weights;             // out: [points, k]
  T* grad_features;            // out: [points, width]
};

}  // namespace weightsvc
