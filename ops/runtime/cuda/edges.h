// Sums over the edges that lead to each point of a graph. The edges are sorted by that point, and each point
// gathers its own, where atomic adds would give other bits on every run.
#pragma once

#include "runtime/cuda/kernel.h"

namespace weightsvc::cuda {

template <typename Index>
struct ListEdges {
  const Index* indices;
  int64_t points, k;
  Pairs edges;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    const uint64_t neighbour = indices[at] < 0 ? points : indices[at];
    edges.keys[at] = neighbour << 32 | at / k;
    edges.values[at] = static_cast<int32_t>(at % k);
  }
};

// In row-major order for each point. Padding comes after them all.
struct SortedEdges {
  Pairs pairs;
  int64_t* begins;  // [points + 1]: each point's first edge

  WEIGHTSVC_KERNEL int64_t point(int64_t edge) const { return pairs.keys[edge] >> 32; }
  WEIGHTSVC_KERNEL int64_t row(int64_t edge) const { return pairs.keys[edge] & UINT32_MAX; }
  WEIGHTSVC_KERNEL int32_t column(int64_t edge) const { return pairs.values[edge]; }
};

struct FindFirstEdges {
  SortedEdges edges;

  WEIGHTSVC_KERNEL void operator()(int64_t point) const {
    int64_t low = 0, high = edges.pairs.count;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (edges.point(middle) < point) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    edges.begins[point] = low;
  }
};

// Where many points coincide, a few are everybody's neighbours, and one thread would take long over all their
// edges. So the edges are cut into runs, and each run that leads to one point is summed beforehand.
template <typename T, typename Term>
struct EdgeSums {
  static constexpr int64_t kEdgesPerRun = 256;

  SortedEdges edges;
  int64_t points, width;
  Term term;
  T* subtotals;  // [runs, width]

  WEIGHTSVC_KERNEL T sum_of(int64_t begin, int64_t end, int64_t point, int64_t feature) const {
    T sum = 0;
    for (int64_t edge = begin; edge < end; ++edge)
      sum += term(point, edges.row(edge), edges.column(edge), feature);
    return sum;
  }
};

template <typename T, typename Term>
struct SumRuns : EdgeSums<T, Term> {
  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    const int64_t begin = at / this->width * this->kEdgesPerRun, end = begin + this->kEdgesPerRun;
    const int64_t point = this->edges.point(begin);
    if (point < this->points && point == this->edges.point(end - 1))
      this->subtotals[at] = this->sum_of(begin, end, point, at % this->width);
  }
};

template <typename T, typename Term>
struct SumPoints : EdgeSums<T, Term> {
  T* out;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    constexpr int64_t kRun = EdgeSums<T, Term>::kEdgesPerRun;
    const int64_t point = at / this->width, feature = at % this->width;
    const int64_t begin = this->edges.begins[point], end = this->edges.begins[point + 1];
    const int64_t first_run = divide_up(begin, kRun), end_run = end / kRun;
    if (first_run >= end_run) {
      out[at] = this->sum_of(begin, end, point, feature);
      return;
    }
    T sum = this->sum_of(begin, first_run * kRun, point, feature);
    for (int64_t run = first_run; run < end_run; ++run) sum += this->subtotals[run * this->width + feature];
    out[at] = sum + this->sum_of(end_run * kRun, end, point, feature);
  }
};

// The neighbours of each of `rows`, as indices of `points`.
template <typename Index>
struct Graph {
  const Index* indices;  // [rows, k]
  int64_t rows, k, points;
};

// Sets out[point, feature] to the sum of term(point, row, column, feature) over the edges to that point.
template <typename Machine, typename Index, typename Term, typename T>
void sum_incoming_edges(Machine& machine, Graph<Index> graph, int64_t width, const Term& term, T* out) {
  SortedEdges edges{Pairs(machine, graph.rows * graph.k),
                    machine.template allocate<int64_t>(graph.points + 1)};
  machine.for_each(edges.pairs.count, ListEdges<Index>{graph.indices, graph.points, graph.k, edges.pairs});
  machine.sort(edges.pairs, 32, 32 + bit_width(graph.points));
  machine.for_each(graph.points + 1, FindFirstEdges{edges});

  const int64_t runs = edges.pairs.count / EdgeSums<T, Term>::kEdgesPerRun;
  const EdgeSums<T, Term> sums{edges, graph.points, width, term, machine.template allocate<T>(runs * width)};
  machine.for_each(runs * width, SumRuns<T, Term>{sums});
  machine.for_each(graph.points * width, SumPoints<T, Term>{sums, out});
}

}  // namespace weightsvc::cuda
