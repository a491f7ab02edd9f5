#pragma once

#include "runtime/conventions.h"

namespace weightsvc {

// A graph as PyTorch Geometric takes it: int64 [2, edges], with no padding, and grouped by query.
struct EdgeList {
  // Leaves out a neighbour that has the index of its query.
  bool skips_own_index;
  // The row that holds the queries, 0 or 1. The other holds their neighbours.
  int query_row;
  // Called once, when the number of edges is known. Returns the memory for the result.
  std::function<int64_t*(int64_t edges)> allocate;
};

// Turns rows of neighbours into edges.
struct ListNeighbours {
  int64_t rows;
  int64_t k;
  int32_t* indices;  // [rows, k], with any padding at the end of a row; it may be overwritten
  EdgeList out;
};

}  // namespace weightsvc
