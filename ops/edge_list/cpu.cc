#include "edge_list/cpu.h"

#include <algorithm>

#include "runtime/cpu/thread_pool.h"

namespace weightsvc::cpu {
namespace {

constexpr int64_t kRowsPerTask = 1024;
constexpr double kCyclesPerEdge = 2;

Neighbours neighbours_in_row(const ListNeighbours& problem, int64_t row) {
  int32_t* begin = problem.indices + row * problem.k;
  int32_t* end = begin + problem.k;
  while (end > begin && end[-1] < 0) --end;
  if (problem.out.skips_own_index && begin < end) {
    // A point is its own nearest neighbour, unless it has duplicates.
    if (*begin == row) {
      ++begin;
    } else {
      end = std::remove(begin, end, row);
    }
  }
  return {begin, end - begin};
}

}  // namespace

void solve(Device, const ListNeighbours& problem) {
  std::vector<Neighbours> of_each_query(problem.rows);
  parallel_for(threads_for(problem.rows * problem.k), problem.rows, kRowsPerTask,
               [&](int64_t begin, int64_t end, int) {
                 for (int64_t row = begin; row < end; ++row)
                   of_each_query[row] = neighbours_in_row(problem, row);
               });
  write_edges(of_each_query, problem.out);
}

void write_edges(const std::vector<Neighbours>& of_each_query, const EdgeList& out) {
  const int64_t rows = of_each_query.size();
  std::vector<int64_t> first_edges(rows + 1);
  for (int64_t row = 0; row < rows; ++row) first_edges[row + 1] = first_edges[row] + of_each_query[row].count;
  const int64_t count = first_edges.back();
  // It asks for no huge pages. In a virtual machine, fresh ones can cost more than the whole search.
  int64_t* edges = out.allocate(count);
  int64_t* queries = edges + out.query_row * count;
  int64_t* neighbours = edges + (1 - out.query_row) * count;
  // Each thread fills one stretch, so that no two wait for the same fresh page.
  const int threads = threads_for(kCyclesPerEdge * count);
  parallel_for(threads, rows, rows / threads + 1, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const Neighbours found = of_each_query[row];
      std::fill_n(queries + first_edges[row], found.count, row);
      std::copy_n(found.ids, found.count, neighbours + first_edges[row]);
    }
  });
}

}  // namespace weightsvc::cpu
