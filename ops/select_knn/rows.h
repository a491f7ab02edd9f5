// Writes a query's nearest points into its row of the outputs.
#pragma once

#include "select_knn/candidates.h"

namespace weightsvc::cpu::WEIGHTSVC_LEVEL {

// A leaf's rows lie anywhere in the output, so each one misses the cache.
template <typename T>
void prefetch_row(const SelectKnn<T>& problem, int64_t row) {
  for (int64_t at = row * problem.k; at < (row + 1) * problem.k; at += kCacheLineBytes / sizeof(T)) {
    __builtin_prefetch(problem.indices + at, /*write=*/1);
    if (problem.distsq != nullptr) __builtin_prefetch(problem.distsq + at, /*write=*/1);
  }
}

// Moves a point to the front of its own list, whether the search ranked it behind its duplicates or not at
// all.
template <typename T>
void put_first(Candidates<T>& nearest, int64_t row) {
  int64_t place = 0;
  while (place < nearest.count && nearest.ids[place] != row) ++place;
  if (place == nearest.count) ++nearest.count;
  for (; place > 0; --place) {
    nearest.ids[place] = nearest.ids[place - 1];
    nearest.distsq[place] = nearest.distsq[place - 1];
  }
  nearest.ids[0] = static_cast<Id<T>>(row);
  nearest.distsq[0] = 0;
}

template <typename To, typename From>
void write_columns(To* __restrict row, int64_t k, const From* values, int64_t count, To padding) {
  if constexpr (sizeof(To) == sizeof(From)) {
    for (int64_t column = 0; column < count; column += kLanes<To>) {
      store_first(row + column, load(values + column), min<int64_t>(kLanes<To>, count - column));
    }
  } else {
    for (int64_t column = 0; column < count; ++column) row[column] = static_cast<To>(values[column]);
  }
  for (int64_t column = count; column < k; ++column) row[column] = padding;
}

// `nearest` is sorted, and may be changed.
template <typename T>
void write_row(const SelectKnn<T>& problem, int64_t row, Candidates<T> nearest) {
  const bool has_queries = problem.queries.row_splits != nullptr;
  if (!has_queries && (nearest.count == 0 || nearest.ids[0] != row)) put_first(nearest, row);
  const int64_t k = problem.k, count = min(nearest.count, k);
  write_columns(problem.indices + row * k, k, nearest.ids, count, kPadding);
  if (problem.distsq != nullptr) write_columns(problem.distsq + row * k, k, nearest.distsq, count, T{0});
}

}  // namespace weightsvc::cpu::WEIGHTSVC_LEVEL
