// The search for nearest neighbours whose result is a list of edges, and what it shares with radius_search.
#pragma once

#include <algorithm>
#include <limits>

#include "edge_list/cpu.h"
#include "select_knn/op.h"

namespace weightsvc::op {

// Reads inputs 0 to 4 into a search that has no outputs yet. Its k is no more than an event can fill, so
// that a generous k costs no memory.
template <typename T>
SelectKnn<T> search_for_edges(Call& call, const Input& coords) {
  const Input row_splits = call.input(1, "row_splits", {kAny});
  const Queries<T> queries = queries_among<T>(coords, row_splits, call, 2);
  const auto k = call.scalar<int64_t>(4, "k");
  if (k < 1) refuse("k must be at least 1, but is ", k);
  const int64_t points = coords.dim(0), events = row_splits.dim(0) - 1;
  const int64_t* splits = row_splits.data<int64_t>();
  check_row_splits(splits, events, points);
  int64_t largest_event = 1;
  for (int64_t event = 0; event < events; ++event) {
    largest_event = std::max(largest_event, splits[event + 1] - splits[event]);
  }
  return {points,
          coords.dim(1),
          events,
          std::min(k, largest_event),
          std::numeric_limits<T>::infinity(),
          coords.data<T>(),
          splits,
          nullptr,
          nullptr,
          nullptr,
          queries};
}

// Reads inputs 5 and 6. The edges are output 0.
inline EdgeList edge_list(Call& call) {
  const bool skips_own_index = call.scalar<int64_t>(5, "skips_own_index") != 0;
  const auto query_row = call.scalar<int64_t>(6, "query_row");
  if (query_row != 0 && query_row != 1) refuse("query_row must be 0 or 1, but is ", query_row);
  return {skips_own_index, static_cast<int>(query_row),
          [&call](int64_t edges) { return call.output<int64_t>(0, 2, edges); }};
}

template <typename Device>
void knn_edges(Call& call) {
  const Input coords = coordinates(call, 0);
  with_type_of<float, double>(coords, [&](auto real) {
    using T = decltype(real);
    SelectKnn<T> search = search_for_edges<T>(call, coords);
    const EdgeList out = edge_list(call);
    const int64_t rows = search.queries.count;
    search.indices = call.scratch<int32_t>(rows * search.k);
    const Device device = call.device<Device>();
    device.plan(search);
    device.run(ListNeighbours{rows, search.k, search.indices, out});
  });
}

}  // namespace weightsvc::op
