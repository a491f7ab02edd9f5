// The ops behind weightsvc.torch.cluster, each beside its rule written as plainly as possible.
#pragma once

#include <algorithm>
#include <vector>

#include "check/condensation.h"
#include "edge_list/cpu.h"
#include "radius_search/cpu.h"
#include "sample_farthest/cpu.h"

namespace weightsvc::check {

// What these ops take from a recipe.
template <typename T>
struct ClusterInputs {
  // Enough for the GPU's buffers to be used again many times.
  static constexpr int64_t kMaxPicks = 40;

  explicit ClusterInputs(const Inputs<T>& in)
      : queries(in.has_queries() ? in.queries : in.coords),
        query_splits(in.has_queries() ? in.query_splits : in.row_splits),
        max_distsq(std::min<T>(in.recipe.max_radius, in.recipe.dims / T{8})),
        skips_own_index(in.recipe.k % 2 == 0),
        query_row(in.recipe.dims % 2) {
    for (const int64_t size : in.recipe.event_sizes) {
      sample_splits.push_back(sample_splits.back() + std::min(size, kMaxPicks));
      first_picks.push_back(size / 3);
    }
  }

  const std::vector<T>& queries;
  const std::vector<int64_t>& query_splits;
  T max_distsq;
  bool skips_own_index;
  int query_row;
  std::vector<int64_t> sample_splits{0}, first_picks;
};

inline Output exact_output(const char* name, const std::vector<int64_t>& values) {
  return {name, {values.begin(), values.end()}, 0};
}

// The edges to the nearest points, those within a radius, and the farthest points.
template <typename Device, typename Memory, typename T>
std::vector<Output> cluster_outputs_of(const Inputs<T>& in, std::optional<Stream> stream = {}) {
  const ClusterInputs<T> extras(in);
  Memory memory;
  const Device device([&](size_t bytes) { return memory.allocate(bytes); }, stream);
  int64_t *edges = nullptr, edge_count = 0;
  const EdgeList out{extras.skips_own_index, extras.query_row, [&](int64_t count) {
                       edge_count = count;
                       return edges = memory.put(std::vector<int64_t>(2 * count, 123456));
                     }};
  const T* coords = memory.put(in.coords);
  const int64_t dims = in.recipe.dims, k = in.recipe.k;
  const Queries<T> queries{in.rows, in.has_queries() ? memory.put(in.queries) : coords,
                           extras.query_splits.data()};
  SelectKnn<T> search{
      in.points, dims,    in.events(), k,      extras.max_distsq, coords, in.row_splits.data(),
      nullptr,   nullptr, nullptr,     queries};
  device.run(RadiusSearch<T>{search, out});
  const Output within_radius = exact_output("edges within the radius", memory.get(edges, 2 * edge_count));

  search.indices = memory.put(std::vector<int32_t>(in.rows * k));
  device.plan(search);
  device.run(ListNeighbours{in.rows, k, search.indices, out});

  const int64_t picks = extras.sample_splits.back();
  const SampleFarthest<T> sample{in.points,
                                 dims,
                                 in.events(),
                                 coords,
                                 in.row_splits.data(),
                                 extras.sample_splits.data(),
                                 extras.first_picks.data(),
                                 memory.put(std::vector<int64_t>(picks, 123456))};
  device.run(sample);
  return {within_radius, exact_output("edges to the nearest", memory.get(edges, 2 * edge_count)),
          exact_output("picks", memory.get(sample.picks, picks))};
}

template <typename T>
Output expected_edges(const Inputs<T>& in, bool by_distance) {
  const ClusterInputs<T> extras(in);
  const int64_t dims = in.recipe.dims;
  std::vector<double> rows[2];
  for (int64_t event = 0; event < in.events(); ++event) {
    for (int64_t query = extras.query_splits[event]; query < extras.query_splits[event + 1]; ++query) {
      std::vector<std::pair<T, int64_t>> found;
      for (int64_t point = in.row_splits[event]; point < in.row_splits[event + 1]; ++point) {
        const T distsq = distsq_between(&extras.queries[query * dims], &in.coords[point * dims], dims);
        // The query's own index counts towards k only among the nearest.
        const bool is_skipped = !by_distance && extras.skips_own_index && point == query;
        if (distsq <= extras.max_distsq && !is_skipped) found.emplace_back(by_distance ? distsq : 0, point);
      }
      const size_t kept = std::min<size_t>(found.size(), in.recipe.k);
      if (by_distance) std::partial_sort(found.begin(), found.begin() + kept, found.end());
      found.resize(kept);
      for (const auto& [_, point] : found) {
        if (extras.skips_own_index && point == query) continue;
        rows[extras.query_row].push_back(query);
        rows[1 - extras.query_row].push_back(point);
      }
    }
  }
  rows[0].insert(rows[0].end(), rows[1].begin(), rows[1].end());
  return {"", rows[0], 0};
}

template <typename T>
Output expected_picks(const Inputs<T>& in) {
  const ClusterInputs<T> extras(in);
  std::vector<double> picks;
  for (int64_t event = 0; event < in.events(); ++event) {
    const int64_t begin = in.row_splits[event];
    std::vector<T> nearest(in.recipe.event_sizes[event], std::numeric_limits<T>::infinity());
    int64_t pick = extras.first_picks[event];
    for (int64_t turn = extras.sample_splits[event]; turn < extras.sample_splits[event + 1]; ++turn) {
      picks.push_back(begin + pick);
      for (size_t point = 0; point < nearest.size(); ++point) {
        nearest[point] = std::min(nearest[point], distsq_between(in, begin + point, begin + pick));
      }
      pick = std::max_element(nearest.begin(), nearest.end()) - nearest.begin();
    }
  }
  return {"", picks, 0};
}

template <typename T>
std::vector<Output> expected_cluster_outputs(const Inputs<T>& in) {
  return {expected_edges(in, false), expected_edges(in, true), expected_picks(in)};
}

}  // namespace weightsvc::check
