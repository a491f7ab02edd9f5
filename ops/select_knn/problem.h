#pragma once

#include "runtime/conventions.h"

namespace weightsvc {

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

// Points whose neighbours are sought among others. Without row splits there are none: then each point is
// its own query, and comes first in its row.
template <typename T>
struct Queries {
  int64_t count;
  const T* coords;            // [count, dims]
  const int64_t* row_splits;  // [events + 1], always in host memory
};

template <typename T>
struct SelectKnn {
  WEIGHTSVC_ANYWHERE bool has_queries() const { return queries.row_splits != nullptr; }
  WEIGHTSVC_ANYWHERE Queries<T> rows() const {
    return has_queries() ? queries : Queries<T>{points, coords, row_splits};
  }

  // Whether an event's rows are its points, even if those were also given as queries.
  bool searches_from_its_points_in(int64_t event) const {
    const Queries<T> from = rows();
    return from.coords == coords && from.row_splits[event] == row_splits[event] &&
           from.row_splits[event + 1] == row_splits[event + 1];
  }

  int64_t points;
  int64_t dims;
  int64_t events;
  int64_t k;
  T max_distsq;               // inclusive; infinite for no limit
  const T* coords;            // [points, dims]
  const int64_t* row_splits;  // [events + 1], always in host memory
  const int32_t* direction;   // [points], or null
  int32_t* indices;           // out: [rows, k]
  T* distsq;                  // out: [rows, k]; null if it is not wanted
  Queries<T> queries = {};
};

template <typename T>
struct SelectKnnGrad {
  int64_t points;
  int64_t dims;
  int64_t k;
  const T* grad_distsq;    // [rows, k]
  const T* coords;         // [points, dims]
  const int32_t* indices;  // [rows, k]
  T* grad_coords;          // out: [points, dims]

  bool has_queries = false;
  int64_t rows = points;
  const T* queries = coords;      // [rows, dims]
  T* grad_queries = grad_coords;  // out: [rows, dims]

  // Padding is a constant, and so is a point's distance to itself. Skipping that keeps out the infinite
  // gradient that sqrt(distsq) has there.
  WEIGHTSVC_ANYWHERE bool is_constant(int64_t row, int64_t neighbour) const {
    return neighbour < 0 || (neighbour == row && !has_queries);
  }
};

}  // namespace weightsvc
