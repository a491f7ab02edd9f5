// From rows of neighbours to edges. The host has to learn their number, so it also adds up the rows' counts.
#pragma once

#include <vector>

#include "edge_list/problem.h"
#include "runtime/cuda/kernel.h"

namespace weightsvc::cuda {

struct NeighbourRows {
  int64_t k;
  const int32_t* indices;
  bool skips_own_index;

  WEIGHTSVC_KERNEL bool is_edge(int64_t row, int32_t neighbour) const {
    return neighbour >= 0 && !(skips_own_index && neighbour == row);
  }
};

// For each row, how many edges it has, and the column that is skipped, or k.
struct CountEdges : NeighbourRows {
  int32_t* counts;
  int32_t* skipped_columns;

  WEIGHTSVC_KERNEL void operator()(int64_t row) const {
    int32_t count = 0, skipped = static_cast<int32_t>(k);
    for (int32_t column = 0; column < k; ++column) {
      const int32_t neighbour = indices[row * k + column];
      if (is_edge(row, neighbour)) {
        ++count;
      } else if (neighbour >= 0) {
        skipped = column;
      }
    }
    counts[row] = count;
    skipped_columns[row] = skipped;
  }
};

// A thread takes one entry, so that reads and writes are coalesced.
struct WriteEdges : NeighbourRows {
  const int64_t* first_edges;
  const int32_t* skipped_columns;
  int64_t* queries;
  int64_t* neighbours;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    const int64_t row = at / k, column = at % k;
    if (!is_edge(row, indices[at])) return;
    const int64_t edge = first_edges[row] + column - (column > skipped_columns[row]);
    queries[edge] = row;
    neighbours[edge] = indices[at];
  }
};

template <typename Machine>
void solve(Machine& machine, const ListNeighbours& problem) {
  const NeighbourRows rows{problem.k, problem.indices, problem.out.skips_own_index};
  int32_t* counts = machine.template allocate<int32_t>(problem.rows);
  int32_t* skipped_columns = machine.template allocate<int32_t>(problem.rows);
  machine.for_each(problem.rows, CountEdges{rows, counts, skipped_columns});

  std::vector<int64_t> first_edges{0};
  first_edges.reserve(problem.rows + 1);
  for (const int32_t count : machine.download(counts, problem.rows))
    first_edges.push_back(first_edges.back() + count);
  const int64_t count = first_edges.back();
  int64_t* edges = problem.out.allocate(count);
  machine.for_each(
      problem.rows * problem.k,
      WriteEdges{rows, machine.upload(std::move(first_edges)), skipped_columns,
                 edges + problem.out.query_row * count, edges + (1 - problem.out.query_row) * count});
}

}  // namespace weightsvc::cuda
